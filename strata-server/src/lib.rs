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

mod api;
mod app;
mod body;
mod error;
mod guard;
mod metrics;
mod reply;
mod respond;
mod server;
mod slot;
mod web;
mod workers;

pub use server::{Server, ServerError, ServerOptions};
pub use slot::LoadError;
