//! Times the same greedy request through the library, `strata run` and `strata serve`, by the caller's clock.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use strata_model::Delta;
use strata_runtime::{Engine, EngineOptions, Event, Request, Runner, RunnerOptions, SamplingOptions};
use strata_table::Process;

use crate::measure::Target;
use crate::report::{Figure, Row};

const REPLY_TOKENS: usize = 33;

/// A reply as it arrives.
struct Reply {
    asked: Instant,
    arrivals: Vec<Instant>,
    text: Vec<u8>,
}

impl Reply {
    fn begin() -> Self {
        Self { asked: Instant::now(), arrivals: Vec::new(), text: Vec::new() }
    }

    fn add(&mut self, piece: &[u8]) {
        if !piece.is_empty() {
            self.arrivals.push(Instant::now());
            self.text.extend(piece);
        }
    }
}

/// `runner` only tells the least work of each request. The library's replies are those that the others must give.
pub fn run(
    runner: Runner,
    options: &RunnerOptions,
    (strata, model): (&Path, &Path),
    target: &Target,
    sizes: [usize; 2],
    mut report: impl FnMut(Row),
) -> Result<()> {
    let works = sizes.map(|size| [runner.prompt_work(size), runner.token_work(size + REPLY_TOKENS / 2)]);
    let (opened, context) = (runner.model().clone(), runner.info().context.to_string());
    drop(runner);
    let command = |name: &str| {
        let mut command = Command::new(strata);
        command.args([name, "--device", &target.name, "--max-context", &context, "--spec", "1", "-m"]).arg(model);
        command
    };
    let prompts = sizes.map(|size| (1000..).take(size).collect::<Vec<u32>>());
    let mut expected = Vec::new();
    let mut measure = |name: &str, ask: &dyn Fn(&[u32]) -> Result<Reply>| -> Result<()> {
        let mut row = Row { case: format!("interface {name}"), device: target.name.clone(), ..Row::default() };
        for (index, prompt) in prompts.iter().enumerate() {
            let Reply { asked, arrivals, text } = ask(prompt)?;
            let [first, .., last] = arrivals[..] else { bail!("the reply through {name} did not come in pieces") };
            expected.extend((expected.len() == index).then(|| text.clone()));
            ensure!(text.trim_ascii_end() == expected[index].trim_ascii_end(), "the reply through {name} differs");
            let [reading, step] = [first - asked, (last - first) / (REPLY_TOKENS as u32 - 1)].map(|t| t.as_secs_f64());
            let (size, [least_reading, least_step]) = (prompt.len(), works[index].map(|w| w.seconds(&target.peaks)));
            row.prompts.push(Figure { size, tokens_per_second: size as f64 / reading, share: least_reading / reading });
            row.decoding.push(Figure { size, tokens_per_second: 1.0 / step, share: least_step / step });
        }
        report(row);
        Ok(())
    };

    // An engine that stays is timed on its second request of a size, and `strata run` on the only one it has.
    let options = EngineOptions { runner: options.clone(), spec: 1, cache_bytes: 0, ..EngineOptions::default() };
    let engine = Engine::load(&opened, &options, &|_, _| {})?;
    measure("library", &|prompt| library(&engine, prompt, 1).and_then(|_| library(&engine, prompt, REPLY_TOKENS)))?;
    drop(engine);
    measure("CLI", &|prompt| command_line(command("run"), &model.with_file_name("ids.json"), prompt))?;
    let (_server, url) = Process::serve(command("serve").args(["--cache-ram", "0"]))?;
    let agent = ureq::Agent::config_builder().proxy(None).build().into();
    measure("HTTP", &|prompt| http(&agent, &url, prompt, 1).and_then(|_| http(&agent, &url, prompt, REPLY_TOKENS)))
}

fn library(engine: &Engine, prompt: &[u32], tokens: usize) -> Result<Reply> {
    let (mut reply, sampling) = (Reply::begin(), SamplingOptions::greedy());
    let request = Request { max_tokens: Some(tokens), sampling, ignore_eos: true, ..Request::new(prompt.to_vec()) };
    for event in engine.submit(request)? {
        if let Event::Delta(Delta::Text(text)) = event? {
            reply.add(text.as_bytes());
        }
    }
    Ok(reply)
}

fn command_line(mut command: Command, file: &Path, prompt: &[u32]) -> Result<Reply> {
    std::fs::write(file, json!(prompt).to_string())?;
    command.args(["-t", "0", "--ignore-eos", "-n", &REPLY_TOKENS.to_string(), "--tokens"]).arg(file);
    let (mut process, _) = Process::start(&mut command, "model: ")?;
    let (mut reply, mut piece) = (Reply::begin(), [0; 4096]);
    let output = process.child.stdout.as_mut().context("no pipe")?;
    while let length @ 1.. = output.read(&mut piece)? {
        reply.add(&piece[..length]);
    }
    ensure!(process.child.wait()?.success(), "`strata run` failed");
    Ok(reply)
}

fn http(agent: &ureq::Agent, url: &str, prompt: &[u32], tokens: usize) -> Result<Reply> {
    let mut reply = Reply::begin();
    let body = json!({"prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "temperature": 0, "stream": true});
    for line in
        BufReader::new(agent.post(format!("{url}/v1/completions")).send(body.to_string())?.into_body().into_reader())
            .lines()
    {
        if let Some(data) = line?.strip_prefix("data: ").filter(|&data| data != "[DONE]") {
            let chunk: Value = serde_json::from_str(data)?;
            reply.add(chunk["choices"][0]["text"].as_str().with_context(|| chunk.to_string())?.as_bytes());
        }
    }
    Ok(reply)
}
