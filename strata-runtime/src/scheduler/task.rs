//! One request as the scheduler holds it, and the messages that it sends back.

use std::sync::Arc;
use std::time::Instant;

use super::backend::{Backend, Result};
use super::cache::Mark;
use super::disk::Fetch;
use crate::constraint::Constraint;
use crate::disk::Entry;
use crate::drafting::Drafter;
use crate::prompt::Prompt;
use crate::runner::{Logprobs, Outcome, Picture, Sampling};
use crate::{Error, Progress, Stats, TokenLogprobs};

/// A request that has been tokenised and checked.
pub(crate) struct Job {
    /// Not empty, and shorter than the context. Jobs that share it share its prefill.
    pub prompt: Arc<Prompt>,
    /// At least one, and within the context.
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub constraint: Option<Constraint>,
    /// How many alternatives to give with the log probability of each of the prompt's tokens, if those are wanted.
    pub prompt_logprobs: Option<usize>,
    pub prefix_cache: bool,
    pub drafter: Drafter,
    /// The job is cancelled when the receiver is dropped.
    pub updates: flume::Sender<Update>,
}

/// A message from the device thread. It holds token ids: making text of them is the receiver's work.
pub(crate) enum Update {
    Reading(Progress, Instant),
    PromptLogprobs(Vec<TokenLogprobs>),
    Tokens(Tokens),
    Failed(Error),
}

/// What one window gave a request.
pub(crate) struct Tokens {
    pub tokens: Vec<u32>,
    /// One a token, or none.
    pub logprobs: Vec<Logprobs>,
    pub drafts_offered: usize,
    pub end: Option<End>,
    pub at: Instant,
}

/// Why the scheduler ended a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// The last token is a stop token.
    Stop,
    Length,
}

pub(super) enum State<B: Backend> {
    Queued,
    /// Its sequence is being filled from a checkpoint on the disk.
    Fetching(Fetch<B>),
    Prefilling(B::Sequence),
    /// The open chunk holds its sequence, at this place among its members.
    InChunk(usize),
    Generating(B::Sequence),
    /// Moved to RAM, so that older requests can go on.
    Parked(B::Parked),
    Ended,
}

pub(super) struct Task<B: Backend> {
    pub job: Job,
    pub state: State<B>,
    /// The tokens in the sequence.
    pub length: usize,
    pub cached: usize,
    /// The checkpoint on the disk that it waits for while it is queued.
    pub on_disk: Option<Entry>,
    /// The checkpoints still to leave, nearest first.
    pub marks: Vec<Mark>,
    /// The encoded pictures that the reading has reached and not yet passed.
    pub pictures: Vec<Picture>,
    /// The input of the next generated row: the prompt's last token, and then the latest one sampled.
    pub pending: u32,
    /// The tokens still allowed.
    pub allowance: usize,
    /// Whether it sits out the next window, because the open chunk leaves it no memory to grow in.
    pub lacks_room: bool,
}

impl<B: Backend> Task<B> {
    pub(super) fn new(job: Job) -> Self {
        let pending = job.prompt.tokens[job.prompt.tokens.len() - 1];
        Self {
            state: State::Queued,
            length: 0,
            cached: 0,
            on_disk: None,
            marks: Vec::new(),
            pictures: Vec::new(),
            pending,
            allowance: job.max_tokens,
            lacks_room: false,
            job,
        }
    }

    pub(super) fn is_generating(&self) -> bool {
        matches!(self.state, State::Generating(_))
    }

    pub(super) fn is_in_chunk(&self) -> bool {
        matches!(self.state, State::InChunk(_))
    }

    /// Whether it may start from a checkpoint.
    pub(super) fn uses_checkpoints(&self) -> bool {
        self.job.prefix_cache && self.job.prompt_logprobs.is_none()
    }

    /// The length at which its prefill ends. The prompt's last token goes through decode.
    pub(super) fn prefill_end(&self) -> usize {
        self.job.prompt.tokens.len() - 1
    }

    /// Whether it can have a run in the next window.
    pub(super) fn is_ready(&self) -> bool {
        self.is_generating() && !self.lacks_room && self.job.constraint.as_ref().is_none_or(Constraint::is_ready)
    }

    /// Whether it is waiting for the prefill of `other`.
    pub(super) fn follows(&self, other: &Self) -> bool {
        matches!(self.state, State::Queued)
            && Arc::ptr_eq(&self.job.prompt, &other.job.prompt)
            && self.job.prompt_logprobs.is_none()
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.state, State::Fetching(_) | State::Prefilling(_) | State::InChunk(_) | State::Generating(_))
    }

    /// The state of a task whose sequence is on the device.
    pub(super) fn run(&mut self, sequence: B::Sequence) {
        self.state = if self.marks.is_empty() { State::Generating(sequence) } else { State::Prefilling(sequence) };
    }

    pub(super) fn take_sequence(&mut self) -> Option<B::Sequence> {
        match std::mem::replace(&mut self.state, State::Ended) {
            State::Prefilling(sequence) | State::Generating(sequence) => Some(sequence),
            _ => None,
        }
    }

    /// Encodes the pictures that lie in the prompt's next tokens up to `end`, unless that has been done.
    pub(super) fn encode_pictures(&mut self, backend: &mut B, end: usize) -> Result<()> {
        for placed in self.job.prompt.pictures.iter().filter(|placed| self.length < placed.end() && placed.start < end)
        {
            if self.pictures.last().is_none_or(|last| last.start < placed.start) {
                let (start, pixels) = (placed.start, placed.pixels()?);
                let embeddings = backend.encode(&pixels)?;
                self.pictures.push(Picture { start, rows: pixels.rows(), columns: pixels.columns(), embeddings });
            }
        }
        Ok(())
    }

    pub(super) fn report_progress(&self) {
        let total = self.job.prompt.tokens.len();
        let read = if self.marks.is_empty() { total } else { self.length };
        self.send(Update::Reading(Progress { cached: self.cached, read, total }, Instant::now()));
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.state = State::Ended;
        self.send(Update::Failed(error));
    }

    /// Takes a window's outcome, up to the first stop token, and returns what to tell the caller.
    pub(super) fn advance(
        &mut self,
        mut outcome: Outcome,
        drafts_offered: usize,
        most_drafts: usize,
        stats: &mut Stats,
    ) -> Update {
        if let Some(Err(error)) = self.job.constraint.as_mut().map(|constraint| constraint.settle(&mut outcome)) {
            self.state = State::Ended;
            return Update::Failed(error);
        }
        let Outcome { mut tokens, logprobs, drafts, draft_logprobs } = outcome;
        self.length += tokens.len();
        let stop = tokens.iter().position(|token| self.job.stop_tokens.contains(token));
        tokens.truncate(stop.map_or(tokens.len(), |index| index + 1));
        self.pending = tokens[tokens.len() - 1];
        self.allowance -= tokens.len();
        stats.output_tokens += tokens.len() as u64;
        stats.drafts_offered += drafts_offered as u64;
        stats.drafts_accepted += tokens.len() as u64 - 1;

        let end = stop.map(|_| End::Stop).or((self.allowance == 0).then_some(End::Length));
        if end.is_some() {
            self.state = State::Ended;
        }
        self.job.drafter.advance(&tokens, drafts, &draft_logprobs, most_drafts);
        Update::Tokens(Tokens { tokens, logprobs, drafts_offered, end, at: Instant::now() })
    }

    pub(super) fn send(&self, update: Update) {
        // A receiver that has gone is noticed before the next step.
        self.job.updates.send(update).ok();
    }
}
