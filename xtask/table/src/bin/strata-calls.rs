//! What the grammar of tool calls costs: the time of a window on the twin, without tools, beside them and in a call.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use strata_model::{Chat, Message, Model, Role, Tool};
use strata_runtime::{Engine, EngineOptions, FinishReason, Request, SamplingOptions, ToolChoice};

/// Time windows with and without the grammar of tool calls, and print a Markdown table
#[derive(Parser)]
struct Args {
    /// The twin's folder
    twin: PathBuf,
    /// Tokens in each reply
    #[arg(long, default_value_t = 2048)]
    tokens: usize,
    /// Replies for each case, of which the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    repeats: u8,
    /// The most rows in a window
    #[arg(long, default_value_t = 4)]
    spec: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let options = EngineOptions { spec: args.spec, cache_bytes: 0, ..EngineOptions::default() };
    let engine = Engine::load(&Model::open(&args.twin)?, &options, &|_, _| {})?;
    let text = json!({ "type": "string" });
    let cases = [
        ("No tools", request(None, false)),
        ("Tools, outside a call", request(Some(text.clone()), false)),
        ("In a call: a string", request(Some(text.clone()), true)),
        ("In a call: a string of bounded length", request(Some(json!({ "type": "string", "maxLength": 1e5 })), true)),
        ("In a call: JSON", request(Some(json!({ "type": "array", "items": text, "minItems": 1 })), true)),
    ];
    let mut runs = vec![Vec::new(); cases.len()];
    for _ in 0..args.repeats {
        for ((name, request), runs) in cases.iter().zip(&mut runs) {
            let finish = engine.submit(Request { max_tokens: Some(args.tokens), ..request.clone() })?.wait()?;
            ensure!(finish.reason == FinishReason::Length, "the reply for \"{name}\" ended early");
            let windows = (finish.usage.output_tokens - finish.usage.drafts_accepted) as f64;
            let milliseconds = finish.timings.generation.as_secs_f64() * 1e3 / (windows - 1.0);
            runs.push((milliseconds, 1.0 + finish.usage.drafts_offered as f64 / windows, finish.generation_rate()));
        }
    }
    runs.iter_mut().for_each(|runs| runs.sort_by(|a, b| a.0.total_cmp(&b.0)));
    let medians = Vec::from_iter(runs.iter().map(|runs| runs[runs.len() / 2]));
    println!("{}\n\n| Case | Window, ms | Longer by | Rows | Tokens/s |\n|---|--:|--:|--:|--:|", engine.info());
    for ((name, _), (time, rows, rate)) in cases.iter().zip(&medians) {
        println!("| {name} | {time:.3} | {:.1}% | {rows:.2} | {rate:.0} |", 100.0 * (time / medians[0].0 - 1.0));
    }
    Ok(())
}

/// A chat, with a tool if its one parameter's schema is given.
fn request(value: Option<Value>, is_forced: bool) -> Request {
    let parameters = value.map(|value| json!({ "properties": { "text": value }, "required": ["text"] }));
    let tools =
        Vec::from_iter(parameters.map(|parameters| Tool { name: "write".into(), parameters, ..Tool::default() }));
    // The twin spells the tags in single bytes. This sends it back to its words as soon as the grammar allows one.
    let logit_bias = (0..256).filter(|_| is_forced).map(|byte| (byte, -100.0)).collect();
    Request {
        sampling: SamplingOptions { logit_bias, ..SamplingOptions::greedy() },
        tool_choice: if is_forced { ToolChoice::Required } else { ToolChoice::Auto },
        ..Request::new(Chat { messages: vec![Message::new(Role::User, "Write.")], tools, ..Chat::default() })
    }
}
