//! The `strata` command: arguments, downloads, progress and printing around the library crates.
//!
//! Results go to stdout and everything else to stderr.

mod bench;
mod chat;
mod check;
mod choice;
mod cure;
mod doctor;
mod habits;
mod http;
mod hub;
mod input;
mod inspect;
mod launch;
mod load;
mod machine;
mod models;
mod pack;
mod remote;
mod replay;
mod reply;
mod responder;
mod run;
mod running;
mod saved_logits;
mod score;
mod serve;
mod sizes;
mod terminal;
mod transcript;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

/// The exit status for wrong arguments.
const USAGE: u8 = 2;
/// What a shell reports for a program ended by a closed pipe.
const BROKEN_PIPE: u8 = 141;

const EXAMPLES: &str = "Examples:
  strata doctor
  strata run -m smollm2 \"What is the capital of France?\"
  strata chat -m flash-next
  strata serve -m flash-next
  strata launch claude";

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
    /// Start a coding agent against the running server, or start a server for it
    Launch(launch::Args),
    /// Download a model
    Pull(models::PullArgs),
    /// List the downloaded models
    #[command(alias = "ls")]
    List {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a downloaded model
    Rm(models::RemoveArgs),
    /// Save a model in the kernels' layout, which loads sooner and can run with less RAM
    Pack(pack::Args),
    /// Check this machine, and say which model fits it
    Doctor,
    /// Prove the engine on this machine and model, and print a report
    Check(check::Args),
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
    let arguments = respell(std::env::args_os().collect());
    if let Some(advice) = habits::find(&arguments) {
        terminal::report(&anyhow::anyhow!(advice));
        return ExitCode::from(USAGE);
    }
    let matches = Arguments::command().get_matches_from(arguments);
    let Arguments { command, verbose } = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    terminal::start_logging(verbose);
    match dispatch(command, &matches) {
        Ok(code) => code,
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
    if arguments.iter().skip(1).find(|word| *word != "--verbose").is_some_and(|command| command == "launch") {
        launch::set_apart(&mut arguments);
    }
    let word = |index: usize| arguments.get(index).and_then(|word| word.to_str()).unwrap_or_default();
    // After `run` the word may be a prompt, so that command decides for itself.
    let takes_model = ["chat", "serve", "pack", "check", "inspect", "score", "bench"].contains(&word(1));
    let next = 2 + (2..).take_while(|&index| ["--metadata", "--tensors"].contains(&word(index))).count();
    if takes_model && !word(next).is_empty() && !word(next).starts_with('-') {
        arguments.insert(next, "-m".into());
    }
    arguments
}

/// Whether any flag that chooses or sets up a model was given to the command.
fn sets_model(matches: &ArgMatches) -> bool {
    let is_given =
        |flags: &ArgMatches, id: &clap::Id| flags.value_source(id.as_str()) == Some(ValueSource::CommandLine);
    matches.subcommand().is_some_and(|(_, flags)| load::ModelArgs::ids().iter().any(|id| is_given(flags, id)))
}

fn dispatch(command: Command, matches: &ArgMatches) -> Result<ExitCode> {
    let done = match command {
        Command::Run(args) => run::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Launch(args) => return launch::run(args, sets_model(matches)),
        Command::Pull(args) => models::pull(&args),
        Command::List { json } => models::list(json),
        Command::Rm(args) => models::remove(&args),
        Command::Pack(args) => pack::run(&args),
        Command::Doctor => doctor::run(),
        Command::Check(args) => check::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Score(args) => score::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => {
            // The generator panics on a closed pipe, so it writes to memory.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "strata", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
