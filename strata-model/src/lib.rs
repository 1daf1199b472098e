//! GGUF and safetensors reading, model descriptions, tokenizer, chat template and reply parser.
//!
//! [`Model::open`] checks a model's files and describes its [`layers`], and [`Outline`] makes the same checks from
//! their headers alone. This crate knows no devices.

mod architecture;
mod chat;
mod describe;
mod error;
mod files;
pub mod gguf;
pub mod grammar;
pub mod layers;
mod mapped;
mod model;
mod ngram;
mod outline;
mod output;
mod pack;
mod picture;
mod reply;
mod rope;
mod tensor;
mod tokenizer;
pub mod vision;

pub use architecture::Architecture;
pub use chat::{Chat, ChatTemplate, Message, Part, Prompt, Role, Tool, ToolCall};
pub use error::{ChatError, Error, Result};
pub use files::{FileKind, FileName};
pub use model::{Companions, Description, Draft, Model, RecommendedSampling};
pub use ngram::{NgramHash, NgramTable};
pub use outline::Outline;
pub use output::Output;
pub use pack::Blobs;
pub use picture::Pixels;
pub use reply::{Delta, ReplyOptions, ReplyParser};
pub use rope::{Rope, Yarn};
pub use tensor::Tensor;
pub use tokenizer::{Detokenizer, Tokenizer};
pub use vision::Vision;
