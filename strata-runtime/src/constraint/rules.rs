//! What a reply may say next, given where it stands: in its reasoning, its answer or a call.
//!
//! Outside calls and formatted answers there is no mask, and a token costs a few comparisons.

use std::sync::Arc;
use std::time::Duration;

use llguidance::toktrie::SimpleVob;
use strata_model::Tokenizer;
use strata_model::grammar::CallFormat;

use super::grammar::Grammar;
use crate::Result;

/// The most tokens of line ends before a call, or between the reasoning and a formatted answer.
const GAP: usize = 2;

/// The limits on one reply.
#[derive(Clone)]
pub(crate) struct Rules {
    pub tokenizer: Arc<Tokenizer>,
    pub vocabulary: usize,
    /// The tokens around the reasoning, if the reply is a chat's.
    pub think: Option<(u32, u32)>,
    pub starts_thinking: bool,
    pub thinking_budget: usize,
    pub min_tokens: usize,
    /// Every token that ends the reply.
    pub stop_tokens: Vec<u32>,
    /// The answer's grammar, and the part of the answer that the prompt holds.
    pub format: Option<(Grammar, Vec<u32>)>,
    pub calls: Option<Calls>,
}

/// The calls that a reply may make.
#[derive(Clone)]
pub(crate) struct Calls {
    pub format: CallFormat,
    pub grammar: Grammar,
    /// Whether the answer must be calls.
    pub are_forced: bool,
    /// Whether the reply ends with its first call.
    pub is_single: bool,
    /// Whether some tool's calls must fit its schema, so that no call may end before its grammar does.
    pub are_strict: bool,
}

/// Where a reply stands.
#[derive(Clone)]
pub(super) struct State {
    written: usize,
    is_thinking: bool,
    place: Place,
    /// The calls made in the reasoning, or else in the answer.
    calls: usize,
    /// The tokens that the grammar of `place` has allowed.
    text: Vec<u32>,
    /// The latest bytes, if there are tools.
    tail: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// In text that nothing limits.
    Free,
    /// After reasoning that was closed for the model, which must now say something.
    Owing,
    /// Where only a call or the formatted answer may begin, after at most `gap` line ends.
    Before {
        gap: usize,
    },
    Formatted,
    /// A call that is `certain` began with its token, in the answer. Any other may be a quotation.
    Call {
        certain: bool,
    },
    /// After the last tag inside a call.
    Closing {
        certain: bool,
    },
    /// Past the one call that it may make.
    Over,
}

impl State {
    pub(super) fn is_in_grammar(&self) -> bool {
        matches!(self.place, Place::Before { .. } | Place::Formatted | Place::Call { .. })
    }
}

impl Rules {
    pub(super) fn start(&self, is_thinking: bool) -> State {
        let text = self.format.as_ref().map(|(_, prefill)| prefill.clone()).unwrap_or_default();
        let is_thinking = is_thinking && self.think.is_some();
        let place = match is_thinking || !self.holds_answer() {
            true => Place::Free,
            false if text.is_empty() => Place::Before { gap: 0 },
            false => Place::Formatted,
        };
        State { written: 0, is_thinking, place, calls: 0, text, tail: Vec::new() }
    }

    /// How long its grammars took to compile.
    pub(super) fn compiling(&self) -> Duration {
        let format = self.format.iter().map(|(grammar, _)| grammar);
        format.chain(self.calls.iter().map(|calls| &calls.grammar)).map(|grammar| grammar.compiling).sum()
    }

    fn holds_answer(&self) -> bool {
        self.format.is_some() || self.calls.as_ref().is_some_and(|calls| calls.are_forced)
    }

    /// The token that closes the reasoning, if the turn would end in `state` with neither an answer nor a call.
    pub(super) fn instead_of_ending(&self, state: &State) -> Option<u32> {
        let most = if self.calls.as_ref().is_some_and(|calls| calls.is_single) { 1 } else { usize::MAX };
        let has_called = state.place == Place::Free && (1..=most).contains(&state.calls);
        self.think.filter(|_| state.is_thinking && !has_called).map(|(_, close)| close)
    }

    /// The tokens that may come next, unless all may.
    pub(super) fn mask(&mut self, state: &State) -> Result<Option<SimpleVob>> {
        let mut mask = self.mask_of_place(state)?;
        if state.written < self.min_tokens {
            let mut longer = mask.clone().unwrap_or_else(|| SimpleVob::alloc_ones(self.vocabulary));
            self.stop_tokens.iter().for_each(|&token| longer.disallow_token(token));
            mask = Some(longer).filter(|longer| !longer.is_zero()).or(mask);
        }
        Ok(mask)
    }

    fn mask_of_place(&mut self, state: &State) -> Result<Option<SimpleVob>> {
        let (tokenizer, vocabulary) = (&self.tokenizer, self.vocabulary);
        let ends = tokenizer.stop_ids();
        let set = |mut mask: SimpleVob, tokens: &[u32], is_allowed| {
            tokens.iter().for_each(|&token| mask.set(token as usize, is_allowed));
            mask
        };
        let only = |tokens: &[u32]| set(SimpleVob::alloc(vocabulary), tokens, true);
        let think_close = self.think.filter(|_| state.is_thinking).map(|(_, close)| close);
        if think_close.is_some() && state.written >= self.thinking_budget {
            return Ok(Some(only(think_close.as_slice())));
        }
        let (open, close) = self.calls.as_ref().map(|calls| (calls.format.open, calls.format.close)).unzip();
        // In a formatted answer the parser would take these for markup.
        let markup = Vec::from_iter(open.into_iter().chain(self.think.map(|(open, _)| open)));
        let mut formatted = |text| self.format.as_mut().map(|(grammar, _)| grammar.mask(text)).transpose();
        Ok(match state.place {
            Place::Free | Place::Closing { certain: false } => None,
            Place::Owing => Some(set(SimpleVob::alloc_ones(vocabulary), ends, false)),
            Place::Before { gap } => {
                let answer = if state.calls == 0 { formatted(&[])? } else { Some(only(ends)) };
                let mask = set(answer.unwrap_or_else(|| only(&[])), &markup, false);
                let line_ends = ["\n", "\n\n"].into_iter().filter(|_| gap > 0).flat_map(|text| tokenizer.encode(text));
                Some(set(mask, &Vec::from_iter(line_ends.chain(open)), true))
            }
            Place::Formatted => formatted(&state.text)?.map(|mask| set(mask, &markup, false)),
            Place::Call { certain } => {
                let Some(calls) = &mut self.calls else { return Ok(None) };
                let mask = calls.grammar.mask(&state.text)?;
                let mask = if calls.are_strict { set(mask, close.as_slice(), false) } else { mask };
                Some(set(set(mask, ends, !certain), think_close.as_slice(), true))
            }
            Place::Closing { certain: true } => Some(only(close.as_slice())),
            Place::Over => Some(only(ends)),
        })
    }

    /// Takes a token that the mask allowed. `is_imposed` says that the model chose to end its turn instead.
    pub(super) fn advance(&mut self, state: &mut State, token: u32, is_imposed: bool) -> Result<()> {
        let is_imposed = is_imposed || state.written >= self.thinking_budget;
        state.written += 1;
        match self.think {
            Some((open, _)) if token == open && state.written == 1 => state.is_thinking = true,
            Some((_, close)) if token == close && state.is_thinking => {
                let place = match self.holds_answer() {
                    true => Place::Before { gap: GAP },
                    false if is_imposed => Place::Owing,
                    false => Place::Free,
                };
                *state = State { written: state.written, place, ..self.start(false) };
            }
            _ => state.place = self.next_place(state, token)?,
        }
        Ok(())
    }

    fn next_place(&mut self, state: &mut State, token: u32) -> Result<Place> {
        let holds_answer = self.holds_answer();
        let bytes = if self.tokenizer.is_control(token) { &[] } else { self.tokenizer.bytes(token) };
        let is_blank = bytes.trim_ascii().is_empty();
        let is_gap = !bytes.is_empty() && bytes.iter().all(|&byte| byte == b'\n');
        let is_open = self.calls.as_ref().is_some_and(|calls| token == calls.format.open);
        match state.place {
            Place::Before { gap: gap @ 1.. } if is_gap => return Ok(Place::Before { gap: gap - 1 }),
            Place::Before { .. } | Place::Formatted if !is_open => {
                state.text.push(token);
                return Ok(Place::Formatted);
            }
            Place::Owing | Place::Closing { .. } if is_blank => return Ok(state.place),
            _ => {}
        }
        let Some(calls) = &mut self.calls else { return Ok(Place::Free) };

        let is_whole = match state.place {
            Place::Call { .. } => token == calls.format.close && calls.format.lacks_one_tag(&state.tail),
            Place::Closing { .. } => token == calls.format.close,
            _ => false,
        };
        state.tail.drain(..state.tail.len().saturating_sub(CallFormat::TAIL_BYTES));
        state.tail.extend(bytes);
        Ok(match state.place {
            _ if is_whole => {
                state.calls += 1;
                match (state.is_thinking, calls.is_single, holds_answer) {
                    (false, true, _) => Place::Over,
                    (false, _, true) => Place::Before { gap: GAP },
                    _ => Place::Free,
                }
            }
            // Only a reply that ignores the end of its turn comes here.
            Place::Call { .. } if bytes.is_empty() => Place::Free,
            Place::Call { certain } => {
                state.text.push(token);
                if calls.grammar.ends(&state.text)? { Place::Closing { certain } } else { state.place }
            }
            Place::Over => Place::Over,
            // The reasoning may only mention the token.
            _ if is_open && !state.is_thinking => {
                state.text.clear();
                Place::Call { certain: true }
            }
            _ => {
                let begun = calls.format.begun(&state.tail, bytes.len());
                let text = begun.map(|begun| calls.grammar.start(begun)).transpose()?.flatten();
                text.map(|text| state.text = text).map_or(Place::Free, |()| Place::Call { certain: false })
            }
        })
    }
}
