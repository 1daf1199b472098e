//! The `strata` command: arguments, downloads, progress and printing around the library crates.
//!
//! Results go to stdout and everything else to stderr.

mod bench;
mod chat;
mod choice;
mod cure;
mod doctor;
mod hub;
mod input;
mod inspect;
mod load;
mod machine;
mod models;
mod pack;
mod reply;
mod run;
mod score;
mod serve;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// What a shell reports for a program ended by a closed pipe.
const BROKEN_PIPE: u8 = 141;

const EXAMPLES: &str = "Examples:
  strata doctor
  strata run -m smollm2 \"What is the capital of France?\"
  strata chat -m flash-next
  strata serve -m flash-next";

#[derive(Parser)]
#[command(name = "strata", version, after_help = EXAMPLES)]
#[command(about = "Run Qwen3.8-Flash-Next on one NVIDIA GPU plus RAM, or on the CPU")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Also log the phases of loading and each chunk of a prompt
    #[arg(long, global = true)]
    verbose: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Answer one prompt
    Run(run::Args),
    /// Talk with a model in the terminal
    Chat(chat::Args),
    /// Serve the OpenAI and Anthropic APIs, and a chat page
    Serve(serve::Args),
    /// Download a model
    Pull(models::PullArgs),
    /// List the downloaded models
    #[command(alias = "ls")]
    List,
    /// Delete a downloaded model
    Rm {
        /// A name from `strata list`
        name: String,
    },
    /// Save a model in the kernels' layout, which loads sooner and can run with less RAM
    Pack(pack::Args),
    /// Check this machine, and say which model fits it
    Doctor,
    /// Show a model's layers and storage types
    Inspect(inspect::Args),
    /// Measure a text's perplexity, and save its logits
    Score(score::Args),
    /// Time prompts and decoding
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse_from(respell(std::env::args_os().collect()));
    terminal::start_logging(verbose);
    match dispatch(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::from(BROKEN_PIPE),
        Err(error) => {
            terminal::report(&error);
            ExitCode::FAILURE
        }
    }
}

/// Accepts two habits from other programs: `--serve`, and a model named right after the command without `-m`.
fn respell(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if let Some(first) = arguments.get_mut(1).filter(|first| *first == "--serve") {
        *first = "serve".into();
    }
    let word = |index: usize| arguments.get(index).and_then(|word| word.to_str()).unwrap_or_default();
    let names_model = match (word(1), word(2)) {
        (_, next) if next.is_empty() || next.starts_with('-') => false,
        ("run", next) => run::is_model_rather_than_prompt(next),
        (command, _) => ["chat", "serve", "pack", "inspect", "score", "bench"].contains(&command),
    };
    if names_model {
        arguments.insert(2, "-m".into());
    }
    arguments
}

fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Pull(args) => models::pull(&args),
        Command::List => models::list(),
        Command::Rm { name } => models::remove(&name),
        Command::Pack(args) => pack::run(&args),
        Command::Doctor => doctor::run(),
        Command::Inspect(args) => inspect::run(&args),
        Command::Score(args) => score::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => {
            // The generator panics on a closed pipe, so it writes to memory.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "strata", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
