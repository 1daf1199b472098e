//! A server with `--cache-dir` is killed at random moments. Its successors never give another answer.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::servers::Served;
use crate::{Sandbox, mini_next};

const FLAGS: [&str; 4] = ["--threads", "1", "--cache-dir", "cache"];

/// The reply with its log probabilities and the count of cached tokens, unless the server has gone.
fn ask(url: &str, prompt: &[u32]) -> Option<(Value, u64)> {
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
    let body = json!({"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 3, "ignore_eos": true});
    let reply: Value = agent.post(format!("{url}/v1/completions")).send_json(body).ok()?.body_mut().read_json().ok()?;
    let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    Some((reply["choices"].clone(), cached.unwrap_or_else(|| panic!("{reply}"))))
}

fn files(sandbox: &Sandbox) -> HashSet<PathBuf> {
    std::fs::read_dir(sandbox.path("cache/strata-prefix-cache")).unwrap().map(|file| file.unwrap().path()).collect()
}

fn wait_until(mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(120));
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[test]
fn kills_never_change_an_answer() {
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(18));
    let reference = Served::start(&sandbox, &FLAGS[..2]);
    let (mut prompt, mut hits) = (Vec::new(), 0);
    for round in 0..10 {
        // Mostly the conversation goes on, and sometimes its end is edited.
        prompt.truncate(prompt.len().saturating_sub(if round % 4 == 3 { random.usize(..200) } else { 0 }));
        prompt.extend((0..random.usize(60..200)).map(|_| random.u32(..256)));
        let (expected, _) = ask(&reference.url, &prompt).unwrap();
        let server = Served::start(&sandbox, &FLAGS);
        let (url, before) = (server.url.clone(), files(&sandbox));
        let reply = std::thread::scope(|scope| {
            let asking = scope.spawn(|| ask(&url, &prompt));
            // By turns the kill falls as a file has been finished, as one has been begun, and about when one is read.
            let is_new = |ending| files(&sandbox).difference(&before).any(|path| path.extension().unwrap() != ending);
            match round % 3 {
                0 => wait_until(|| is_new("unfinished")),
                1 => wait_until(|| is_new("")),
                _ => std::thread::sleep(Duration::from_millis(random.u64(..20))),
            }
            std::thread::sleep(Duration::from_micros(random.u64(..2000)));
            drop(server);
            asking.join().unwrap()
        });
        assert!(reply.is_none_or(|(reply, _)| reply == expected), "round {round}");
        let (reply, cached) = ask(&Served::start(&sandbox, &FLAGS).url, &prompt).unwrap();
        assert_eq!(reply, expected, "round {round}, from {cached} cached tokens");
        hits += usize::from(cached > 0);
    }
    assert!(hits >= 5, "{hits}");
}

#[test]
fn conversations_outlast_an_idle_unload() {
    let sandbox = Sandbox::new();
    let server = Served::start(&sandbox, &["--cache-dir", "cache", "--idle-unload", "1"]);
    let prompt: Vec<_> = (0..200).collect();
    let (expected, _) = ask(&server.url, &prompt).unwrap();
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    wait_until(|| {
        std::thread::sleep(Duration::from_millis(50));
        let page = agent.get(format!("{}/metrics", server.url)).call().unwrap().body_mut().read_to_string().unwrap();
        page.lines().any(|line| line.starts_with("strata:model_loaded") && line.ends_with(" 0.0"))
    });
    assert_eq!(ask(&server.url, &prompt), Some((expected, 199)));
}

#[test]
fn a_folder_that_cannot_be_used_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let serve = |flags: &[&str]| sandbox.run(&[&["serve", "-m", &mini_next(), "--port", "0"], flags].concat());
    serve(&["--cache-dir", "file"]).fails(&["cannot keep conversations in file", "--cache-dir"]);
    serve(&["--cache-dir", "cache", "--cache-ram", "0"]).fails(&["--cache-ram"]);
    assert_eq!(serve(&["--cache-disk", "1GiB"]).code, Some(2));
}
