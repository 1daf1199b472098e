//! What all handlers share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use strata_model::{ChatTemplate, Tokenizer};
use strata_runtime::Error;

use crate::ServerOptions;
use crate::budget::{Budget, Turn};
use crate::error::{ApiError, Result};
use crate::log::Log;
use crate::metrics::Metrics;
use crate::slot::{Lease, Slot};
use crate::store::Store;
use crate::workers::Workers;

/// An average over a whole prompt. Prose and code have three to five.
const MOST_BYTES_PER_TOKEN: usize = 16;
const ALWAYS_TOKENISED_BYTES: usize = 4 << 20;

/// All but the engine in `slot` stays when the model is unloaded.
pub(crate) struct App {
    pub options: ServerOptions,
    pub name: String,
    pub started: u64,
    pub context: usize,
    pub has_vision: bool,
    pub max_picture_pixels: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<ChatTemplate>,
    pub template_caps: serde_json::Value,
    pub slot: Slot,
    pub metrics: Metrics,
    pub log: Log,
    pub workers: Workers,
    pub budget: Budget,
    pub store: Store,
}

impl App {
    /// Blocks while the engine is loaded, if it has to be.
    pub fn lease(&self) -> Result<Lease> {
        self.slot.lease().map_err(|error| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the model could not be loaded again: {error}"))
        })
    }

    /// Waits for room to tokenise so much text. Text far beyond the context is refused, as it would take gigabytes.
    pub fn turn_to_tokenise(&self, bytes: usize) -> Result<Turn<'_>> {
        let least_tokens = bytes / MOST_BYTES_PER_TOKEN;
        if least_tokens > self.context && bytes > ALWAYS_TOKENISED_BYTES {
            return Err(Error::ContextOverflow { prompt: least_tokens, context: self.context }.into());
        }
        Ok(self.budget.tokenise(bytes))
    }

    /// How long some work has waited without advancing, on the device or before it. Loading the model does not count.
    pub fn stalled_for(&self) -> Duration {
        let preparing = self.workers.longest_running().min(self.slot.loaded_for());
        self.slot.peek(|engine| engine.stalled_for().max(preparing)).unwrap_or_default()
    }
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
