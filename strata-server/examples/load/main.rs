//! Measures a running server through HTTP.
//!
//! `load URL [STREAMS,STREAMS,..] [CONVERSATION_TOKENS] [FOLLOW_UP_TOKENS]`: each stream sends 1,024 tokens and takes
//! 256, or 512 if there are over 32 streams. The decode rate counts from the last stream's first token to the first
//! stream's last. Then a long conversation is read once, and follow-ups (100 tokens) are timed to their first token.
//!
//! `load URL agents [AGENTS,AGENTS,..] [TURNS]`: coding agents take that many turns each, or six.
//!
//! `load URL reply`: one reply of 1,024 tokens follows 4,096, and then follow-ups of 200 tokens are timed.
//!
//! Prompts are runs of consecutive token ids, so no two share a prefix by chance.

mod agents;
mod client;
mod reply;

use std::num::NonZeroUsize;
use std::time::Instant;

use client::{Client, together};
use serde_json::json;

const USAGE: &str = "usage: load URL [STREAMS,..] [CONVERSATION_TOKENS] [FOLLOW_UP_TOKENS], \
                     load URL agents [AGENTS,..] [TURNS], or load URL reply";
const PROMPT_TOKENS: usize = 1024;
const FOLLOW_UPS: usize = 7;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).peekable();
    let client = Client::connect(arguments.next().ok_or(USAGE)?)?;
    if arguments.next_if_eq("reply").is_some() {
        println!("{}", reply::measure(&client)?);
        println!("{}", follow_up(&client, reply::PROMPT_TOKENS, 200)?);
        return Ok(());
    }
    if arguments.next_if_eq("agents").is_some() {
        let counts = arguments.next().unwrap_or("1,8".into());
        let turns: NonZeroUsize = arguments.next().unwrap_or("6".into()).parse()?;
        return rounds(&counts, "agents", |agents, start| agents::measure(&client, agents, turns.get(), start));
    }
    let counts = arguments.next().unwrap_or("1,8,32".into());
    let conversation: usize = arguments.next().map_or(Ok(100_000), |count| count.parse())?;
    let added: usize = arguments.next().map_or(Ok(100), |count| count.parse())?;
    rounds(&counts, "streams", |streams, start| decode(&client, streams, start))?;
    if conversation > 0 {
        println!("{}", follow_up(&client, conversation, added)?);
    }
    Ok(())
}

/// Measures each of a list of counts twice. The first round records that width's graphs and fills the expert cache.
fn rounds(counts: &str, noun: &str, measure: impl Fn(usize, usize) -> Result<String>) -> Result<()> {
    let mut start = 0;
    for count in counts.split(',').filter(|count| !count.is_empty()) {
        let count: NonZeroUsize = count.parse()?;
        for round in ["warm-up", "measured"] {
            start += PROMPT_TOKENS + 256;
            println!("{count:>3} {noun}, {round:>8}: {}", measure(count.get(), start)?);
        }
    }
    Ok(())
}

fn decode(client: &Client, streams: usize, start: usize) -> Result<String> {
    // The first stream must still be running when the last one starts.
    let reply_tokens = if streams > 32 { 512 } else { 256 };
    let began = Instant::now();
    let arrivals = together(streams, |index| {
        let prompt = client.ids(start + index * (client.words / streams), PROMPT_TOKENS);
        Ok(client.complete(&prompt, reply_tokens)?.arrivals)
    })?;
    let from = arrivals.iter().map(|times| times[0]).max().ok_or("no streams")?;
    let until = arrivals.iter().map(|times| times[times.len() - 1]).min().ok_or("no streams")?;
    let rate = |from: Instant, until: Instant| {
        let tokens = arrivals.iter().flatten().filter(|&&time| from < time && time <= until).count();
        tokens as f64 / (until - from).as_secs_f64()
    };
    let decode = if from < until { format!("{:.1} tokens/s", rate(from, until)) } else { "never all at once".into() };
    let (waited, overall) = ((from - began).as_millis(), rate(began, Instant::now()));
    Ok(format!("decode {decode}; last first token after {waited} ms; {overall:.1} tokens/s with the prompts"))
}

fn follow_up(client: &Client, conversation: usize, follow_up: usize) -> Result<String> {
    let (mut messages, mut times, mut start) = (Vec::new(), Vec::new(), 0);
    for length in [conversation].into_iter().chain([follow_up; FOLLOW_UPS]) {
        let text = client.ask("/detokenize", json!({"tokens": client.ids(start, length)}))?["content"].take();
        start += length;
        messages.push(json!({"role": "user", "content": text}));
        let body = json!({"messages": messages, "max_tokens": 1, "temperature": 0});
        let began = Instant::now();
        let mut answer = client.ask("/v1/chat/completions", body)?;
        times.push(began.elapsed().as_secs_f64() * 1e3);
        if times.len() > 1 && answer["timings"]["prompt_n"].as_u64() > Some(3 * follow_up as u64) {
            return Err(format!("a follow-up missed the cache: {}", answer["timings"]).into());
        }
        messages.push(answer["choices"][0]["message"].take());
    }
    let cold = times.remove(0);
    times.sort_by(f64::total_cmp);
    let (median, slowest) = (times[FOLLOW_UPS / 2], times[FOLLOW_UPS - 1]);
    Ok(format!(
        "{conversation} tokens cold: {cold:.0} ms; first token of a follow-up: median {median:.1} ms, slowest {slowest:.1} ms"
    ))
}
