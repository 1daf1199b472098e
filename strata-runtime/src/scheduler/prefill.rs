//! Chooses the prompts of each chunk, and runs it a slice at a time.
//!
//! One chunk is open at a time. It holds its members' sequences and may hold all spare memory, so no request starts or
//! comes back from RAM until it has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::{Backend, Result};
use super::cache::Mark;
use super::slicing::LayerTimes;
use super::task::{State, Task, Update};
use super::{Scheduler, interrupt};
use crate::prompt::Prompt;
use crate::runner::Passage;
use crate::score;

/// The most tokens in a chunk whose logits the host goes through, at about a millisecond each, while others wait.
const SCORED_CHUNK: usize = 256;
/// The tokens that a reply gets room for before a chunk begins, since there may be none to be had until it ends.
const TOKENS_BESIDE_A_CHUNK: usize = 512;

pub(super) struct Chunk<B: Backend> {
    open: B::Chunk,
    /// In the order of its passages.
    members: Vec<Member>,
    layers: usize,
    times: LayerTimes,
}

/// A prompt in a chunk. It outlives a request that is cancelled.
struct Member {
    prompt: Arc<Prompt>,
    start: usize,
    /// The device may stop short of it.
    end: usize,
    is_cached: bool,
    /// Whether it is a finished answer, which has no request.
    is_history: bool,
}

impl<B: Backend> Scheduler<'_, B> {
    /// Takes a step of prefill, and says whether there was one to take.
    pub(super) fn prefill(&mut self) -> Result<bool> {
        let waiting = self.tasks.iter().filter(|task| !task.is_generating()).count();
        let started = self.backend.now();
        let deadline = started + self.slicer.time_left(waiting);
        if self.chunk.is_none() {
            let candidates = self.candidates();
            match self.choose(&candidates) {
                Some(first) => self.begin_chunk(first, candidates, deadline)?,
                None if self.tasks.is_empty() && !self.histories.is_empty() => self.begin_history()?,
                None => return Ok(false),
            }
        }
        let has_layers = self.chunk.is_some();
        self.run_slice(deadline)?;
        self.slicer.observe_prefill(self.backend.now() - started, waiting, has_layers);
        self.published.set_moving(true);
        Ok(true)
    }

    /// The prompts being prefilled and the queued ones that there are places for, each with the tokens that it has left.
    fn candidates(&self) -> Vec<(usize, usize)> {
        let places = if self.short_of_memory { 0 } else { self.limits.parallel.saturating_sub(self.running()) };
        let tasks = || self.tasks.iter().enumerate();
        let prefilling = tasks().filter(|(_, task)| matches!(task.state, State::Prefilling(_)));
        let is_led = |task: &Task<B>| prefilling.clone().any(|(_, leader)| task.follows(leader));
        let queued = tasks().filter(|(_, task)| matches!(task.state, State::Queued) && !is_led(task)).take(places);
        // A request that waits for the disk keeps its place.
        let queued = queued.filter(|(_, task)| task.on_disk.is_none());
        let left = |task: &Task<B>| match task.state {
            State::Queued if task.uses_checkpoints() => task.prefill_end() - self.cache.cached_length(&task.job.prompt),
            _ => task.prefill_end() - task.length,
        };
        prefilling.clone().chain(queued).map(|(index, task)| (index, left(task))).collect()
    }

    /// Chunks go by turns to the oldest prompt and to the one with least left, so that neither kind is held up.
    fn choose(&self, candidates: &[(usize, usize)]) -> Option<usize> {
        let priority = |&&(index, left): &&(usize, usize)| (if self.oldest_next { 0 } else { left }, index);
        candidates.iter().min_by_key(priority).map(|&(index, _)| index)
    }

    /// Begins a chunk of this prompt, and of the short ones among the others.
    ///
    /// Starting a request can take long, if its checkpoint is in RAM. If that uses up the slice, the chunk is put off.
    fn begin_chunk(&mut self, first: usize, mut others: Vec<(usize, usize)>, deadline: Instant) -> Result<()> {
        let is_awaited = self.tasks.iter().any(Task::is_generating);
        let passes_oldest = others.iter().any(|&(index, _)| index < first);
        let Some(left) = self.admit(first)? else {
            self.oldest_next = passes_oldest;
            return Ok(());
        };
        let most = if is_awaited { self.limits.shared_chunk() } else { self.limits.chunk };
        // A remnant would cost a chunk of its own.
        let mut rows = if left <= self.limits.chunk.min(most + most / 4) { left } else { most };
        let wants_logits = self.tasks[first].job.prompt_logprobs.is_some();
        if wants_logits {
            rows = rows.min(SCORED_CHUNK);
            others.clear();
        }

        let mut chosen = vec![(first, rows)];
        others.retain(|&(index, _)| index != first);
        others.sort_by_key(|&(index, left)| (left, index));
        for (rank, &(index, left)) in others.iter().enumerate() {
            // Joining delays the chunk's other prompts, and saves a chunk's cost for itself and all that wait behind it.
            let is_worth = left <= 2 * self.limits.chunk_cost * (others.len() - rank);
            if !is_worth || rows + left > self.limits.shared_chunk() || !self.can_join(index, left) {
                continue;
            }
            let was_queued = matches!(self.tasks[index].state, State::Queued);
            if was_queued && is_awaited && self.backend.now() >= deadline {
                return Ok(());
            }
            if let Some(left) = self.admit(index)?.filter(|left| rows + left <= self.limits.shared_chunk()) {
                chosen.push((index, left));
                rows += left;
            }
        }
        self.oldest_next = passes_oldest;

        // The tower borrows memory, and its lack fails only this request. A real fault shows again at the next step.
        chosen.retain(|&(index, rows)| {
            let task = &mut self.tasks[index];
            task.encode_pictures(self.backend, task.length + rows).map_err(|error| task.fail(error.into())).is_ok()
        });
        if chosen.is_empty() {
            return Ok(());
        }
        self.reserve_for_replies()?;
        self.open_chunk(&chosen, wants_logits)
    }

    /// Whether a prompt with so many tokens left can go into another's chunk.
    fn can_join(&self, index: usize, left: usize) -> bool {
        let task = &self.tasks[index];
        let (prompt, start) = (&task.job.prompt, task.prefill_end() - left);
        // It does better to wait for a checkpoint that another is about to leave.
        let shared = start + self.limits.chunk_cost;
        let is_ahead = |other: &Task<B>| {
            matches!(other.state, State::Prefilling(_))
                && (task.follows(other) || prompt.common_length(&other.job.prompt, shared) == shared)
        };
        let can_start = || !self.short_of_memory && !self.tasks.iter().any(is_ahead);
        // The tower's time for several prompts would make one long pause.
        task.job.prompt_logprobs.is_none()
            && prompt.pictures.last().is_none_or(|picture| picture.end() <= start)
            && (matches!(task.state, State::Prefilling(_)) || can_start())
    }

    /// Starts a request from its best checkpoint if it is queued. Gives the tokens up to its next mark, if it has one.
    fn admit(&mut self, index: usize) -> Result<Option<usize>> {
        let task = &self.tasks[index];
        if matches!(task.state, State::Queued) {
            let (sequence, cached) = match task.uses_checkpoints() {
                true => self.cache.resume(self.backend, &task.job.prompt)?.unzip(),
                false => (self.cache.allocate(self.backend, B::open)?, None),
            };
            self.start(index, sequence, cached.unwrap_or(0))?;
        }
        let task = &self.tasks[index];
        Ok(matches!(task.state, State::Prefilling(_)).then(|| task.marks[0].length - task.length))
    }

    /// Lets replies grow ahead, as far as that takes nothing from others.
    fn reserve_for_replies(&mut self) -> Result<()> {
        for task in &mut self.tasks {
            let tokens = self.limits.with_lookahead(task.length + task.allowance.min(TOKENS_BESIDE_A_CHUNK));
            if let (State::Generating(sequence), false) = (&mut task.state, self.short_of_memory) {
                self.cache.reserve(self.backend, sequence, tokens)?;
            }
        }
        Ok(())
    }

    /// Hands the sequences of these requests to a new chunk, for so many rows each.
    fn open_chunk(&mut self, chosen: &[(usize, usize)], wants_logits: bool) -> Result<()> {
        let (mut sequences, mut members) = (Vec::new(), Vec::new());
        for &(index, rows) in chosen {
            let task = &mut self.tasks[index];
            sequences.extend(task.take_sequence());
            task.state = State::InChunk(members.len());
            let (prompt, start, is_cached) = (task.job.prompt.clone(), task.length, task.job.prefix_cache);
            members.push(Member { prompt, start, end: start + rows, is_cached, is_history: false });
        }
        let passage = |(sequence, (member, &(index, _))): (_, (&Member, &(usize, usize)))| {
            let task = &self.tasks[index];
            Passage { sequence, tokens: &task.job.prompt.tokens, end: member.end, pictures: &task.pictures }
        };
        let passages = sequences.into_iter().zip(members.iter().zip(chosen)).map(passage).collect();
        let open = self.backend.begin_chunk(passages, wants_logits);
        self.hold(open, members)
    }

    /// Begins a chunk of the latest finished answer. It ends in a checkpoint, which a later request finds.
    fn begin_history(&mut self) -> Result<()> {
        let Some(prompt) = self.histories.pop_front() else { return Ok(()) };
        let Some((mut sequence, start)) = self.cache.resume(self.backend, &prompt)? else { return Ok(()) };
        let end = (prompt.tokens.len() - 1).min(start + self.limits.shared_chunk());
        // A picture still to be read means that the request's own checkpoint has gone, and is not worth the tower.
        let is_text = prompt.pictures.last().is_none_or(|picture| picture.end() <= start);
        if end == start || !is_text || !self.cache.reserve(self.backend, &mut sequence, end)? {
            return Ok(());
        }
        let passage = Passage { sequence, tokens: &prompt.tokens, end, pictures: &[] };
        let open = self.backend.begin_chunk(vec![passage], false);
        self.hold(open, vec![Member { prompt, start, end, is_cached: true, is_history: true }])
    }

    fn hold(&mut self, open: Result<B::Chunk>, members: Vec<Member>) -> Result<()> {
        match open {
            Ok(open) => {
                self.chunk = Some(Chunk { layers: B::layers_left(&open), open, members, times: LayerTimes::default() });
                Ok(())
            }
            Err(error) => interrupt(self.tasks.iter_mut().filter(|task| task.is_in_chunk()), error),
        }
    }

    /// Runs the open chunk's layers until the deadline is near, and finishes it if none are left.
    fn run_slice(&mut self, deadline: Instant) -> Result<()> {
        // Replies go on while the disk gives a chunk its rows of the n-gram table.
        let can_wait = self.tasks.iter().any(Task::is_generating);
        let Some(mut chunk) = self.chunk.take_if(|chunk| !(can_wait && self.backend.awaits_disk(&chunk.open))) else {
            return Ok(());
        };
        let is_awaited = self.tasks.iter().any(Task::is_generating) || !self.tasks.iter().any(Task::is_in_chunk);
        // With nobody waiting, the last layers are left running while the host prepares what follows.
        let unwatched = if is_awaited { 0 } else { chunk.layers / 4 };
        // Every slice runs a layer, however late it is.
        let mut least = 1;
        while let left @ 1.. = B::layers_left(&chunk.open).saturating_sub(unwatched) {
            let started = self.backend.now();
            let count = chunk.times.next_count(deadline.saturating_duration_since(started)).clamp(least, left);
            if count == 0 {
                self.chunk = Some(chunk);
                return Ok(());
            }
            if let Err(error) = self.backend.run_layers(&mut chunk.open, count, is_awaited) {
                return self.hold(Err(error), chunk.members);
            }
            chunk.times.observe(count, (self.backend.now() - started).max(Duration::from_nanos(count as u64)));
            least = 0;
        }
        self.finish_chunk(chunk)
    }

    fn finish_chunk(&mut self, Chunk { open, members, .. }: Chunk<B>) -> Result<()> {
        let scorer = self.tasks.iter().find(|task| matches!(task.state, State::InChunk(0)));
        let (alternatives, mut scored) = (scorer.and_then(|task| task.job.prompt_logprobs), Vec::new());
        let finished = self.backend.finish_chunk(open, &mut |logits| {
            let token = members[0].prompt.tokens[members[0].start + scored.len() + 1];
            scored.extend(alternatives.map(|alternatives| score::token_logprobs(logits, token, alternatives)));
        });
        let sequences = match finished {
            Ok(sequences) => sequences,
            Err(error) => return self.hold(Err(error), members),
        };
        if let Some(task) = scorer.filter(|_| alternatives.is_some()) {
            task.send(Update::PromptLogprobs(scored));
        }
        self.just_prefilled = true;
        for (place, (member, (sequence, length))) in members.into_iter().zip(sequences).enumerate() {
            match self.tasks.iter().position(|task| matches!(task.state, State::InChunk(at) if at == place)) {
                Some(index) => self.take_back(index, sequence, length)?,
                None if member.is_cached => {
                    self.cache.save(self.backend, &sequence, &member.prompt, Mark { length, shared: false })?;
                    let unfinished = length..member.prompt.tokens.len() - 1;
                    if member.is_history && unfinished.contains(&self.cache.cached_length(&member.prompt)) {
                        self.histories.push_front(member.prompt);
                    }
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Returns a sequence, now of this length, to its request.
    fn take_back(&mut self, index: usize, sequence: B::Sequence, length: usize) -> Result<()> {
        let task = &mut self.tasks[index];
        task.pictures.retain(|picture| length < picture.end());
        task.length = length;
        if length == task.marks[0].length {
            let mark = task.marks.remove(0);
            if task.job.prefix_cache {
                self.cache.save(self.backend, &sequence, &task.job.prompt, mark)?;
            }
        }
        task.run(sequence);
        task.report_progress();
        self.share_prefill(index)
    }

    /// Starts the requests that follow this one from copies of its sequence, if it has just read their prompt.
    fn share_prefill(&mut self, index: usize) -> Result<()> {
        while let State::Generating(sequence) = &self.tasks[index].state
            && !self.short_of_memory
            && self.running() < self.limits.parallel
            && let Some(next) = self.tasks.iter().position(|task| task.follows(&self.tasks[index]))
        {
            let copy = self.cache.allocate(self.backend, |backend| backend.fork(sequence))?;
            let length = self.tasks[index].length;
            let task = &mut self.tasks[next];
            (task.length, task.cached, task.marks) = (length, length, Vec::new());
            if self.place(next, copy)? {
                self.tasks[next].report_progress();
            }
        }
        Ok(())
    }

    /// Drops a chunk that has no request, unless its checkpoint is worth the rest of it.
    ///
    /// That is so while no other prompt waits, or if one that does would take longer to prefill those tokens itself.
    pub(super) fn abandon_chunk(&mut self) {
        let Some(chunk) = self.chunk.as_ref().filter(|_| !self.tasks.iter().any(Task::is_in_chunk)) else { return };
        let rows: usize = chunk.members.iter().map(|member| member.end - member.start).sum();
        let rest = (self.limits.chunk_cost + rows) * B::layers_left(&chunk.open) / chunk.layers;
        let mut waiting = self.tasks.iter().filter(|task| !task.is_generating()).peekable();
        let mut kept = chunk.members.iter().filter(|member| member.is_cached && self.limits.cache_bytes > 0);
        let is_worth = match waiting.peek() {
            None => kept.next().is_some(),
            Some(_) => kept.any(|Member { prompt, end, .. }| {
                let gains = |task: &Task<B>| prompt.common_length(&task.job.prompt, *end) == *end;
                waiting.clone().any(gains) && end.saturating_sub(self.cache.cached_length(prompt)) > rest
            }),
        };
        for member in self.chunk.take_if(|_| !is_worth).into_iter().flat_map(|chunk| chunk.members) {
            let overtakes = |task: &Task<B>| task.job.prompt.tokens.starts_with(&member.prompt.tokens);
            if member.is_history && !self.tasks.iter().any(overtakes) {
                self.histories.push_front(member.prompt);
            }
        }
    }
}
