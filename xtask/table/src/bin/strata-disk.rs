//! Measures the prefix cache on disk: a server is killed ten seconds after a long conversation, and its successor must
//! give the same follow-up. Prints the rate at which it read the state, and what writing cost a running stream.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use strata_kernels::platform;
use strata_table::Process;

const UNTIL_KILL: Duration = Duration::from_secs(10);
const FOLLOW_UP_TOKENS: usize = 200;

/// Measure the prefix cache on disk
#[derive(Parser)]
struct Args {
    /// The `strata` binary
    strata: PathBuf,
    /// The model
    model: PathBuf,
    /// A folder on the disk to measure, with room for the conversation
    disk: PathBuf,
    /// The conversation's length
    #[arg(long, default_value_t = 100_000)]
    tokens: usize,
    /// The first id of the prompts, which count up from it
    #[arg(long, default_value_t = 1000)]
    first_id: u32,
    /// The id at which they start again
    #[arg(long, default_value_t = 248_044)]
    end_id: u32,
    /// The length of each reply that is timed while the conversation is written
    #[arg(long, default_value_t = 64)]
    reply: usize,
    /// More flags for `strata serve`
    #[arg(last = true)]
    flags: Vec<String>,
}

struct Server {
    _process: Process,
    url: String,
    agent: ureq::Agent,
}

impl Server {
    fn start(args: &Args, cache: &Path) -> Result<Self> {
        let mut command = Command::new(&args.strata);
        let context = (args.tokens + 2 * FOLLOW_UP_TOKENS).to_string();
        command.args(["serve", "--max-context", &context, "-m"]).arg(&args.model).arg("--cache-dir").arg(cache);
        let (mut process, url) = Process::serve(command.args(&args.flags))?;
        // A full pipe would stop the server at a line of its log.
        let mut log = process.child.stderr.take().context("no pipe")?;
        std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
        Ok(Self { _process: process, url, agent: ureq::Agent::config_builder().proxy(None).build().into() })
    }

    fn ask(&self, prompt: &[u32], settings: Value) -> Result<Value> {
        let mut body = json!({"prompt": prompt, "max_tokens": 32, "temperature": 0, "ignore_eos": true});
        settings.as_object().into_iter().flatten().for_each(|(name, value)| body[name] = value.clone());
        Ok(self.agent.post(format!("{}/v1/completions", self.url)).send_json(body)?.body_mut().read_json()?)
    }

    fn metric(&self, name: &str) -> Result<f64> {
        let page = self.agent.get(format!("{}/metrics", self.url)).call()?.body_mut().read_to_string()?;
        let value = page.lines().find(|line| line.starts_with(name)).and_then(|line| line.rsplit(' ').next());
        Ok(value.with_context(|| format!("no metric {name}"))?.parse()?)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let cache = tempfile::tempdir_in(&args.disk)?;
    let folder = cache.path().join("strata-prefix-cache");
    let follow_up: Vec<_> = (args.first_id..args.end_id).cycle().take(args.tokens + FOLLOW_UP_TOKENS).collect();
    let stream = |server: &Server| -> Result<f64> {
        let started = Instant::now();
        server.ask(&follow_up[..8], json!({"max_tokens": args.reply, "cache_prompt": false}))?;
        Ok(started.elapsed().as_secs_f64())
    };

    let server = Server::start(&args, cache.path())?;
    let started = Instant::now();
    let expected = server.ask(&follow_up, json!({"logprobs": 5, "cache_prompt": false}))?;
    let cold_seconds = started.elapsed().as_secs_f64();
    stream(&server)?;
    server.ask(&follow_up[..args.tokens], json!({}))?;
    let (ended, mut saved, mut quiet, mut writing) = (Instant::now(), Duration::ZERO, Vec::new(), Vec::new());
    while ended.elapsed() < UNTIL_KILL {
        let (before, seconds) = (files(&folder)?, stream(&server)?);
        if files(&folder)? == before {
            quiet.push(seconds);
        } else {
            writing.push(seconds);
            saved = ended.elapsed();
        }
    }
    drop(server);

    let stored = files(&folder)?;
    let last_state = format!(".{}.state", args.tokens - 1);
    let is_needed = |path: &&PathBuf| [".page", &last_state].iter().any(|end| path.to_string_lossy().ends_with(end));
    let needed: Vec<_> = stored.iter().map(|(path, _)| path).filter(is_needed).collect();
    let [one, many] = [read_rate(&needed, 1)?, read_rate(&needed, 16)?];
    let server = Server::start(&args, cache.path())?;
    stream(&server)?;
    forget(&needed)?;
    let started = Instant::now();
    let reply = server.ask(&follow_up, json!({"logprobs": 5}))?;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(reply["choices"] == expected["choices"], "the follow-up differs after the kill");
    let cached = &reply["usage"]["prompt_tokens_details"]["cached_tokens"];
    ensure!(*cached == json!(args.tokens - 1), "only {cached} tokens came from the disk");

    let bytes = server.metric("strata:cache_read_bytes")?;
    let rate = bytes / server.metric("strata:cache_read_seconds")?;
    let total: u64 = stored.iter().map(|(_, bytes)| bytes).sum();
    println!(
        "The follow-up is the same after the kill. It took {seconds:.2} s, and {cold_seconds:.2} s without a cache."
    );
    println!("Stored: {:.3} GB in {} files, the last after {saved:.1?}", total as f64 / 1e9, stored.len());
    println!("Disk:   {:.2} GB/s with one thread and {:.2} GB/s with 16", one / 1e9, many / 1e9);
    println!("Read:   {:.3} GB at {:.2} GB/s, {:.0}% of that", bytes / 1e9, rate / 1e9, 100.0 * rate / one.max(many));
    ensure!(!quiet.is_empty() && !writing.is_empty(), "no reply ran both with and without writing: change --reply");
    let [calm, busy] = [&quiet, &writing].map(|times| (args.reply * times.len()) as f64 / times.iter().sum::<f64>());
    println!(
        "Stream: {calm:.1} tokens/s in {} replies, and {busy:.1} in the {} during writes, which cost {:.1}%",
        quiet.len(),
        writing.len(),
        100.0 * (1.0 - busy / calm)
    );
    Ok(())
}

/// The folder's files and their sizes, in order.
fn files(folder: &Path) -> Result<Vec<(PathBuf, u64)>> {
    let files = fs::read_dir(folder)?.flatten().filter_map(|file| Some((file.path(), file.metadata().ok()?.len())));
    let mut files: Vec<_> = files.collect();
    files.sort();
    Ok(files)
}

fn forget(paths: &[&PathBuf]) -> Result<()> {
    for path in paths {
        ensure!(platform::forget_cached(&File::open(path)?)?, "this system cannot drop a file from its cache");
    }
    Ok(())
}

/// The bytes a second that plain reads get from the disk, with nothing done to them.
fn read_rate(paths: &[&PathBuf], threads: usize) -> Result<f64> {
    let read_share = |first: usize| -> Result<usize> {
        let (mut buffer, mut total) = (vec![0; 2 << 20], 0);
        for path in paths.iter().skip(first).step_by(threads) {
            let mut file = File::open(path)?;
            while let bytes @ 1.. = file.read(&mut buffer)? {
                total += bytes;
            }
        }
        Ok(total)
    };
    forget(paths)?;
    let started = Instant::now();
    let bytes = std::thread::scope(|scope| {
        let readers: Vec<_> = (0..threads).map(|first| scope.spawn(move || read_share(first))).collect();
        readers.into_iter().map(|reader| reader.join().expect("reading does not panic")).sum::<Result<usize>>()
    })?;
    Ok(bytes as f64 / started.elapsed().as_secs_f64())
}
