//! What `run` and `chat` share: the flags that shape a reply, and printing it as it comes.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use indicatif::ProgressBar;
use strata_model::{Chat, Delta, Message, Role};
use strata_runtime::{Event, Finish, FinishReason, Input, Request, SamplingOptions};

use crate::terminal::{self, dim, note};

#[derive(clap::Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyArgs {
    /// The most tokens to generate, reasoning included [default: until the model stops]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::sizes::tokens)]
    max_tokens: Option<usize>,
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Answer without reasoning first
    #[arg(long)]
    no_think: bool,
    /// 0 always takes the likeliest token [default: the model's recommendation, as for the next six]
    #[arg(short, long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens up to this total probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Subtract this from the logits of tokens already in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this for each time a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Divide the logits of repeated tokens by this
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// The same seed gives the same reply [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl ReplyArgs {
    /// A conversation with no turns yet.
    pub fn chat(&self) -> Chat {
        let messages = self.system.iter().map(|text| Message::new(Role::System, text)).collect();
        Chat { messages, thinking: self.no_think.then_some(false), ..Chat::default() }
    }

    pub fn request(&self, input: Input) -> Request {
        let sampling = SamplingOptions {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed,
            ..SamplingOptions::default()
        };
        Request { max_tokens: self.max_tokens, sampling, ..Request::new(input) }
    }
}

/// A reply, as far as it got.
pub struct Reply {
    pub message: Message,
    /// Whether the model ended its turn itself.
    pub is_whole: bool,
}

/// Prints the answer to stdout and the rest to stderr, until the reply ends or `interrupted` is set.
pub fn print(events: impl Iterator<Item = Result<Event>>, interrupted: &AtomicBool) -> Result<Reply> {
    let mut printer = Printer::default();
    let (mut reasoning, mut answer, mut finish) = (String::new(), String::new(), None);
    for event in events.take_while(|_| !interrupted.load(Ordering::Relaxed)) {
        match event? {
            Event::Reading(progress) if progress.read > progress.cached => {
                let bar = printer.bar.get_or_insert_with(|| terminal::tokens_bar("Reading", progress.total));
                bar.set_position(progress.read as u64);
            }
            Event::Delta(Delta::Reasoning(text)) => {
                printer.reasoning(&text);
                reasoning += &text;
            }
            Event::Delta(Delta::Text(text)) => {
                printer.answer(&text)?;
                answer += &text;
            }
            Event::Finished(finished) => finish = Some(finished),
            _ => {}
        }
    }
    printer.end()?;
    note!("{}", dim(finish.as_ref().map_or_else(|| "stopped".to_owned(), summary)));
    let reason = finish.map(|finish| finish.reason);
    if reason == Some(FinishReason::Length) {
        tracing::warn!("the reply was cut off by -n or the context");
    }
    let mut message = Message::new(Role::Assistant, answer);
    message.reasoning = reasoning;
    Ok(Reply { message, is_whole: reason.is_some_and(|reason| reason != FinishReason::Length) })
}

#[derive(Default)]
struct Printer {
    bar: Option<ProgressBar>,
    in_reasoning: bool,
    in_line: bool,
}

impl Printer {
    fn reasoning(&mut self, text: &str) {
        (self.bar, self.in_reasoning) = (None, true);
        terminal::aside(dim(terminal::printable(text)));
    }

    fn answer(&mut self, text: &str) -> io::Result<()> {
        self.bar = None;
        if std::mem::take(&mut self.in_reasoning) {
            note!("\n");
        }
        let mut stdout = io::stdout().lock();
        let text = if stdout.is_terminal() { &terminal::printable(text) } else { text };
        self.in_line = text.chars().last().map_or(self.in_line, |last| last != '\n');
        stdout.write_all(text.as_bytes())?;
        stdout.flush()
    }

    fn end(mut self) -> io::Result<()> {
        self.answer(if self.in_line { "\n" } else { "" })
    }
}

fn summary(finish: &Finish) -> String {
    let usage = finish.usage;
    let mut prompt = format!("read {}", usage.prompt_tokens);
    if usage.cached_tokens > 0 {
        prompt += &format!(" ({} cached)", usage.cached_tokens);
    }
    let mut parts = vec![
        format!("{prompt} at {:.0} tokens/s", finish.prompt_rate()),
        format!("wrote {} at {:.1} tokens/s", usage.output_tokens, finish.generation_rate()),
    ];
    if usage.drafts_offered > 0 {
        parts.push(format!("{}/{} drafts accepted", usage.drafts_accepted, usage.drafts_offered));
    }
    parts.join(" · ")
}
