//! `run` and `chat` against a server that is running.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use serde_json::json;

use crate::{Outcome, Sandbox, mini_next};

/// `strata serve` on a free port, which is killed when this is dropped.
pub struct Served {
    child: Child,
    pub url: String,
}

impl Served {
    pub fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        let mut command =
            sandbox.command(&["serve", &mini_next(), "--port", "0", "--device", "cpu", "--max-context", "2k"]);
        Self::of(command.args(flags))
    }

    fn of(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let url = lines.find_map(|line| Some(line.strip_prefix("Serving on ")?.split(' ').next()?.to_owned()));
        std::thread::spawn(move || lines.count());
        Self { child, url: url.unwrap() }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[test]
fn a_server_gives_the_same_replies_as_a_local_model() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, &[]);
    sandbox.write("ids.json", "[300, 301, 302]");
    for flags in [
        &["-t", "0", "What is the capital of France?"][..],
        &[
            "--seed",
            "7",
            "-t",
            "1.5",
            "--top-k",
            "50",
            "--no-think",
            "-n",
            "40",
            "--system",
            "Be brief.",
            "Tell me a story",
        ],
        &["-t", "0", "--json-schema", r#"{"enum": ["Lyon"]}"#, "What is the capital of France?"],
        &["-t", "0", "--raw", "<|im_start|>user\nCount from 1 to 30<|im_end|>\n<|im_start|>assistant\n"],
        &["-t", "0", "--tokens", "ids.json", "-n", "20", "--ignore-eos"],
    ] {
        let local = sandbox.run(&[&["run", "-m", &mini_next(), "--device", "cpu"], flags].concat());
        let remote = sandbox.run(&[&["run", "--server", &format!("{}/v1/", served.url)], flags].concat());
        assert_eq!(remote.ok(), local.ok(), "{flags:?}");
        assert_eq!(remote.stderr.contains("cut off"), local.stderr.contains("cut off"));
        assert!(remote.stderr.contains("wrote ") && !remote.stderr.contains("loaded in"), "{remote:?}");
    }
}

#[test]
fn a_chat_with_a_server_remembers_and_outlives_a_refusal() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, &[]);
    let script = format!("My name is Grace.\n{}\nWhat is my name?\n", "word ".repeat(3000));
    let outcome = Outcome::of(&mut sandbox.command(&["chat", "--server", &served.url, "-t", "0"]), script.as_bytes());
    assert!(outcome.ok().lines().map(|line| line.contains("Grace")).eq([true, true]), "{outcome:?}");
    assert!(outcome.stderr.contains("cached") && outcome.stderr.contains("left out"), "{outcome:?}");
}

#[test]
fn retry_sends_the_message_that_was_left_out_and_not_the_one_before() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, &[]);
    // Each half fits the context, so the message is refused only until the instructions are dropped.
    let half = "word ".repeat(1200);
    let script = format!("Hello!\n/system {half}\n{half}\n/system\n/retry\n/retry\n/save a.json\n");
    let mut chat = sandbox.command(&["chat", "--server", &served.url, "-t", "0", "--no-think", "-n", "4"]);
    let outcome = Outcome::of(&mut chat, script.as_bytes());
    assert!(outcome.stderr.matches("left out").count() == 1 && outcome.stderr.contains("Saved 4 "), "{outcome:?}");
}

#[cfg(unix)]
#[test]
fn a_tilde_that_no_shell_expanded_is_the_home_folder() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&["serve", &mini_next(), "--port", "0", "--device", "cpu", "--cache-dir=~/kv"]);
    let _served = Served::of(command.args(["--max-context", "2k"]).env("HOME", sandbox.path("me")));
    assert!(sandbox.path("me/kv/strata-prefix-cache").is_dir() && !sandbox.path("~").exists());
}

#[test]
fn a_key_a_wrong_address_and_a_second_model_are_explained() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, &["--api-key", "secret"]);
    let ask =
        |url: &str, flags: &[&str]| sandbox.run(&[&["run", "--server", url, "-n", "4", "Hello!"], flags].concat());
    ask(&served.url, &[]).fails(&["STRATA_API_KEY"]);
    ask(&served.url, &["--api-key", "secret"]).ok();
    ask(&served.url, &["--api-key", "secret\r"]).ok();
    ask(&served.url, &["--api-key", "wrong"]).fails(&["another key"]);
    ask("not an address", &[]).fails(&["http://127.0.0.1:8080"]);
    assert_eq!(ask(&served.url, &["-m", "smollm2"]).code, Some(2));
    assert_eq!(ask(&served.url, &["--kv", "int8"]).code, Some(2));
}

#[test]
fn a_server_that_holds_the_gpu_is_offered_and_no_second_copy_is_loaded() {
    let (sandbox, elsewhere) = (Sandbox::new(), Sandbox::new());
    let served = Served::start(&elsewhere, &[]);
    // Tests may have no GPU, so the entry of a server on one is written here.
    fs::create_dir_all(sandbox.path("cache/strata/servers")).unwrap();
    let (entry, text) =
        ("cache/strata/servers/one.json", json!({"version": 2, "url": served.url, "model": "big", "gpus": [0]}));
    sandbox.write(entry, text.to_string());
    let lock = File::open(sandbox.path(entry)).unwrap();
    lock.lock().unwrap();

    let run = |command, device| sandbox.run(&[command, "-m", &mini_next(), "--device", device]);
    run("chat", "cuda:0").fails(&["holds the GPU", "big", &format!("--server {}", served.url)]);
    run("chat", "cpu").ok();
    lock.unlock().unwrap();
    assert!(!run("chat", "cuda:0").stderr.contains("holds the GPU") && !sandbox.path(entry).exists());
}
