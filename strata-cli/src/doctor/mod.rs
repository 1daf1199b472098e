//! `strata doctor`: what this machine has, how fast it is, which file fits it, and the cure for each problem.

mod forecast;
mod rates;

use std::fmt::Display;
use std::io;

use anyhow::Result;
use console::style;
use indicatif::DecimalBytes;
use strata_kernels::matmul::InstructionSet;
use strata_kernels::{Device, Error, GpuInfo, Peaks};
use strata_runtime::runner::Fit;

use self::forecast::{Card, PROMPT_TOKENS, Pc, rounded};
use crate::choice::{self, Candidate, Disk};
use crate::hub::Hub;
use crate::hub::catalog::{CATALOG, FLASH_NEXT, SMOLLM2};
use crate::machine::{self, Machine};
use crate::terminal::out;

/// Bytes a second. PCIe 3.0 x16 and 4.0 x8 give about 12e9.
const SLOW_LINK: f64 = 8e9;
/// Bytes a second. One channel of DDR4 gives about 20e9.
const SLOW_RAM: f64 = 22e9;
/// Seconds. An SSD answers in a tenth of this, and a hard disk in ten times it.
const SLOW_DISK_READ: f64 = 1e-3;
/// Tokens a second. A slower model is not one to start with.
const SLOW_DECODE: f64 = 4.0;
/// Bytes a second, for a disk that could not be measured.
const USUAL_DISK: f64 = 2e9;

/// Prints facts as they are found, and keeps the problems for the end.
#[derive(Default)]
struct Report {
    problems: Vec<String>,
}

impl Report {
    fn problem_if(&mut self, holds: bool, cure: impl Display) {
        self.problems.extend(holds.then(|| cure.to_string()));
    }
}

fn fact(label: &str, text: impl Display) -> io::Result<()> {
    out!("{:<8}{text}", style(label).bold())
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

pub fn run() -> Result<()> {
    let (machine, hub, mut report) = (Machine::probe()?, Hub::from_env()?, Report::default());
    fact("Strata", machine.build())?;
    let card = check_gpus(&machine, &mut report)?.into_iter().max_by_key(|card| card.gpu.memory);
    let cpu = check_host(&machine, &mut report)?;
    let disk_rate = check_disk(&hub, &mut report)?.unwrap_or(USUAL_DISK);
    let threads = std::thread::available_parallelism()?.get();
    let cores = sysinfo::System::physical_core_count().map_or(threads, |cores| cores.min(threads));
    let pc = Pc { card, cpu, cores, has_avx512: forecast::has_avx512(), ram_bytes: machine.ram, disk_rate };
    let choice = check_models(&machine, &pc, &hub, &mut report)?;
    print_forecast(&pc)?;

    out!("")?;
    let columns = usize::from(console::Term::stdout().size().1);
    for problem in &report.problems {
        let lines = textwrap::wrap(problem, columns.saturating_sub(2));
        out!("{} {}", style("!").yellow().bold(), lines.join("\n  "))?;
    }
    if report.problems.is_empty() {
        out!("{}", style("No problems found.").green())?;
    }
    Ok(out!("\nStart with: {}", style(format_args!("strata chat -m {choice}")).bold())?)
}

/// Returns those that can be used.
fn check_gpus(machine: &Machine, report: &mut Report) -> Result<Vec<Card>> {
    let gpus = machine.gpus.as_deref().unwrap_or_default();
    let cure = match &machine.gpus {
        Err(Error::NoDriver | Error::OldDriver(_)) if machine.is_wsl => {
            "No usable NVIDIA driver. Install version 580 or later on Windows, not inside WSL2, \
             then run `wsl --shutdown`."
        }
        Err(Error::NoDriver) => "No NVIDIA driver, so models run on the CPU. For a GPU, install version 580 or later.",
        Err(error) => &format!("Models run on the CPU: {error}."),
        Ok(_) => {
            "The driver lists no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs `--gpus all`."
        }
    };
    report.problem_if(gpus.is_empty(), cure);
    if gpus.is_empty() {
        fact("GPU", "none")?;
    } else if let Ok(version) = strata_kernels::driver_version() {
        fact("Driver", format_args!("supports CUDA {}.{}", version / 1000, version % 1000 / 10))?;
    }
    let mut cards = Vec::new();
    for gpu in gpus {
        let (memory, rate) = (gibibytes(gpu.memory as u64), gpu.bandwidth / 1e9);
        fact(
            "GPU",
            format_args!("{} (cuda:{}, sm_{}), {memory} at {rate:.0} GB/s", gpu.name, gpu.ordinal, gpu.architecture),
        )?;
        match measure_gpu(gpu) {
            Ok((code, free, link)) => {
                let slowness = if gpu.is_slowed_by(code) { ", which is a slow fallback" } else { "" };
                fact("", format_args!("runs the code for sm_{code}{slowness}"))?;
                let cure = format!(
                    "This build has no code of the {}'s own. Build again on this machine, without STRATA_CUDA_ARCHS, or \
                     take the archive's binary.",
                    gpu.name
                );
                report.problem_if(gpu.is_slowed_by(code), cure);
                fact("", format_args!("{} free; link measured at {:.1} GB/s", gibibytes(free as u64), link / 1e9))?;
                let held = gibibytes((gpu.memory - free) as u64);
                let cure = format!("Other programs hold {held} of the GPU. Close them: more experts then fit on it.");
                report.problem_if(gpu.memory - free > gpu.memory / 4, cure);
                let cure = "The link to the GPU is slow. Put the card in the x16 slot that is wired to the CPU.";
                report.problem_if(link < SLOW_LINK, cure);
                cards.push(Card { gpu: gpu.clone(), code, link_rate: link });
            }
            Err(error) => report.problems.push(format!("The {} cannot be used: {error}.", gpu.name)),
        }
    }
    if gpus.len() > 1 {
        fact("", format_args!("{} GPUs: a model takes one, or with `--device all` every one that helps", gpus.len()))?;
    }
    Ok(cards)
}

/// The compute capability of the code that it runs, its free bytes, and the rate of its link.
fn measure_gpu(gpu: &GpuInfo) -> strata_kernels::Result<(u32, usize, f64)> {
    let device = Device::cuda(gpu.ordinal)?;
    Ok((device.code_architecture().unwrap_or(0), device.free_memory()?.unwrap_or(0), device.link_rate()?))
}

/// Returns the CPU's rates.
fn check_host(machine: &Machine, report: &mut Report) -> Result<Peaks> {
    let (threads, best) = (std::thread::available_parallelism()?.get(), InstructionSet::best());
    fact("CPU", format_args!("{}, {threads} threads, {best}", machine.cpu))?;
    let cure = "Without AVX2 the CPU is slow. In a virtual machine, pass the host's CPU type through.";
    report.problem_if(best == InstructionSet::PORTABLE, cure);

    let peaks = Device::cpu(threads)?.peaks()?;
    let (total, available, rate) = (gibibytes(machine.ram), gibibytes(machine.available_ram), peaks.bytes);
    fact("RAM", format_args!("{total}, {available} available; measured at {:.1} GB/s", rate / 1e9))?;
    // A few threads cannot use all of the RAM's rate.
    let cure = "The RAM is slow. Fill both memory channels, and turn XMP or EXPO on in the firmware.";
    report.problem_if(threads >= 6 && rate < SLOW_RAM, cure);
    let cure = "WSL2 gets half of the PC's RAM by default, and can pin only part of that for the GPU. Raise `memory=` \
                under [wsl2] in %UserProfile%\\.wslconfig, then run `wsl --shutdown`.";
    report.problem_if(machine.is_wsl, cure);
    Ok(peaks)
}

/// Returns its rate, if that could be measured.
fn check_disk(hub: &Hub, report: &mut Report) -> Result<Option<f64>> {
    fact("Disk", format_args!("{}, {} free", hub.root.display(), DecimalBytes(machine::free_disk(&hub.root)?)))?;
    match rates::disk(machine::existing_folder(&hub.root)) {
        Ok(None) => {}
        Ok(Some((rate, wait))) => {
            fact("", format_args!("measured at {:.2} GB/s, and {:.0} µs a random read", rate / 1e9, wait * 1e6))?;
            let cure = "The disk is slow, and each token reads 16 rows from it. Set HF_HOME to a folder on an SSD \
                        (in WSL2, not under /mnt).";
            report.problem_if(wait > SLOW_DISK_READ, cure);
            return Ok(Some(rate));
        }
        Err(error) => report.problems.push(format!("Models cannot be saved ({error}). Set HF_HOME to another folder.")),
    }
    Ok(None)
}

fn print_forecast(pc: &Pc) -> io::Result<()> {
    let prefill = format!("Prefill of {}K", PROMPT_TOKENS / 1024.0);
    out!("\n{}", style(format_args!("{:<20}{:>8}{prefill:>16}", "Forecast, tokens/s", "Decode")).bold())?;
    for (entry, speed) in CATALOG.iter().filter_map(|entry| Some((entry, pc.forecast(entry, PROMPT_TOKENS)?))) {
        out!("{:<20}{:>8}{:>16}", entry.name(), rounded(speed.decode), rounded(speed.prefill))?;
    }
    out!("These are rough estimates. `strata bench` measures a model that you have.")
}

/// Returns the name of the model to start with, and any flag that it needs.
fn check_models(machine: &Machine, pc: &Pc, hub: &Hub, report: &mut Report) -> Result<String> {
    let candidates = choice::candidates(machine, hub)?;
    out!("\n{}", style(format_args!("{:<20}{:<20}{:>8}  On this machine", "Model", "", "Download")).bold())?;
    for Candidate { entry, fit, split_fit, disk } in &candidates {
        let fit = match *fit {
            Fit::Gpu => "runs wholly on the GPU".to_owned(),
            Fit::GpuAndRam => "runs on the GPU and RAM".to_owned(),
            Fit::GpuAndDisk(ram) => format!("runs slowly without {} of RAM", gibibytes(ram)),
            Fit::Ram => "runs on the CPU".to_owned(),
            Fit::NeedsRam(ram) => format!("needs {} of RAM", gibibytes(ram)),
        };
        let fit = if *split_fit == Some(Fit::Gpu) { fit + ", or wholly on all GPUs" } else { fit };
        let disk = match disk {
            Disk::Downloaded => "; downloaded",
            Disk::HasRoom => "",
            Disk::Lacks(_) => "; no room on the disk",
        };
        out!("{:<20}{:<20}{:>5.0} GB  {fit}{disk}", entry.name(), entry.summary, entry.download_bytes() as f64 / 1e9)?;
    }
    out!("{SMOLLM2:<20}{:<20}{:>5} GB  runs anywhere", "135M, for a try", 0.3)?;

    let is_usable = |file: &&Candidate| {
        file.split_fit.is_some()
            || pc.forecast(file.entry, PROMPT_TOKENS).is_none_or(|speed| speed.decode >= SLOW_DECODE)
    };
    let best = choice::best(candidates.iter().filter(is_usable));
    let device = match best {
        Some(Candidate { split_fit: Some(Fit::Gpu | Fit::GpuAndRam | Fit::GpuAndDisk(_)), .. }) => " --device all",
        Some(Candidate { fit: Fit::Ram, .. }) if machine.usable_gpu_memory() > 0 => " --device cpu",
        _ => "",
    };
    let choice = best.map_or(SMOLLM2.to_owned(), |best| best.entry.name()) + device;
    if best.is_some_and(|best| best.entry.family == FLASH_NEXT) {
        return Ok(choice);
    }
    let smallest = &candidates[0];
    if let Disk::Lacks(bytes) = smallest.disk {
        let bytes = DecimalBytes(bytes);
        report.problems.push(format!("Flash-Next needs {bytes} more disk. Free that, or set HF_HOME to another disk."));
    }
    let cure = "Flash-Next does not fit in this RAM. It can still run, more slowly, from a pack file that takes as \
                much disk as the download:\n  strata pack -m flash-next -o flash-next.pack.gguf";
    report.problem_if(matches!(smallest.fit, Fit::NeedsRam(_)), cure);
    let cure = "Flash-Next runs here, but many of its experts stay on the disk, which is slow. Under WSL2, raise `memory` \
                in .wslconfig, which by default gives Linux half of the RAM.";
    report.problem_if(matches!(smallest.fit, Fit::GpuAndDisk(_)), cure);
    Ok(choice)
}
