//! Writes the twin and runs the commands behind docs/performance.md, printing each before its output. It needs no cargo.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use strata_kernels::{Format, platform};
use strata_table::Process;
use strata_twin::Twin;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// The ids that the twin's prompts are made of: its words, from the one that prompts start with.
const WORDS: std::ops::Range<u32> = 256..248_044;
const FIRST_ID: u32 = 1000;
const SMALL_CARD: &str = "--vram 12GiB --threads 6";

/// Measure the published figures on the twin
#[derive(Parser)]
struct Args {
    /// The `strata` binary
    strata: PathBuf,
    /// Where to write the twin (46 GB), and for `pack` its pack (41 GB); best a RAM disk
    scratch: PathBuf,
    /// What to measure [default: all, and `disk` only with --disk]
    parts: Vec<Part>,
    /// Use this twin, written with --wrong-draft, for all parts but `types` and `disk`
    #[arg(long, value_name = "FOLDER")]
    twin: Option<PathBuf>,
    /// A folder on a real disk, for the full n-gram table (29 GB)
    #[arg(long, value_name = "FOLDER", required_if_eq("parts", "disk"))]
    disk: Option<PathBuf>,
    /// The server's `load` example [default: examples/load beside `strata`]
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// The twin's layers
    #[arg(long, default_value_t = 48)]
    layers: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Part {
    /// A few windows and prompts, to compare builds
    Short,
    /// Windows, prompts and replies with everything on the GPU
    Resident,
    /// A context of 500,000 tokens
    Long,
    /// Many streams, follow-ups and agents
    Http,
    /// Less GPU memory
    Budgets,
    /// Two halves of the GPU as two cards, against one half
    Split,
    /// A small GPU with no flags, with little pinned RAM, with too little RAM, and with agents
    Pc,
    /// No GPU
    Cpu,
    /// Starting from a pack file
    Pack,
    /// Other storage types for the experts
    Types,
    /// The full n-gram table, cold and cached
    Disk,
}

/// The twin in a folder, and a folder for other files.
struct Figures<'a> {
    args: &'a Args,
    twin: PathBuf,
    folder: &'a Path,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut parts = args.parts.clone();
    if parts.is_empty() {
        parts.extend(Part::value_variants().iter().filter(|&&part| part != Part::Disk || args.disk.is_some()));
    }
    // The last two parts replace the twin.
    parts.sort();
    let folder = tempfile::tempdir_in(&args.scratch)?;
    let mut figures = Figures { args: &args, twin: args.twin.clone().unwrap_or_default(), folder: folder.path() };
    if args.twin.is_none() && parts[0] < Part::Types {
        figures.write_twin(|twin| twin.wrong_draft = true)?;
    }
    let mut failures = 0;
    for part in parts {
        if let Err(error) = figures.measure(part) {
            eprintln!("error: {error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of the parts failed");
    Ok(())
}

impl Figures<'_> {
    fn measure(&mut self, part: Part) -> Result<()> {
        const SHORT: &str = "bench -m TWIN --depths 4096 --prompts 512,32768";
        const REPLY: &str = "run -m TWIN --tokens 4096.json -n 512 -t 0";
        match part {
            Part::Short => self.run(SHORT),
            Part::Resident => {
                let sizes = "--depths 4096,32768,131072 --prompts 128,512,4096,32768,131072";
                self.run(&format!("bench -m TWIN --max-context 140000 {sizes}"))?;
                self.run("bench -m TWIN --depths 1024 --rows 16,32,64,128")?;
                ["", "--spec 1", "--mtp WRONG"].iter().try_for_each(|drafts| self.run(&format!("{REPLY} {drafts}")))
            }
            Part::Long => {
                self.run("bench -m TWIN --max-context 524288 --depths 500000 --rows 1 --prompts 500000")?;
                let card = "--vram 22GiB --threads 6 --max-context 524288";
                self.run(&format!("run -m TWIN --tokens 500000.json -n 512 -t 0 --no-lookup {card}"))
            }
            Part::Http => {
                self.serve("--parallel 128", &["1,8,32,64,128"])?;
                self.serve("", &["agents", "1,8"])?;
                self.serve(SMALL_CARD, &["4", "4096", "200"])
            }
            Part::Budgets => [8, 12, 16, 24].iter().try_for_each(|budget| {
                let prompts = if *budget == 12 { "200,4096,32768" } else { "32768" };
                self.run(&format!("bench -m TWIN --vram {budget}GiB --threads 6 --streams 1 --prompts {prompts}"))
            }),
            Part::Split => ["cuda:0", "cuda:0,cuda:0"].iter().try_for_each(|device| {
                let halves = format!("bench -m TWIN --device {device} --multiprocessors 64 --threads 6");
                self.run(&format!("{halves} --depths 4096 --rows 1,4,64,128 --prompts 4096,32768"))?;
                self.run(&format!("{halves} --vram 12GiB --streams 1 --prompts 32768"))
            }),
            Part::Pc => {
                for flags in
                    ["12GiB --threads 6", "12GiB", "12GiB --pin 1GiB", "12GiB --ram 30GiB", "16GiB --ram 30GiB"]
                {
                    self.serve(&format!("--vram {flags}"), &["reply"])?;
                }
                self.serve(SMALL_CARD, &["agents", "1"])?;
                self.serve(SMALL_CARD, &["agents", "4", "3"])
            }
            Part::Cpu => ["--prompts 512 --rows 1,4", "--rows 1 --threads 6"]
                .iter()
                .try_for_each(|flags| self.run(&format!("bench -m TWIN --device cpu --no-mtp --depths 512 {flags}"))),
            Part::Pack => {
                self.run("pack -m TWIN -o PACK")?;
                for model in ["TWIN", "PACK"] {
                    self.run(&format!("run -m {model} --tokens 3.json -n 1 -t 0 {SMALL_CARD}"))?;
                }
                Ok(fs::remove_file(self.word("PACK")?)?)
            }
            Part::Types => [Format::IQ3_S, Format::IQ2_XS].into_iter().try_for_each(|format| {
                self.write_twin(|twin| twin.experts = format)?;
                self.run(SHORT)
            }),
            Part::Disk => {
                let disk = tempfile::tempdir_in(self.args.disk.as_ref().context("give --disk")?)?;
                self.write_twin(|twin| (twin.table_rows, twin.table_folder) = (20_000_000, Some(disk.path().into())))?;
                let table = File::open(self.twin.join("twin-00002-of-00002.gguf"))?;
                for line in ["run -m TWIN --tokens 32768.json -n 512 -t 0", &format!("{REPLY} --spec 1")] {
                    ensure!(platform::forget_cached(&table)?, "this system cannot drop a file from its cache");
                    println!("\nCold, and then cached:");
                    self.run(line).and_then(|()| self.run(line))?;
                }
                Ok(())
            }
        }
    }

    fn write_twin(&mut self, change: impl FnOnce(&mut Twin)) -> Result<()> {
        self.twin = self.folder.join("twin");
        if self.twin.exists() {
            fs::remove_dir_all(&self.twin)?;
        }
        let mut twin = Twin { layers: self.args.layers, ..Twin::parse_from([Path::new("twin"), &self.twin]) };
        change(&mut twin);
        println!("\nThe twin, with {} experts:", twin.experts);
        twin.write()
    }

    /// What a word of a command stands for. `N.json` is a prompt of N ids, and is written now.
    fn word(&self, word: &str) -> Result<PathBuf> {
        if let Some(length) = word.strip_suffix(".json") {
            let ids: Vec<_> = (FIRST_ID..WORDS.end).chain(WORDS.cycle()).take(length.parse()?).collect();
            fs::write(self.folder.join(word), serde_json::to_string(&ids)?)?;
            return Ok(self.folder.join(word));
        }
        Ok(match word {
            "TWIN" => self.twin.clone(),
            "WRONG" => self.twin.join("wrong-draft"),
            "PACK" => self.folder.join("pack.gguf"),
            _ => word.into(),
        })
    }

    fn command(&self, line: &str) -> Result<Command> {
        println!("\n$ strata {line}");
        let mut command = Command::new(&self.args.strata);
        command.args(line.split_whitespace().map(|word| self.word(word)).collect::<Result<Vec<_>>>()?);
        Ok(command)
    }

    /// Runs `strata`, and prints when a reply began and the most RAM that it was seen to hold.
    fn run(&self, line: &str) -> Result<()> {
        let mut command = self.command(line)?;
        if line.starts_with("run") {
            command.stdout(Stdio::piped());
        }
        let started = Instant::now();
        let mut child = command.spawn().with_context(|| format!("cannot run {}", self.args.strata.display()))?;
        if let Some(mut reply) = child.stdout.take() {
            std::thread::spawn(move || {
                reply.read_exact(&mut [0])?;
                eprintln!("first token after {:.2} s", started.elapsed().as_secs_f64());
                io::copy(&mut reply, &mut io::sink())
            });
        }
        let (mut system, pid, mut most) = (System::new()?, Pid::from_u32(child.id()), 0);
        while child.try_wait()?.is_none() {
            let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, memory);
            most = system.process(pid).map_or(most, |process| most.max(process.memory()));
            std::thread::sleep(Duration::from_millis(100));
        }
        println!("peak RAM: {:.1} GiB", most as f64 / f64::from(1 << 30));
        ensure!(child.wait()?.success(), "`strata {line}` failed");
        Ok(())
    }

    fn serve(&self, flags: &str, load_arguments: &[&str]) -> Result<()> {
        let (_server, url) = Process::serve(&mut self.command(&format!("serve -m TWIN {flags}"))?)?;
        let load = self.args.load.clone().unwrap_or(self.args.strata.with_file_name("examples/load"));
        let status = Command::new(&load).arg(url).args(load_arguments).status();
        ensure!(status.with_context(|| format!("cannot run {}", load.display()))?.success(), "the load failed");
        Ok(())
    }
}
