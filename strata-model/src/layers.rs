//! What a model is made of. Every shape has been checked against the model's sizes.
//!
//! Norm weights are the factors themselves, and attention heads rotate values `j` and `j + pairs` together, however
//! the file stores them.

use std::sync::Arc;

use strata_kernels::Format;

use crate::ngram::{NgramHash, NgramTable};
use crate::pack::Blobs;
use crate::tensor::Tensor;

/// A small tensor, already decoded.
pub type Vector = Arc<[f32]>;

/// Two blocks, each of which reads the residual and adds to it.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Added to the residual before the blocks.
    pub ple: Option<Ple>,
    /// Makes the mixer's input.
    pub mixer_read: Read,
    /// The block that looks at earlier tokens.
    pub mixer: Mixer,
    /// Makes the feed-forward block's input.
    pub ffn_read: Read,
    /// The feed-forward block.
    pub ffn: Ffn,
}

/// How a block's input is made from the residual.
#[derive(Clone, Debug)]
pub enum Read {
    /// An RMS norm of the one stream.
    Norm(Vector),
    /// A gated average of four streams.
    Hyper(Box<HyperConnection>),
}

/// The gates with which a block reads the residual's streams and writes to them.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// Normalises each stream.
    pub norm: Vector,
    /// From all streams to the low rank.
    pub down: Tensor,
    /// From the low rank to a read gate for each value of each stream.
    pub up: Tensor,
    /// From all streams to a write gate for each. Absent in a final mixer.
    pub inject: Option<Tensor>,
}

/// A block that looks at earlier tokens.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Through a recurrent state.
    Gdn(Box<Gdn>),
    /// Through a cache of keys and values.
    Attention(Box<Attention>),
}

/// A gated delta net, with heads of 128.
#[derive(Clone, Debug)]
pub struct Gdn {
    /// Heads of queries and keys. Value head `h` uses head `h % key_heads`.
    pub key_heads: usize,
    /// Heads of values.
    pub value_heads: usize,
    /// Whether the output gate is silu rather than a sigmoid.
    pub silu_gate: bool,
    /// To all queries, all keys and all values.
    pub qkv: Tensor,
    /// To the output gate.
    pub gate: Tensor,
    /// To each value head's time step.
    pub alpha: Tensor,
    /// To each value head's write strength.
    pub beta: Tensor,
    /// Four taps a channel, oldest first.
    pub conv: Vector,
    /// The negative rate of each value head's decay.
    pub decay: Vector,
    /// Added to the time step.
    pub decay_bias: Vector,
    /// Normalises each head's output.
    pub norm: Vector,
    /// From the heads to the residual.
    pub output: Tensor,
}

/// Causal attention with grouped queries.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Heads of keys and values.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_width: usize,
    /// Whether each head's query is followed by a gate for its output.
    pub gated: bool,
    /// To the queries and gates.
    pub query: Tensor,
    /// To the keys.
    pub key: Tensor,
    /// To the values.
    pub value: Tensor,
    /// Normalises each query head.
    pub query_norm: Option<Vector>,
    /// Normalises each key head.
    pub key_norm: Option<Vector>,
    /// Makes attention sparse (QSA).
    pub indexer: Option<Indexer>,
    /// From the heads to the residual.
    pub output: Tensor,
}

/// Chooses the blocks of four tokens that a token attends to. Its heads are 128 wide.
#[derive(Clone, Debug)]
pub struct Indexer {
    /// Query heads, which share one key head.
    pub heads: usize,
    /// How many blocks are chosen.
    pub budget_blocks: usize,
    /// To the queries.
    pub query: Tensor,
    /// To the key.
    pub key: Tensor,
    /// Normalises each query head.
    pub query_norm: Vector,
    /// Normalises a block's mean key.
    pub key_norm: Vector,
}

/// A feed-forward block.
#[derive(Clone, Debug)]
pub enum Ffn {
    /// One network for every token.
    Dense(Box<Swiglu>),
    /// A mixture of experts.
    Moe(Box<Moe>),
}

/// `down · (silu(gate · x) ⊙ (up · x))`.
#[derive(Clone, Debug)]
pub struct Swiglu {
    /// To the hidden values' gates.
    pub gate: Tensor,
    /// To the hidden values.
    pub up: Tensor,
    /// From the hidden values to the residual.
    pub down: Tensor,
}

/// Routed experts and a shared one.
#[derive(Clone, Debug)]
pub struct Moe {
    /// Routed experts.
    pub count: usize,
    /// How many of them a token uses.
    pub active: usize,
    /// To each expert's logit.
    pub router: Tensor,
    /// A routed expert's hidden values.
    pub hidden: usize,
    /// How a routed expert's gate, up and down matrices are stored.
    pub formats: [Format; 3],
    /// Their weights.
    pub experts: Routed,
    /// To the logit of the shared expert's weight.
    pub shared_router: Tensor,
    /// The expert that every token uses.
    pub shared: Swiglu,
}

/// The weights of a layer's routed experts.
#[derive(Clone, Debug)]
pub enum Routed {
    /// Stacks with a matrix for each expert.
    Stacks(Box<Swiglu>),
    /// In a pack file.
    Packed(Blobs),
}

/// The hashed n-gram embedding.
#[derive(Clone, Debug)]
pub struct Ple {
    /// Which rows of the table a token takes.
    pub hash: NgramHash,
    /// The embedding table.
    pub table: NgramTable,
    /// From a token's joined rows to a key for each stream.
    pub key: Tensor,
    /// From a token's joined rows to the value.
    pub value: Tensor,
    /// Normalises the keys.
    pub key_norm: Vector,
    /// Normalises the streams, which act as queries.
    pub query_norm: Vector,
    /// Normalises the convolution's input.
    pub conv_norm: Vector,
    /// Four taps a channel, oldest first.
    pub conv: Vector,
    /// Tokens between taps.
    pub dilation: usize,
}

/// The layer that guesses the token after next (MTP). It borrows the model's embedding and head.
#[derive(Clone, Debug)]
pub struct DraftLayer {
    /// Normalises the next token's embedding.
    pub embedding_norm: Vector,
    /// Normalises all of the hidden state's streams together.
    pub hidden_norm: Vector,
    /// From the embedding to every stream.
    pub embedding_projection: Tensor,
    /// From each stream of the hidden state to the same stream.
    pub hidden_projection: Tensor,
    /// An attention layer.
    pub layer: Layer,
    /// Makes the head's input.
    pub head_read: Read,
}
