//! The families of models that can be run, and the one table of what differs between them.

use std::fmt;

use strata_kernels::ops::STREAMS;

use crate::error::{Result, unsupported};
use crate::gguf::Metadata;

/// A family of models. It displays as its GGUF name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// Qwen3.8-Flash-Next.
    Qwen4Exp,
    /// Dense Qwen3.5.
    Qwen35,
    /// Qwen3.5 and Qwen3.6 with experts.
    Qwen35Moe,
    /// Llama and its likes, such as SmolLM2.
    Llama,
}

/// What a family's files do not state, because all its models agree on it.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    name: &'static str,
    /// Streams in the residual. With more than one, hyper-connections take the place of norms.
    pub streams: usize,
    /// What gates the output of the gated delta nets, if it has such layers.
    pub gdn_gate: Option<Gate>,
    /// Whether attention normalises its queries and keys, and gates its output.
    pub gated_attention: bool,
    /// The values of a head that RoPE turns, unless it turns them all.
    pub rotated_values: Option<usize>,
    /// Whether a GGUF's query and key rows hold each rotated pair side by side.
    pub interleaved_heads: bool,
    pub has_experts: bool,
    /// The name of the norm before the feed-forward block.
    pub ffn_norm: &'static str,
    pub takes_draft: bool,
    pub takes_pictures: bool,
    qwen_sampling: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gate {
    Sigmoid,
    Silu,
}

impl Architecture {
    const ALL: [Self; 4] = [Self::Qwen4Exp, Self::Qwen35, Self::Qwen35Moe, Self::Llama];

    pub(crate) fn traits(self) -> Traits {
        let qwen35 = Traits {
            name: "qwen35",
            streams: 1,
            gdn_gate: Some(Gate::Silu),
            gated_attention: true,
            rotated_values: Some(64),
            interleaved_heads: false,
            has_experts: false,
            ffn_norm: "post_attention_norm",
            takes_draft: true,
            takes_pictures: true,
            qwen_sampling: true,
        };
        match self {
            Self::Qwen35 => qwen35,
            Self::Qwen35Moe => Traits { name: "qwen35moe", has_experts: true, ..qwen35 },
            Self::Qwen4Exp => Traits {
                name: "qwen4exp",
                streams: STREAMS as usize,
                gdn_gate: Some(Gate::Sigmoid),
                has_experts: true,
                ..qwen35
            },
            Self::Llama => Traits {
                name: "llama",
                streams: 1,
                gdn_gate: None,
                gated_attention: false,
                rotated_values: None,
                interleaved_heads: true,
                has_experts: false,
                ffn_norm: "ffn_norm",
                takes_draft: false,
                takes_pictures: false,
                qwen_sampling: false,
            },
        }
    }

    /// The architecture that a file names.
    pub(crate) fn of(metadata: &Metadata) -> Result<Self> {
        let name: &str = metadata.require("general.architecture")?;
        Self::ALL.into_iter().find(|architecture| architecture.traits().name == name).ok_or_else(|| {
            let names = Self::ALL.map(|architecture| architecture.traits().name).join(", ");
            unsupported!("architecture `{name}` is not supported; use a model of one of these: {names}")
        })
    }

    /// Streams in the residual.
    pub fn streams(self) -> usize {
        self.traits().streams
    }

    /// Whether Qwen's advice on sampling holds for it, which differs for replies with and without reasoning.
    pub fn has_qwen_sampling(self) -> bool {
        self.traits().qwen_sampling
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.traits().name)
    }
}
