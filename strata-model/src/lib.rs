//! GGUF and safetensors reading, model descriptions, tokenizer, chat template and reply parser.
//!
//! [`Model::open`] checks a model's files and describes its [`layers`]. This crate knows no devices.

mod describe;
mod error;
pub mod gguf;
pub mod layers;
mod model;
mod ngram;
mod rope;
mod tensor;

pub use error::{Error, Result};
pub use model::{Architecture, Draft, Model, RecommendedSampling};
pub use ngram::NgramHash;
pub use rope::{Rope, Yarn};
pub use tensor::Tensor;
