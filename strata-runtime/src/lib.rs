//! An inference engine for Qwen3.8-Flash-Next: a request in, a stream of events out.
//!
//! [`Engine`] serves many requests at once, with drafts, a prefix cache and grammars. A request's reply is the same
//! whatever else the engine is doing. Below it, [`runner`] runs single windows for callers that schedule their own.
//!
//! ```no_run
//! use strata_model::{Chat, Delta, Message, Model, Role};
//! use strata_runtime::{Engine, EngineOptions, Event, Request};
//!
//! # fn main() -> strata_runtime::Result<()> {
//! let engine = Engine::new(&Model::open("model.gguf")?, &EngineOptions::default())?;
//! let chat = Chat { messages: vec![Message::new(Role::User, "Hello!")], ..Chat::default() };
//! for event in engine.submit(Request::new(chat))? {
//!     if let Event::Delta(Delta::Text(text)) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok(())
//! # }
//! ```

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct LibraryGuide;

pub mod bench;
mod constraint;
mod disk;
mod drafting;
mod engine;
mod error;
mod event;
mod prompt;
mod request;
pub mod runner;
mod scheduler;
pub mod score;

pub use engine::{Engine, EngineOptions, Generation};
pub use error::{Error, Result};
pub use event::{Event, Finish, FinishReason, Progress, Stats, Timings, TokenLogprobs, Usage};
pub use request::{Input, Request, SamplingOptions, ToolChoice};
pub use runner::{DeviceChoice, LoadProgress, Runner, RunnerInfo, RunnerOptions};
