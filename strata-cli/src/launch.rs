//! `strata launch`: starts a coding agent against a running server, or against one that lives as long as the agent.
//!
//! Settings reach the agent through its environment and its arguments, so the user's own files stay as they are.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};
use signal_hook::consts::{SIGINT, SIGTERM};
use strata_server::ServerOptions;

use crate::load::ModelArgs;
use crate::remote::{self, Remote, ServerArgs};
use crate::running;
use crate::terminal::{self, Verbosity, note};

/// The variable that holds the key, which would be visible to other users among the arguments.
const KEY_VARIABLE: &str = "STRATA_API_KEY";
const MOST_OUTPUT_TOKENS: u64 = 32_768;
const WATCH_PERIOD: Duration = Duration::from_millis(50);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static TERMINATED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(after_help = "Strata's own flags go before the agent's name, and the agent's after it.")]
pub struct Args {
    /// The agent to start
    agent: Agent,
    /// What to pass on to the agent
    #[arg(value_name = "ARGS", last = true)]
    arguments: Vec<OsString>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Agent {
    /// Claude Code
    Claude,
    /// Codex
    Codex,
    /// OpenCode
    Opencode,
}

/// Puts `--` after the agent's name, so that even a flag that Strata knows goes to the agent.
pub fn set_apart(arguments: &mut Vec<OsString>) {
    let is_agent =
        |word: &OsString| word.to_str().is_some_and(|word| <Agent as clap::ValueEnum>::from_str(word, false).is_ok());
    if let Some(after) = arguments.iter().position(is_agent).map(|at| at + 1)
        && arguments.get(after).is_some_and(|next| next != "--")
    {
        arguments.insert(after, "--".into());
    }
}

/// `sets_model` tells whether any flag of the model was given, which a server that is running could not obey.
pub fn run(args: Args, sets_model: bool) -> Result<ExitCode> {
    args.agent.require_installed()?;
    let found = match args.server.named()? {
        None if sets_model => args.server.offer_holder(&args.model)?,
        None => find_server(&args.server)?,
        named => named,
    };
    if let Some(remote) = found {
        return supervise(&args, &remote);
    }
    let (server, _announcement) =
        running::start(ServerOptions { port: 0, ..ServerOptions::default() }, args.model.prepare()?)?;
    let (url, runtime) = (running::local_url(server.address()), tokio::runtime::Runtime::new()?);
    let serving = runtime.spawn(server.serve(std::future::pending()));
    let code = supervise(&args, &args.server.connect(&url)?)?;
    if serving.is_finished() {
        runtime.block_on(serving)??;
    }
    runtime.shutdown_timeout(Duration::from_secs(5));
    Ok(code)
}

/// This user's own server, or else whatever serves at the default address, such as a container.
fn find_server(server: &ServerArgs) -> Result<Option<Remote>> {
    match &running::servers()[..] {
        [] => {
            let ServerOptions { host, port, .. } = ServerOptions::default();
            let url = format!("{host}:{port}");
            remote::has_model_loaded(&url).map(|_| server.connect(&url)).transpose()
        }
        [only] => server.connect(&only.url).map(Some),
        several => {
            let choices = several.iter().map(|server| format!("`--server {}` for {}", server.url, server.model));
            bail!("several servers are running; pass {}", choices.collect::<Vec<_>>().join(", or "))
        }
    }
}

/// Runs the agent to its end, and gives its exit code.
fn supervise(args: &Args, remote: &Remote) -> Result<ExitCode> {
    let (program, _) = args.agent.program_and_package();
    note!(
        "Starting {program} with {} at {}, in a context of {} tokens.",
        remote.model,
        remote.connection.url,
        remote.context
    );
    // The terminal is the agent's now, and Ctrl-C is for it alone.
    terminal::set_verbosity(Verbosity::Errors);
    signal_hook::flag::register(SIGINT, &INTERRUPTED)?;
    signal_hook::flag::register(SIGTERM, &TERMINATED)?;
    let settings = tempfile::Builder::new().suffix(".json").tempfile()?;
    let mut agent = args
        .agent
        .command(remote, settings.path())?
        .args(&args.arguments)
        .spawn()
        .with_context(|| format!("cannot start {program}"))?;
    loop {
        if let Some(status) = agent.try_wait()? {
            let code = status.code();
            // As a shell reports a program that a signal ended.
            #[cfg(unix)]
            let code = code.or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
            return Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from));
        }
        if TERMINATED.load(Ordering::Relaxed) {
            agent.kill()?;
        }
        thread::sleep(WATCH_PERIOD);
    }
}

impl Agent {
    fn program_and_package(self) -> (&'static str, &'static str) {
        match self {
            Self::Claude => ("claude", "@anthropic-ai/claude-code"),
            Self::Codex => ("codex", "@openai/codex"),
            Self::Opencode => ("opencode", "opencode-ai"),
        }
    }

    /// Asked first, since loading a model takes a while.
    fn require_installed(self) -> Result<()> {
        let (program, package) = self.program_and_package();
        let file = format!("{program}{}", env::consts::EXE_SUFFIX);
        let found =
            env::split_paths(&env::var_os("PATH").unwrap_or_default()).find(|folder| folder.join(&file).is_file());
        found.map(drop).with_context(|| format!("{program} is not on PATH; install it with `npm install -g {package}`"))
    }

    /// `settings_file` is a private, temporary file for what should not be an argument.
    fn command(self, Remote { connection, model, context }: &Remote, settings_file: &Path) -> Result<Command> {
        let (url, key) = (&connection.url, connection.key.as_deref().unwrap_or("none"));
        // The name comes from a model's file, and agents expand patterns such as `{file:…}` in their settings.
        let model = model.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c), "-");
        let output = MOST_OUTPUT_TOKENS.min(context / 4);
        let mut command = Command::new(self.program_and_package().0);
        command.env(KEY_VARIABLE, key);
        if let Some(host) = &connection.loopback {
            let others = env::var("no_proxy").or(env::var("NO_PROXY")).ok().filter(|hosts| !hosts.is_empty());
            let hosts =
                others.map_or(host.clone(), |hosts| if hosts == "*" { hosts } else { format!("{hosts},{host}") });
            command.env("no_proxy", &hosts).env("NO_PROXY", &hosts);
        }
        match self {
            Self::Claude => {
                let (context, output) = (context.to_string(), output.to_string());
                let variables = [
                    ("ANTHROPIC_BASE_URL", &**url),
                    ("ANTHROPIC_AUTH_TOKEN", key),
                    ("ANTHROPIC_MODEL", &model),
                    ("ANTHROPIC_DEFAULT_OPUS_MODEL", &model),
                    ("ANTHROPIC_DEFAULT_SONNET_MODEL", &model),
                    ("ANTHROPIC_DEFAULT_HAIKU_MODEL", &model),
                    ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context),
                    ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &output),
                    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                    // The user's own key and cloud accounts are not for this server.
                    ("ANTHROPIC_API_KEY", ""),
                    ("CLAUDE_CODE_USE_BEDROCK", ""),
                    ("CLAUDE_CODE_USE_VERTEX", ""),
                    ("CLAUDE_CODE_USE_FOUNDRY", ""),
                ];
                // An `env` in the user's settings overrides the environment, and `--settings` overrides that.
                let settings: Map<_, _> = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
                fs::write(settings_file, json!({"env": settings}).to_string())?;
                command.envs(variables).arg("--settings").arg(settings_file);
            }
            Self::Codex => {
                let settings: [(&str, Value); 7] = [
                    ("model", json!(model)),
                    ("model_context_window", json!(context)),
                    ("model_provider", json!("strata")),
                    ("model_providers.strata.name", json!("Strata")),
                    ("model_providers.strata.base_url", json!(format!("{url}/v1"))),
                    ("model_providers.strata.wire_api", json!("responses")),
                    ("model_providers.strata.env_key", json!(KEY_VARIABLE)),
                ];
                // These values are spelled alike in JSON and in TOML.
                command.args(settings.iter().flat_map(|(name, value)| ["-c".to_owned(), format!("{name}={value}")]));
            }
            Self::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "name": "Strata",
                    "options": {"baseURL": format!("{url}/v1"), "apiKey": format!("{{env:{KEY_VARIABLE}}}")},
                    "models": {&model: {"limit": {"context": context, "output": output}}},
                });
                let model = format!("strata/{model}");
                let settings = json!({"model": model, "small_model": model, "provider": {"strata": provider}});
                command.env("OPENCODE_CONFIG_CONTENT", settings.to_string());
            }
        }
        Ok(command)
    }
}
