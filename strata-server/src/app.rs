//! What all handlers share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use strata_model::{Chat, ChatTemplate, Tokenizer};
use strata_runtime::{Error, Input};

use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::slot::{Lease, Slot};
use crate::workers::Workers;

/// An average over a whole prompt. Prose and code have three to five.
const MOST_BYTES_PER_TOKEN: usize = 16;
const ALWAYS_TOKENISED_BYTES: usize = 4 << 20;

/// All but the engine in `slot` stays when the model is unloaded.
pub(crate) struct App {
    pub name: String,
    pub started: u64,
    pub context: usize,
    pub has_vision: bool,
    pub max_picture_pixels: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<ChatTemplate>,
    pub slot: Slot,
    pub metrics: Metrics,
    pub heartbeat: Duration,
    pub workers: Workers,
}

impl App {
    /// Blocks while the engine is loaded, if it has to be.
    pub fn lease(&self) -> Result<Lease> {
        self.slot.lease().map_err(|error| {
            let reason = format!("the model could not be loaded again: {error}");
            tracing::warn!("{reason}");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)
        })
    }

    /// Refuses text far beyond the context before it is tokenised, which for 30 MB can take seconds and gigabytes.
    pub fn check_size(&self, input: &Input) -> Result<()> {
        let bytes = match input {
            Input::Chat(chat) => chat_bytes(chat),
            Input::Text(text) => text.len(),
            _ => 0,
        };
        let least_tokens = bytes / MOST_BYTES_PER_TOKEN;
        if least_tokens > self.context && bytes > ALWAYS_TOKENISED_BYTES {
            return Err(Error::ContextOverflow { prompt: least_tokens, context: self.context }.into());
        }
        Ok(())
    }
}

fn chat_bytes(chat: &Chat) -> usize {
    let calls = chat.messages.iter().flat_map(|message| &message.calls);
    let calls = calls.map(|call| call.name.len() + serde_json::json!(call.arguments).to_string().len());
    let tools = chat.tools.iter().map(|tool| tool.description.len() + tool.parameters.to_string().len());
    let texts = chat.messages.iter().map(|message| message.text().len() + message.reasoning.len());
    texts.chain(calls).chain(tools).sum()
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
