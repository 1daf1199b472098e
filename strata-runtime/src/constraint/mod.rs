//! Limits on what a reply may say, as a mask of allowed tokens for each row of a window.
//!
//! A row's mask depends only on the tokens before it, drafts included, so drafts stay on and change nothing. Masks are
//! made while the device runs the window, since only sampling needs them. Where that takes so long that other requests
//! would wait, they are made on a thread of their own, and the request sits out windows meanwhile.

mod grammar;
mod rules;

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use grammar::{Compiler, Grammar};
use rules::State;
pub(crate) use rules::{Calls, Rules};

use crate::runner::{Logprobs, Outcome};
use crate::{Error, Result};

/// A mask that takes longer than this would hold up a window.
const SLOW_MASK: Duration = Duration::from_millis(3);
/// Before any mask has been timed, one is expected to take this part of the time that compiling took.
const MASKS_PER_COMPILATION: u32 = 100;

/// A bit for each token that a row may sample, unless all are allowed.
pub(crate) type Mask = Option<Vec<u32>>;

/// The limits on one reply, as the scheduler holds them.
pub(crate) struct Constraint {
    /// Absent while `away` has it.
    here: Option<Box<Masker>>,
    away: Option<JoinHandle<Box<Masker>>>,
}

struct Masker {
    rules: Rules,
    /// The state before each row of the last window. Later rows are those of drafts, which may be wrong.
    states: Vec<State>,
    /// The row that sampled the reply's latest token, that token, and whether it was imposed.
    latest: Option<(usize, u32, bool)>,
    /// Why the row after the last of `states` has no mask. That matters only if the reply comes to it.
    failure: Option<Error>,
    /// Made ahead for a window without drafts.
    ready: Option<Vec<Mask>>,
    /// What a mask has lately taken at worst.
    cost: Duration,
}

impl Constraint {
    pub(crate) fn new(rules: Rules) -> Self {
        let (states, cost) = (vec![rules.start(rules.starts_thinking)], rules.compiling() / MASKS_PER_COMPILATION);
        Self {
            here: Some(Box::new(Masker { rules, states, latest: None, failure: None, ready: None, cost })),
            away: None,
        }
    }

    /// Sends slow work away if `others_wait`, and fetches work that is done. Call it before asking [`Self::is_ready`].
    pub(crate) fn poll(&mut self, others_wait: bool) {
        if let Some(done) = self.away.take_if(|away| away.is_finished()) {
            self.here = Some(done.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        if let Some(mut masker) = self.here.take_if(|masker| others_wait && masker.is_slow()) {
            self.away = Some(thread::spawn(move || {
                masker.ready = Some(masker.masks(&[]));
                masker
            }));
        }
    }

    /// Whether the request can take part in a window now.
    pub(crate) fn is_ready(&self) -> bool {
        self.here.is_some()
    }

    /// Cuts `drafts` to those that a window may check. None follows the end of a turn, which may yet be replaced.
    pub(crate) fn screen(&self, drafts: &mut Vec<u32>) {
        let Some(masker) = &self.here else { return };
        let ends = masker.rules.tokenizer.stop_ids();
        drafts.truncate(drafts.iter().take_while(|draft| masker.ready.is_none() && !ends.contains(draft)).count());
    }

    /// A mask for each row of a window: one more than drafts.
    pub(crate) fn masks(&mut self, drafts: &[u32]) -> Vec<Mask> {
        let made = self.here.as_mut().map(|masker| masker.ready.take().unwrap_or_else(|| masker.masks(drafts)));
        let mut masks = made.unwrap_or_default();
        masks.resize(drafts.len() + 1, None);
        masks
    }

    /// Takes what the window gave. If the turn would end inside its reasoning, closes that instead.
    pub(crate) fn settle(&mut self, outcome: &mut Outcome) -> Result<()> {
        let Some(masker) = &mut self.here else { return Ok(()) };
        let row = outcome.tokens.len() - 1;
        if let Some(error) = masker.failure.take().filter(|_| row >= masker.states.len()) {
            return Err(error);
        }
        let (rules, token) = (&masker.rules, &mut outcome.tokens[row]);
        let ends_turn = rules.tokenizer.stop_ids().contains(token) && rules.stop_tokens.contains(token);
        let imposed = rules.instead_of_ending(&masker.states[row]).filter(|_| ends_turn);
        if let Some(close) = imposed {
            *token = close;
            outcome.drafts.clear();
            outcome.draft_logprobs.clear();
            if let Some(logprobs) = outcome.logprobs.last_mut() {
                let alternatives = logprobs.alternatives.iter().take(1).map(|_| (close, 0.0)).collect();
                *logprobs = Logprobs { chosen: 0.0, alternatives };
            }
        }
        masker.latest = Some((row, *token, imposed.is_some()));
        Ok(())
    }
}

impl Masker {
    fn is_slow(&self) -> bool {
        self.cost > SLOW_MASK && self.ready.is_none() && self.states.iter().any(State::is_in_grammar)
    }

    /// The masks of the rows that the reply can come to: none after a draft that is not allowed.
    fn masks(&mut self, drafts: &[u32]) -> Vec<Mask> {
        let (started, mut masks) = (Instant::now(), Vec::new());
        self.failure = self.add_masks(drafts, &mut masks).err();
        if self.states.iter().any(State::is_in_grammar) {
            self.cost = self.cost.mul_f64(0.9).max(started.elapsed() / self.states.len() as u32);
        }
        masks
    }

    fn add_masks(&mut self, drafts: &[u32], masks: &mut Vec<Mask>) -> Result<()> {
        let mut state = self.states.swap_remove(self.latest.map_or(0, |(row, ..)| row));
        self.states.clear();
        if let Some((_, token, is_imposed)) = self.latest.take() {
            self.rules.advance(&mut state, token, is_imposed)?;
        }
        for draft in drafts.iter().map(Some).chain([None]) {
            let mask = self.rules.mask(&state)?;
            let draft = draft.filter(|&&draft| mask.as_ref().is_none_or(|mask| mask.is_allowed(draft)));
            masks.push(mask.map(|mask| mask.as_slice().to_vec()));
            self.states.push(state.clone());
            let Some(&draft) = draft else { break };
            self.rules.advance(&mut state, draft, false)?;
        }
        Ok(())
    }
}
