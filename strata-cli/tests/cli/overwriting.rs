//! No input is dropped or mistaken, and no output replaces a file that it should not.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use crate::{Outcome, Sandbox, fixture, mini_next};

fn score(sandbox: &Sandbox, logits: &str) -> Command {
    sandbox.command(&["score", "-m", "own.gguf", "--text", "text.txt", "--logits", logits])
}

fn with_inputs() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::copy(mini_next(), sandbox.path("own.gguf")).unwrap();
    sandbox.write("text.txt", "The capital of France is Paris.");
    sandbox
}

/// Runs a command that can write no file beyond 20 KiB or so, as on a full disk.
fn with_full_disk(sandbox: &Sandbox, command: &Command) -> Outcome {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap "" XFSZ; ulimit -f 40; exec "$@""#, "sh"]).arg(command.get_program());
    shell.args(command.get_args()).current_dir(sandbox.path(""));
    let piped = std::process::Stdio::piped;
    Outcome::of(shell.stdin(piped()).stdout(piped()).stderr(piped()), b"")
}

fn contents(sandbox: &Sandbox) -> Vec<(std::ffi::OsString, Vec<u8>)> {
    let entries = fs::read_dir(sandbox.path("")).unwrap().flatten();
    let mut files: Vec<_> =
        entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap_or_default())).collect();
    files.sort();
    files
}

#[test]
fn an_output_replaces_no_input_and_no_file_of_another_kind() {
    let sandbox = with_inputs();
    fs::copy(fixture("mini-next/mtp-mini-next-q8_0.gguf"), sandbox.path("mtp-own.gguf")).unwrap();
    fs::copy(fixture("conformance/qwen35moe.gguf"), sandbox.path("other.gguf")).unwrap();
    sandbox.run(&["pack", "-m", "other.gguf", "-o", "other.pack.gguf"]).ok();
    sandbox.write("notes.npy", "not an array");
    symlink::symlink_file("own.gguf", sandbox.path("link.npy")).unwrap();
    fs::create_dir(sandbox.path("folder")).unwrap();
    let before = contents(&sandbox);
    for output in
        ["own.gguf", "mtp-own.gguf", "text.txt", "other.gguf", "other.pack.gguf", "notes.npy", "link.npy", "folder"]
    {
        Outcome::of(&mut score(&sandbox, output), b"").fails(&[output]);
        sandbox.run(&["pack", "-m", "own.gguf", "-o", output]).fails(&[output]);
        let saved = Outcome::of(&mut sandbox.command(&["chat", "own.gguf"]), format!("/save {output}\n").as_bytes());
        assert!(saved.stderr.contains("error: "), "{saved:?}");
    }
    assert!(contents(&sandbox) == before);
}

#[test]
fn an_older_output_is_replaced_whole_or_not_at_all() {
    let sandbox = with_inputs();
    let pack = sandbox.command(&["pack", "-m", "own.gguf", "-o", "own.pack.gguf"]);
    for mut command in [score(&sandbox, "out.npy"), pack] {
        Outcome::of(&mut command, b"").ok();
        let before = contents(&sandbox);
        with_full_disk(&sandbox, &command).fails(&["too large"]);
        assert!(contents(&sandbox) == before);
        Outcome::of(&mut command, b"").ok();
    }
}

#[test]
fn a_pack_is_refused_before_it_is_written_if_its_draft_layers_place_is_taken() {
    let sandbox = Sandbox::new();
    sandbox.write("mtp-new.gguf", "something else");
    sandbox.run(&["pack", "-m", &mini_next(), "-o", "new.gguf"]).fails(&["mtp-new.gguf"]);
    assert_eq!(contents(&sandbox), [("mtp-new.gguf".into(), b"something else".to_vec())]);
}

fn repeat(sandbox: &Sandbox, arguments: &[&str]) -> Command {
    let mut command = sandbox.command(&["run", "-m", &mini_next(), "-t", "0", "--no-think"]);
    command.args(arguments);
    command
}

#[test]
fn piped_input_goes_before_the_files_and_the_prompt() {
    let sandbox = Sandbox::new();
    sandbox.write("two.txt", "two");
    assert_eq!(Outcome::of(&mut repeat(&sandbox, &["two three"]), b"Repeat: one").ok(), "one\ntwo three\n");
    let with_file = Outcome::of(&mut repeat(&sandbox, &["-f", "two.txt", "three four"]), b"Repeat: one");
    assert_eq!(with_file.ok(), "one\ntwo\nthree four\n");
    Outcome::of(&mut repeat(&sandbox, &["Describe this"]), b"\x89PNG\0\xff").fails(&["not UTF-8"]);
}

#[test]
fn a_slow_pipe_is_awaited_and_says_so() {
    let sandbox = Sandbox::new();
    let mut child = repeat(&sandbox, &["two three"]).spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(stderr.next().unwrap().unwrap().contains("< /dev/null"));
    child.stdin.take().unwrap().write_all(b"Repeat: one").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"one\ntwo three\n");
}

#[test]
fn a_models_name_never_becomes_part_of_the_prompt() {
    let (sandbox, question) = (with_inputs(), "What is 7 + 5?");
    for name in ["./own.gguf", &fixture("mini-next"), "."] {
        assert!(sandbox.run(&["run", "-t", "0", name, question]).ok().contains("12"), "{name}");
    }
    for name in ["owner/repo", "owner/repo:q4_k_m", "hf.co/owner/repo", "qwen3.5-4b"] {
        sandbox.run(&["run", "--no-think", name, question]).fails(&[name, "not downloaded", "quote"]);
    }
    for name in ["llama3.2", "mistral:latest", "flash-next:q9", "./text.txt", "/no/such/model"] {
        sandbox.run(&["run", name, question]).fails(&[name, "-m"]);
    }
    assert_eq!(Outcome::of(&mut repeat(&sandbox, &["Repeat:", "and/or"]), b"").code, Some(0));
    assert_eq!(Outcome::of(&mut repeat(&sandbox, &["-n", "4", "and/or", question]), b"").code, Some(0));
}
