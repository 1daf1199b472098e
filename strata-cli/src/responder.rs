//! Who answers `run` and `chat`: a model in this process, or a running server.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use strata_model::Chat;
use strata_runtime::{Engine, EngineOptions, Request};

use crate::load::ModelArgs;
use crate::remote::{Remote, ServerArgs};
use crate::reply::{self, Reply};
use crate::terminal::{dim, note};

pub enum Responder {
    Local(Box<Engine>),
    Remote(Remote),
}

impl Responder {
    /// Connects to a server, or loads the model with the options that `adjust` leaves.
    pub fn start(server: &ServerArgs, model: &ModelArgs, adjust: impl FnOnce(&mut EngineOptions)) -> Result<Self> {
        if let Some(remote) = server.named()?.map_or_else(|| server.offer_holder(model), |named| Ok(Some(named)))? {
            note!("{}", dim(format_args!("model:   {}, served at {}", remote.model, remote.connection.url)));
            return Ok(Self::Remote(remote));
        }
        let mut prepared = model.prepare()?;
        adjust(&mut prepared.options);
        Ok(Self::Local(Box::new(prepared.load()?)))
    }

    /// Prints the reply as it comes, until it ends or `interrupted` is set.
    pub fn answer(&self, request: Request, interrupted: &AtomicBool) -> Result<Reply> {
        match self {
            Self::Local(engine) => reply::print(engine.submit(request)?.map(|event| Ok(event?)), interrupted),
            Self::Remote(remote) => reply::print(remote.submit(&request, interrupted)?, interrupted),
        }
    }

    /// Has a conversation whose last answer was cut short read into the prefix cache. A server does that when asked next.
    pub fn remember(&self, chat: &Chat) {
        if let Self::Local(engine) = self {
            engine.remember(chat.clone());
        }
    }

    /// Whether a conversation can go on after this error. A server may come back, but a failed device does not.
    pub fn survives(&self, error: &anyhow::Error) -> bool {
        match self {
            Self::Local(_) => error.downcast_ref().is_some_and(strata_runtime::Error::is_bad_request),
            Self::Remote(_) => !error.is::<std::io::Error>(),
        }
    }
}
