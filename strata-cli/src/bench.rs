//! `strata bench`: chooses the measurements and prints them.

use anyhow::{Result, ensure};
use serde_json::json;
use strata_runtime::bench::{self, Plan};
use strata_runtime::runner::InstructionSet;

use crate::load::ModelArgs;
use crate::terminal::{note, out};
use crate::{replay, sizes};

#[derive(clap::Args)]
#[command(after_help = "With any of --prompts, --depths and --streams, only those are measured.")]
pub struct Args {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also show launches and time by operation
    #[arg(long)]
    profile: bool,
    /// Time prompts of these lengths
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = sizes::tokens)]
    prompts: Vec<usize>,
    /// Time decode windows at these depths
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = sizes::tokens)]
    depths: Vec<usize>,
    /// The rows in those windows: up to 8 of one sequence, or one of each of more [default: 1,4,8]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = sizes::count)]
    rows: Vec<usize>,
    /// Reach a depth by copying a short prompt's cache, not by reading a long one
    #[arg(long)]
    synthetic: bool,
    /// Time whole replies with these numbers of streams at once
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = sizes::count)]
    streams: Vec<usize>,
    /// The prompt's length in each of those streams
    #[arg(long, value_name = "N", value_parser = sizes::tokens)]
    stream_prompt: Option<usize>,
    /// The reply's length in each
    #[arg(short = 'n', long, value_name = "N", value_parser = sizes::tokens)]
    stream_reply: Option<usize>,
    #[command(flatten)]
    replay: replay::Args,
    #[command(flatten)]
    model: ModelArgs,
}

impl Args {
    /// Whether only some measurements were asked for. A flag for one of the others is refused.
    fn is_selective(&self) -> Result<bool> {
        let [prompts, depths, streams] = [&self.prompts, &self.depths, &self.streams].map(|list| !list.is_empty());
        let has_lengths = self.stream_prompt.is_some() || self.stream_reply.is_some();
        if prompts || depths || streams {
            ensure!(depths || self.rows.is_empty() && !self.synthetic, "--rows and --synthetic need --depths here");
            ensure!(streams || !has_lengths, "--stream-prompt and -n need --streams here");
            ensure!(prompts || depths || !self.profile, "--profile needs --prompts or --depths here");
        }
        Ok(prompts || depths || streams)
    }
}

pub fn run(args: Args) -> Result<()> {
    if let Some(done) = args.replay.run(args.json) {
        return done;
    }
    let is_selective = args.is_selective()?;
    let prepared = args.model.prepare()?;
    let mut runner = prepared.load_runner()?;
    let (spec, synthetic, profile) = (prepared.options.spec, args.synthetic, args.profile);
    let mut plan = Plan { spec, synthetic, profile, ..Plan::for_runner(&runner) };
    if !args.rows.is_empty() {
        plan.rows = args.rows;
    }
    if is_selective {
        (plan.prompts, plan.depths, plan.streams) = (args.prompts, args.depths, args.streams);
    }
    for (prompt, reply) in [&mut plan.alone, &mut plan.together] {
        (*prompt, *reply) = (args.stream_prompt.unwrap_or(*prompt), args.stream_reply.unwrap_or(*reply));
    }

    let (mut measurements, mut printed) = (Vec::new(), Ok(()));
    let peaks = runner.peaks()?;
    bench::run(&mut runner, &plan, &peaks, |measurement| {
        if args.json {
            note!("{measurement}");
            measurements.push(measurement.clone());
        } else if printed.is_ok() {
            printed = out!("{measurement}");
        }
    })?;
    if args.json {
        let (model, info) = (&prepared.model.name, runner.info());
        let (device, threads) = (&info.device, info.threads);
        let report = json!({
            "version": 1,
            "model": model,
            "device": device,
            "threads": threads,
            "instruction_set": InstructionSet::best().to_string(),
            "measurements": measurements,
        });
        printed = out!("{report:#}");
    }
    Ok(printed?)
}
