//! The caller's end of a request: turns the device's token ids into events.
//!
//! Detokenising and parsing happen here, on the thread that reads the events, so the device never waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use strata_model::{Chat, Message, ReplyParser};

use super::{Shared, Ticket};
use crate::scheduler::{End, Tokens, Update};
use crate::{Error, Event, Finish, FinishReason, Result, Timings, TokenLogprobs, Usage};

/// The events of one request. Iterate over it, or await [`Generation::next_async`]. Dropping it cancels the request.
///
/// The last item is [`Event::Finished`] or an error.
pub struct Generation {
    shared: Arc<Shared>,
    /// Present until the request ends.
    live: Option<(flume::Receiver<Update>, Ticket)>,
    parser: ReplyParser,
    /// The conversation, if it is to be read into the prefix cache along with its answer.
    chat: Option<Chat>,
    /// Whether the token that ends the reply has a log probability too.
    scores_end: bool,
    events: VecDeque<Event>,
    tokens: Vec<u32>,
    usage: Usage,
    submitted: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Generation {
    pub(super) fn new(
        ticket: Ticket,
        updates: flume::Receiver<Update>,
        parser: ReplyParser,
        chat: Option<Chat>,
        prompt_tokens: usize,
        scores_end: bool,
    ) -> Self {
        Self {
            shared: ticket.0.clone(),
            live: Some((updates, ticket)),
            parser,
            chat,
            scores_end,
            events: VecDeque::new(),
            tokens: Vec::new(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            submitted: Instant::now(),
            started: None,
            first_token: None,
        }
    }

    /// Waits for the next event without blocking the thread. No event is lost if the future is dropped.
    pub async fn next_async(&mut self) -> Option<Result<Event>> {
        while self.events.is_empty() {
            let update = self.live.as_ref()?.0.recv_async().await;
            if let Err(error) = self.take(update.ok()) {
                return Some(Err(error));
            }
        }
        self.events.pop_front().map(Ok)
    }

    /// Waits for the end, passing over the other events. [`Self::message`] then has the whole reply.
    pub fn wait(&mut self) -> Result<Finish> {
        for event in self {
            if let Event::Finished(finish) = event? {
                return Ok(finish);
            }
        }
        Err(Error::Invalid("the request has already ended".into()))
    }

    /// The prompt's length.
    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }

    /// The reply's token ids so far, with the one that ends the turn.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The reply so far, as a turn to add to the conversation.
    pub fn message(&self) -> Message {
        self.parser.message()
    }

    /// `None` means that the device thread has gone.
    fn take(&mut self, update: Option<Update>) -> Result<()> {
        match update.unwrap_or_else(|| Update::Failed(self.shared.stopped())) {
            Update::Reading(progress, at) => {
                self.started.get_or_insert(at);
                self.usage.cached_tokens = progress.cached;
                self.events.push_back(Event::Reading(progress));
            }
            Update::PromptLogprobs(scored) => self.events.push_back(Event::PromptLogprobs(scored)),
            Update::Tokens(tokens) => self.parse(tokens),
            Update::Failed(error) => {
                self.live = None;
                return Err(error);
            }
        }
        Ok(())
    }

    fn parse(&mut self, Tokens { tokens, logprobs, drafts_offered, end, at }: Tokens) {
        self.first_token.get_or_insert(at);
        self.usage.drafts_offered += drafts_offered;
        let mut logprobs = logprobs.into_iter();
        for (index, &token) in tokens.iter().enumerate() {
            let reasoning = self.parser.is_thinking();
            self.tokens.push(token);
            self.usage.output_tokens += 1;
            self.usage.reasoning_tokens += usize::from(reasoning);
            self.usage.drafts_accepted += usize::from(index > 0);
            let is_end = end == Some(End::Stop) && index + 1 == tokens.len();
            if let Some(logprobs) = logprobs.next().filter(|_| !is_end || self.scores_end) {
                let (logprob, top) = (logprobs.chosen, logprobs.alternatives);
                self.events.push_back(Event::Logprobs(TokenLogprobs { token, logprob, top, reasoning }));
            }
            if is_end {
                break;
            }
            self.events.extend(self.parser.push(token).into_iter().map(Event::Delta));
            if self.parser.stopped_at().is_some() {
                return self.finish(End::Stop, at);
            }
        }
        if let Some(end) = end {
            self.finish(end, at);
        }
    }

    fn finish(&mut self, end: End, at: Instant) {
        self.live = None;
        self.events.extend(self.parser.finish(end == End::Length).into_iter().map(Event::Delta));
        let message = self.parser.message();
        let reason = match (self.parser.stopped_at(), end) {
            (Some(stop), _) => FinishReason::StopString(stop.into()),
            (None, End::Length) => FinishReason::Length,
            (None, End::Stop) if message.calls.is_empty() => FinishReason::Stop,
            (None, End::Stop) => FinishReason::ToolCalls,
        };
        let (started, first_token) = (self.started.unwrap_or(at), self.first_token.unwrap_or(at));
        let timings =
            Timings { queued: started - self.submitted, prompt: first_token - started, generation: at - first_token };
        self.events.push_back(Event::Finished(Finish { reason, usage: self.usage, timings }));
        if let Some(mut chat) = self.chat.take().filter(|_| end == End::Stop) {
            chat.messages.push(message);
            self.shared.remember(chat);
        }
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    /// Blocks until the next event.
    fn next(&mut self) -> Option<Self::Item> {
        while self.events.is_empty() {
            let update = self.live.as_ref()?.0.recv();
            if let Err(error) = self.take(update.ok()) {
                return Some(Err(error));
            }
        }
        self.events.pop_front().map(Ok)
    }
}
