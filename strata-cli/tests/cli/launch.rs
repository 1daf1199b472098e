//! `strata launch`, with shell scripts in place of the agents.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::servers::Served;
use crate::{Outcome, Sandbox, mini_next};

/// Launches a stand-in for an agent, which prints its arguments and environment and exits with 7, or by `$SIGNAL`.
fn launch(sandbox: &Sandbox, flags: &[&str], agent: &str) -> Command {
    fs::create_dir_all(sandbox.path("bin")).unwrap();
    // Another thread's child could inherit a descriptor that writes the script, which would then be too busy to run.
    sandbox.write(
        "agent.sh",
        "#!/bin/sh\nprintf 'argument %s\\n' \"$@\"\n/usr/bin/env\n[ -z \"$SIGNAL\" ] || kill -$SIGNAL $$\nexit 7\n",
    );
    let mut install = Command::new("install");
    assert!(install.arg(sandbox.path("agent.sh")).arg(sandbox.path("bin").join(agent)).status().unwrap().success());
    let mut command = sandbox.command(&[&["launch"], flags, &[agent, "-c", "a b", "-m", "--help"]].concat());
    command.env("PATH", sandbox.path("bin")).env("ANTHROPIC_API_KEY", "the user's own");
    command
}

#[test]
fn each_agent_is_told_the_running_servers_address_model_and_context() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, &["--api-key", "secret"]);
    let [claude, codex, opencode] = ["claude", "codex", "opencode"].map(|agent| {
        let outcome = Outcome::of(&mut launch(&sandbox, &["--api-key", "secret"], agent), b"");
        assert!(outcome.code == Some(7) && !outcome.stderr.contains("loaded in"), "{outcome:?}");
        assert!(outcome.stdout.contains("argument -c\nargument a b\nargument -m\nargument --help\n"));
        assert!(!outcome.stdout.lines().any(|line| line.starts_with("argument") && line.contains("secret")));
        outcome.stdout
    });
    let url = &served.url;
    for line in [
        &format!("ANTHROPIC_BASE_URL={url}"),
        "ANTHROPIC_AUTH_TOKEN=secret",
        "ANTHROPIC_API_KEY=",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS=2048",
    ] {
        assert!(claude.lines().any(|own| own == line), "{line} in {claude}");
    }
    for text in
        [&format!("base_url=\"{url}/v1\""), "model_context_window=2048", "model=\"mini-next", "STRATA_API_KEY=secret"]
    {
        assert!(codex.contains(text), "{text} in {codex}");
    }
    let settings = opencode.lines().find_map(|line| line.strip_prefix("OPENCODE_CONFIG_CONTENT=")).unwrap();
    let settings: Value = serde_json::from_str(settings).unwrap();
    let (provider, model) = (&settings["provider"]["strata"], &settings["model"].as_str().unwrap()["strata/".len()..]);
    assert_eq!(provider["options"]["baseURL"], format!("{url}/v1"));
    assert_eq!(provider["models"][model]["limit"]["context"], 2048);
}

#[test]
fn launch_starts_a_server_for_as_long_as_the_agent_runs() {
    let sandbox = Sandbox::new();
    let flags = ["-m", &mini_next(), "--device", "cpu", "--max-context", "1k"];
    let outcome = Outcome::of(&mut launch(&sandbox, &flags, "claude"), b"");
    assert!(outcome.code == Some(7) && outcome.stdout.contains("CLAUDE_CODE_MAX_CONTEXT_TOKENS=1024"), "{outcome:?}");
    assert_eq!(fs::read_dir(sandbox.path("cache/strata/servers")).unwrap().count(), 0);

    assert_eq!(Outcome::of(launch(&sandbox, &flags, "claude").env("SIGNAL", "KILL"), b"").code, Some(137));

    let mut absent = sandbox.command(&["launch", "-m", &mini_next(), "codex"]);
    Outcome::of(absent.env("PATH", sandbox.path("bin")), b"").fails(&["npm install -g @openai/codex"]);
}
