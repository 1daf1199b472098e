//! `strata check`: proves the engine on this machine and this file, in a report that is fit to be made public.
//!
//! Only one copy of the model is loaded at a time. The report holds no path, and no name of a user, host or file.

mod agreement;
mod replies;

use std::fmt::Display;
use std::io;

use anyhow::{Result, ensure};
use indicatif::{BinaryBytes, DecimalBytes};
use strata_kernels::matmul::InstructionSet;
use strata_model::Model;

use self::agreement::Logits;
use crate::load::{ModelArgs, Prepared};
use crate::machine::Machine;
use crate::terminal::{self, out, printable};

/// Ordinary prose that no model has learnt by heart, so that many of its tokens are in doubt.
const TEXT: &str = "The village had one bridge, and every spring the river tried to take it away. In 1952 the council \
    hired an engineer from the city, who spent three weeks measuring the water with a rope and a stopwatch. She found \
    that the trouble was not the flood itself, but the trees that it carried down from the hills. They caught on the \
    two middle piers and made a dam, and the water then dug under the stones. Her report proposed a single steel \
    arch, forty metres long, with nothing standing in the stream. The farmers thought that it would cost too much, \
    and the miller said that it would be ugly. But the following April the old bridge fell, and for five months the \
    children went to school by boat. When the council met again in the autumn, nobody spoke against the plan, and \
    the only question that was left to settle was who would";
/// The most tokens of the text that are read. A 125B model reads them in a second or two on a CPU.
const MOST_TOKENS: usize = 192;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

/// What one part of the check found.
#[derive(Debug, PartialEq)]
enum Verdict {
    Holds(String),
    Fails(String),
    /// It could not be tried here, for this reason.
    Skipped(String),
    /// A figure that is neither right nor wrong.
    Measured(String),
}

impl Verdict {
    fn of(holds: bool, finding: String) -> Self {
        if holds { Self::Holds(finding) } else { Self::Fails(finding) }
    }
}

/// Prints verdicts as they come, and counts the failures.
struct Report {
    /// The paths that an error might name, longest first.
    private: Vec<String>,
    failures: usize,
}

impl Report {
    fn add(&mut self, subject: &str, verdict: Verdict) -> io::Result<()> {
        self.failures += usize::from(matches!(verdict, Verdict::Fails(_)));
        let (mark, text) = match verdict {
            Verdict::Holds(text) => ("ok", text),
            Verdict::Fails(text) => ("FAILED", text),
            Verdict::Skipped(text) => ("skipped", text),
            Verdict::Measured(text) => ("", text),
        };
        let text = self.private.iter().fold(text, |text, path| text.replace(path, "FILE"));
        out!("{mark:<9}{subject}: {}", printable(&text))
    }
}

fn fact(label: &str, text: impl Display) -> io::Result<()> {
    out!("{:<9}{text}", format!("{label}:"))
}

pub fn run(args: &Args) -> Result<()> {
    let prepared = args.model.prepare()?;
    let mut tokens = prepared.model.tokenizer()?.encode_prompt(TEXT);
    tokens.truncate(MOST_TOKENS);
    let options = &prepared.options.runner;
    describe_machine(&Machine::probe()?, options.instruction_set.unwrap_or_else(InstructionSet::best))?;
    fact("model", describe_model(&prepared.model))?;
    fact("flags", format!("--kv {:?} --hyper {:?}", options.cache, options.hyper).to_lowercase())?;

    let files = prepared.model.all_files().chain(prepared.options.runner.expert_profile.as_deref());
    let mut report = Report { private: files.map(|file| file.display().to_string()).collect(), failures: 0 };
    report.private.sort_by_key(|path| std::cmp::Reverse(path.len()));
    match examine(prepared, &tokens, &mut report) {
        Err(error) if !error.is::<io::Error>() => {
            report.add("Running the model", Verdict::Fails(terminal::describe(&error)))?;
        }
        examined => examined?,
    }
    ensure!(
        report.failures == 0,
        "the check failed; if no line above gives the cure, paste them all into a bug report"
    );
    Ok(out!("\nAll that was tried holds.")?)
}

fn examine(mut prepared: Prepared, tokens: &[u32], report: &mut Report) -> Result<()> {
    let mut runner = prepared.load_quietly()?;
    out!("{}\n", runner.info())?;
    // A long context may have turned YaRN on, and the CPU must run the same model.
    prepared.model = runner.model().clone();
    let info = runner.info().clone();

    let logits = Logits::of(&mut runner, tokens)?;
    report.add("Decode against prefill", agreement::compare(&logits.decode, &logits.prefill))?;
    for (subject, verdict) in replies::drafts(&mut runner, tokens, &prepared.options)? {
        report.add(subject, verdict)?;
    }
    report.add("Flash-Next's smoke test", replies::FLASH_NEXT.run(&mut runner)?)?;
    drop(runner);

    if !info.parts.is_empty() {
        report
            .add("The split against one device", agreement::against_one_device(&prepared, &info, tokens, &logits)?)?;
    }
    if info.gpu.is_none() {
        return Ok(report
            .add("GPU against CPU", Verdict::Skipped("the model runs on the CPU, so no GPU code was tried".into()))?);
    }
    let (scope, [prefill, decode]) = agreement::against_cpu(prepared, tokens, logits)?;
    report.add(&format!("GPU prefill against CPU{scope}"), prefill)?;
    Ok(report.add(&format!("GPU decode against CPU{scope}"), decode)?)
}

fn describe_machine(machine: &Machine, set: InstructionSet) -> io::Result<()> {
    fact("strata", format_args!("{}, on {}", machine.build(), std::env::consts::OS))?;
    fact("CPU", format_args!("{}, {set}; {} of RAM", machine.cpu, BinaryBytes(machine.ram)))?;
    let driver = strata_kernels::driver_version().unwrap_or(0);
    for gpu in machine.gpus.iter().flatten() {
        let (memory, major, minor) = (BinaryBytes(gpu.memory as u64), driver / 1000, driver % 1000 / 10);
        fact(
            "GPU",
            format_args!("{}, sm_{}, {memory}; the driver supports CUDA {major}.{minor}", gpu.name, gpu.architecture),
        )?;
    }
    Ok(())
}

/// Its shape and storage types, which identify a published file. Its name might be private.
fn describe_model(model: &Model) -> String {
    let mut formats: Vec<_> = model.tensors().iter().map(|tensor| tensor.format().name()).collect();
    formats.sort_unstable();
    formats.dedup();
    let bytes = DecimalBytes(model.tensors().iter().map(|tensor| tensor.bytes() as u64).sum());
    let (architecture, layers, width) = (model.architecture, model.layers.len(), model.width);
    let kind = if model.is_pack() { "a pack of " } else { "" };
    format!("{architecture}, {layers} layers of width {width}; {kind}{bytes} in {}", formats.join(", "))
}
