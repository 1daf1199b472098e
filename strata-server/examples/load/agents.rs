//! Coding agents at work. All start from one cached system prompt. Each turn adds a tool's result and takes a reply,
//! and both join that agent's history.

use std::time::{Duration, Instant};

use crate::Result;
use crate::client::{Client, together};

const SYSTEM_TOKENS: usize = 16_000;
/// The length of the result in each turn. Agent `i` starts with the `i`th.
const RESULT_TOKENS: [usize; 6] = [600, 100, 3000, 300, 1500, 200];
const REPLY_TOKENS: usize = 200;

struct Turn {
    first_token: Duration,
    longest_pause: Duration,
}

/// `start` keeps this round's ids apart from those of earlier ones.
pub fn measure(client: &Client, agents: usize, turns: usize, start: usize) -> Result<String> {
    let system = client.ids(0, SYSTEM_TOKENS);
    client.complete(&system, 1)?;
    let began = Instant::now();
    let spacing = (client.words.saturating_sub(SYSTEM_TOKENS) / agents).max(1);
    let turns = together(agents, |agent| work(client, &system, agent, turns, SYSTEM_TOKENS + start + agent * spacing))?;
    let mut turns: Vec<Turn> = turns.into_iter().flatten().collect();
    let rate = (turns.len() * REPLY_TOKENS) as f64 / began.elapsed().as_secs_f64();
    turns.sort_by_key(|turn| turn.first_token);
    let first_token = turns[turns.len() / 2].first_token.as_secs_f64();
    let pause = turns.iter().map(|turn| turn.longest_pause).max().unwrap_or_default().as_millis();
    Ok(format!("{rate:.1} tokens/s; median first token {first_token:.3} s; longest pause {pause} ms"))
}

fn work(client: &Client, system: &[usize], agent: usize, turns: usize, mut next_id: usize) -> Result<Vec<Turn>> {
    let mut history = system.to_vec();
    let lengths = RESULT_TOKENS.into_iter().cycle().skip(agent).take(turns);
    let turns = lengths.map(|length| {
        history.extend(client.ids(next_id, length));
        next_id += length + REPLY_TOKENS;
        let began = Instant::now();
        let reply = client.complete(&history, REPLY_TOKENS)?;
        if reply.read > length + 2 * REPLY_TOKENS {
            return Err(format!("a turn of {length} tokens missed the cache, and read {}", reply.read).into());
        }
        history.extend(client.tokenize(&reply.text)?);
        let pauses = reply.arrivals.array_windows().map(|&[earlier, later]| later - earlier);
        Ok(Turn { first_token: reply.arrivals[0] - began, longest_pause: pauses.max().unwrap_or_default() })
    });
    turns.collect()
}
