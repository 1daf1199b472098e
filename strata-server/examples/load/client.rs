//! Sends runs of consecutive token ids to a server, and notes when the answers arrive.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use serde_json::{Value, json};

use crate::Result;

/// Leaves out the single bytes at the start of a vocabulary.
const FIRST_ID: usize = 256;

pub struct Client {
    url: String,
    agent: ureq::Agent,
    /// How many ids from `FIRST_ID` on are ordinary words.
    pub words: usize,
}

#[derive(Default)]
pub struct Reply {
    pub text: String,
    /// When each piece of text arrived. A piece is one token, unless that token was only part of a character.
    pub arrivals: Vec<Instant>,
    /// The prompt's tokens that the cache did not hold.
    pub read: usize,
}

impl Client {
    pub fn connect(url: String) -> Result<Self> {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let mut client = Self { url, agent, words: 0 };
        let first_added = client.tokenize("<|endoftext|>")?.first().copied();
        client.words = first_added.and_then(|id| id.checked_sub(FIRST_ID)).ok_or("unfamiliar vocabulary")?;
        Ok(client)
    }

    fn post(&self, path: &str, body: Value) -> Result<ureq::Body> {
        let response = self.agent.post(format!("{}{path}", self.url)).send(body.to_string())?;
        let (head, mut body) = response.into_parts();
        if head.status.is_success() { Ok(body) } else { Err(body.read_to_string()?.into()) }
    }

    pub fn ask(&self, path: &str, body: Value) -> Result<Value> {
        Ok(self.post(path, body)?.read_json()?)
    }

    /// One of the counters in `/metrics`.
    pub fn counter(&self, name: &str) -> Result<f64> {
        let page = self.agent.get(format!("{}/metrics", self.url)).call()?.into_body().read_to_string()?;
        let value = page.lines().filter(|line| line.starts_with(name)).find_map(|line| line.rsplit(' ').next());
        Ok(value.ok_or(format!("the server does not count {name}"))?.parse()?)
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<usize>> {
        Ok(serde_json::from_value(self.ask("/tokenize", json!({"content": text}))?["tokens"].take())?)
    }

    pub fn ids(&self, start: usize, count: usize) -> Vec<usize> {
        (start..start + count).map(|offset| FIRST_ID + offset % self.words).collect()
    }

    /// Streams a greedy reply of exactly `tokens` tokens.
    pub fn complete(&self, prompt: &[usize], tokens: usize) -> Result<Reply> {
        let body = json!({
            "prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "temperature": 0, "presence_penalty": 0,
            "stream": true,
        });
        let mut reply = Reply::default();
        for line in BufReader::new(self.post("/v1/completions", body)?.into_reader()).lines() {
            let (line, now) = (line?, Instant::now());
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let chunk: Value = serde_json::from_str(data)?;
            reply.text += chunk["choices"][0]["text"].as_str().unwrap_or_default();
            match &chunk["choices"][0]["finish_reason"] {
                Value::Null if chunk["error"].is_null() => reply.arrivals.push(now),
                _ if chunk["timings"]["predicted_n"] == tokens && !reply.arrivals.is_empty() => {
                    return Ok(Reply { read: serde_json::from_value(chunk["timings"]["prompt_n"].clone())?, ..reply });
                }
                _ => return Err(format!("a stream ended early: {chunk}").into()),
            }
        }
        Err("a stream broke off".into())
    }
}

/// Runs `work` for each of `count` clients at once.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a client panicked")).collect()
    })
}
