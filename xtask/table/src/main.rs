//! One table across the whole product: each architecture, storage type, device and interface, against the hardware's
//! limits. It needs no cargo, only a `strata` binary.
//!
//! Cases run in a second process, which is started again after one that fails: a GPU's fault outlasts its case.

mod cases;
mod interfaces;
mod measure;
mod report;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde::{Deserialize, Serialize};
use strata_kernels::{Device, Peaks};

use crate::cases::Case;
use crate::measure::{Bench, Target};
use crate::report::Row;

/// Measure each architecture, storage type and interface on synthetic models, and print the results as CSV
#[derive(Parser)]
struct Args {
    /// The `strata` binary
    strata: PathBuf,
    /// Where to write the models, one at a time and of up to 2 GB; best a RAM disk
    scratch: PathBuf,
    /// Measure only the cases that have all the words of one of these, such as "architecture,dense Q4_K,IQ3_S"
    #[arg(long, value_name = "WORDS,..", value_delimiter = ',', default_value = "")]
    only: Vec<String>,
    /// Later devices are checked against the first
    #[arg(long, value_delimiter = ',', value_parser = ["cpu", "cuda"], default_value = "cpu,cuda")]
    devices: Vec<String>,
    /// Stop repeating a measurement after this many milliseconds
    #[arg(long, default_value_t = 60)]
    patience: u64,
    /// Leave each model in the scratch folder, for `strata bench --profile`
    #[arg(long)]
    keep: bool,
    /// Be the second process, from this case on
    #[arg(long, hide = true)]
    from: Option<usize>,
}

/// What the second process prints, one to a line.
#[derive(Serialize, Deserialize)]
enum Message {
    Peaks(String),
    Row(Row),
    CaseDone,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let is_chosen = |case: &Case| {
        let has = |word: &str| case.name().split(' ').any(|own| own.eq_ignore_ascii_case(word));
        args.only.iter().any(|words| words.split_whitespace().all(has))
    };
    let cases: Vec<_> = Case::all().filter(is_chosen).collect();
    ensure!(
        !cases.is_empty(),
        "no case has those words; try architecture, dense, experts, interface or a storage type"
    );
    ensure!(args.scratch.is_dir(), "{} is not a folder", args.scratch.display());
    match args.from {
        Some(from) => work(&args, &cases[from..]),
        None => supervise(&args, &cases),
    }
}

fn supervise(args: &Args, cases: &[Case]) -> Result<()> {
    let (mut rows, mut failed, mut next, started) = (Vec::new(), Vec::new(), 0, Instant::now());
    while next < cases.len() {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).arg(format!("--from={next}"));
        let (mut worker, mut has_devices) = (command.stdout(Stdio::piped()).spawn()?, false);
        for line in BufReader::new(worker.stdout.take().context("no pipe")?).lines() {
            match serde_json::from_str(&line?)? {
                Message::Peaks(peaks) if next == 0 => {
                    eprint!("{peaks}");
                    println!("{}", report::HEADER);
                }
                Message::Peaks(_) => {}
                Message::Row(row) => {
                    println!("{row}");
                    rows.push(row);
                }
                Message::CaseDone => next += 1,
            }
            has_devices = true;
        }
        let status = worker.wait()?;
        ensure!(has_devices, "a device cannot be used; choose others with --devices");
        if let Some(case) = cases.get(next) {
            eprintln!("{} failed: {status}", case.name());
            failed.push(case.name());
            next += 1;
        }
    }
    args.devices.iter().for_each(|device| eprintln!("{}", report::worst(&rows, device)));
    eprintln!("The table took {:.0} s.", started.elapsed().as_secs_f64());
    ensure!(failed.is_empty(), "these cases failed: {}", failed.join(", "));
    Ok(())
}

fn work(args: &Args, cases: &[Case]) -> Result<()> {
    let send = |message: Message| println!("{}", serde_json::json!(message));
    // Holding the devices keeps the GPU's context from being made again for each model.
    let open = |name: &String| if name == "cpu" { Device::cpu(0) } else { Device::cuda(0) };
    let devices = args.devices.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let target = |(name, device): (&String, &Device)| Ok(Target { name: name.clone(), peaks: device.peaks()? });
    let targets = args.devices.iter().zip(&devices).map(target).collect::<Result<Vec<_>>>()?;
    send(Message::Peaks(targets.iter().map(describe).collect()));

    let bench = Bench { targets: &targets, strata: &args.strata, patience: Duration::from_millis(args.patience) };
    for &case in cases {
        let folder = tempfile::tempdir_in(&args.scratch)?;
        let folder: &Path = if args.keep { &args.scratch } else { folder.path() };
        let path = folder.join(case.name().replace(' ', "-") + ".gguf");
        case.write_model(&path)?;
        bench.run(case, &path, |row| send(Message::Row(row))).with_context(|| case.name())?;
        send(Message::CaseDone);
    }
    Ok(())
}

fn describe(target: &Target) -> String {
    let Peaks { bytes, float_operations, integer_operations } = target.peaks;
    let (name, bytes, floats, integers) =
        (&target.name, bytes / 1e9, float_operations / 1e12, integer_operations / 1e12);
    format!("Limits of {name}: {bytes:.0} GB/s, {floats:.2} TFLOP/s, {integers:.2} TOP/s in 8 bits.\n")
}
