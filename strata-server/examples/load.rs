//! Measures a running server through HTTP: `load URL [STREAMS,STREAMS,..] [CONVERSATION_TOKENS] [FOLLOW_UP_TOKENS]`.
//!
//! Each stream sends 1,024 tokens and takes 256. The decode rate counts from the last stream's first token to the
//! first stream's last. Then a long conversation is read once, and follow-ups (100 tokens) are timed to their first
//! token. Prompts are runs of consecutive token ids, so no two share a prefix.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use serde_json::{Value, json};

const PROMPT_TOKENS: usize = 1024;
const REPLY_TOKENS: usize = 256;
const FOLLOW_UPS: usize = 7;
/// Leaves out the single bytes at the start of a vocabulary.
const FIRST_ID: usize = 256;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Client {
    url: String,
    agent: ureq::Agent,
    /// How many ids from `FIRST_ID` on are ordinary words.
    words: usize,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let url =
        arguments.next().ok_or("usage: load URL [STREAMS,STREAMS,..] [CONVERSATION_TOKENS] [FOLLOW_UP_TOKENS]")?;
    let widths = arguments.next().unwrap_or("1,8,32".into());
    let conversation: usize = arguments.next().map_or(Ok(100_000), |count| count.parse())?;
    let follow_up: usize = arguments.next().map_or(Ok(100), |count| count.parse())?;

    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let mut client = Client { url, agent, words: 0 };
    let first_added = client.ask("/tokenize", json!({"content": "<|endoftext|>"}))?["tokens"][0].as_u64();
    client.words = first_added.and_then(|id| (id as usize).checked_sub(FIRST_ID)).ok_or("unfamiliar vocabulary")?;

    let mut start = 0;
    for streams in widths.split(',').filter(|width| !width.is_empty()) {
        let streams: usize = streams.parse()?;
        // The first round captures this width's graphs and fills the expert cache.
        for round in ["warm-up", "measured"] {
            start += PROMPT_TOKENS + REPLY_TOKENS;
            println!("{streams:>3} streams, {round:>8}: {}", client.decode(streams, start)?);
        }
    }
    if conversation > 0 {
        println!("{}", client.follow_up(conversation, follow_up)?);
    }
    Ok(())
}

impl Client {
    fn post(&self, path: &str, body: Value) -> Result<ureq::Body> {
        let response = self.agent.post(format!("{}{path}", self.url)).send(body.to_string())?;
        let (head, mut body) = response.into_parts();
        if head.status.is_success() { Ok(body) } else { Err(body.read_to_string()?.into()) }
    }

    fn ask(&self, path: &str, body: Value) -> Result<Value> {
        Ok(self.post(path, body)?.read_json()?)
    }

    fn ids(&self, start: usize, count: usize) -> Vec<usize> {
        (start..start + count).map(|offset| FIRST_ID + offset % self.words).collect()
    }

    fn decode(&self, streams: usize, start: usize) -> Result<String> {
        let began = Instant::now();
        let arrivals: Vec<Vec<Instant>> = std::thread::scope(|scope| {
            let starts = (0..streams).map(|index| start + index * (self.words / streams));
            let threads: Vec<_> = starts.map(|start| scope.spawn(move || self.stream(start))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a stream panicked")).collect::<Result<_>>()
        })?;
        let from = arrivals.iter().map(|times| times[0]).max().ok_or("no streams")?;
        let until = arrivals.iter().map(|times| times[times.len() - 1]).min().ok_or("no streams")?;
        let rate = |from: Instant, until: Instant| {
            let tokens = arrivals.iter().flatten().filter(|&&time| from < time && time <= until).count();
            tokens as f64 / (until - from).as_secs_f64()
        };
        let decode =
            if from < until { format!("{:.1} tokens/s", rate(from, until)) } else { "never all at once".into() };
        let (waited, overall) = ((from - began).as_millis(), rate(began, Instant::now()));
        Ok(format!("decode {decode}; last first token after {waited} ms; {overall:.1} tokens/s with the prompts"))
    }

    /// When each piece of text arrived. A piece is one token, unless that token was only part of a character.
    fn stream(&self, start: usize) -> Result<Vec<Instant>> {
        let body = json!({
            "prompt": self.ids(start, PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "ignore_eos": true, "temperature": 0,
            "presence_penalty": 0, "stream": true,
        });
        let mut arrivals = Vec::new();
        for line in BufReader::new(self.post("/v1/completions", body)?.into_reader()).lines() {
            let (line, now) = (line?, Instant::now());
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let chunk: Value = serde_json::from_str(data)?;
            match &chunk["choices"][0]["finish_reason"] {
                Value::Null if chunk["error"].is_null() => arrivals.push(now),
                _ if chunk["timings"]["predicted_n"] == REPLY_TOKENS && !arrivals.is_empty() => return Ok(arrivals),
                _ => return Err(format!("a stream ended early: {chunk}").into()),
            }
        }
        Err("a stream broke off".into())
    }

    fn follow_up(&self, conversation: usize, follow_up: usize) -> Result<String> {
        let (mut messages, mut times, mut start) = (Vec::new(), Vec::new(), 0);
        for length in [conversation].into_iter().chain([follow_up; FOLLOW_UPS]) {
            let text = self.ask("/detokenize", json!({"tokens": self.ids(start, length)}))?["content"].take();
            start += length;
            messages.push(json!({"role": "user", "content": text}));
            let body = json!({"messages": messages, "max_tokens": 1, "temperature": 0});
            let began = Instant::now();
            let mut answer = self.ask("/v1/chat/completions", body)?;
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
}
