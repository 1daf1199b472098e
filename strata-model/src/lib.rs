//! GGUF and safetensors reading, model descriptions, tokenizer, chat template and reply parser.
//!
//! [`Model::open`] checks a model's files and describes its [`layers`]. This crate knows no devices.

mod chat;
mod describe;
mod error;
mod files;
pub mod gguf;
pub mod layers;
mod model;
mod ngram;
mod pack;
mod picture;
mod reply;
mod rope;
mod tensor;
mod tokenizer;
pub mod vision;

pub use chat::{Chat, ChatTemplate, Message, Part, Prompt, Role, Tool, ToolCall};
pub use error::{ChatError, Error, Result};
pub use files::{FileKind, FileName};
pub use model::{Architecture, Draft, Model, RecommendedSampling};
pub use ngram::{NgramHash, NgramTable};
pub use pack::Blobs;
pub use picture::Pixels;
pub use reply::{Delta, ReplyOptions, ReplyParser};
pub use rope::{Rope, Yarn};
pub use tensor::Tensor;
pub use tokenizer::{Detokenizer, Tokenizer};
pub use vision::Vision;
