//! OpenAI and Anthropic HTTP APIs for the Strata engine.
//!
//! Each protocol translates its body to one [`strata_runtime::Request`], and the engine's events back to its own wire
//! format. [`Server::start`] binds the port and loads the model; [`Server::run`] serves until a signal.
//!
//! ```no_run
//! use strata_model::Model;
//! use strata_runtime::{Engine, EngineOptions};
//! use strata_server::{Server, ServerOptions};
//!
//! let model = Model::open("model.gguf")?;
//! let load = {
//!     let model = model.clone();
//!     move || Ok(Engine::load(&model, &EngineOptions::default(), &|_, _| ())?)
//! };
//! Server::start(ServerOptions::default(), &model, load)?.run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod allocator;
mod api;
mod app;
mod body;
mod budget;
mod connections;
mod error;
mod field;
mod fit;
mod guard;
mod log;
mod metrics;
mod options;
mod reply;
mod respond;
mod server;
mod slot;
mod store;
mod web;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use options::{EFFORTS, RequestDefaults, ServerOptions};
pub use server::{Server, ServerError};
pub use slot::LoadError;

/// One request's panic must not fail all later ones.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
