//! A model's sizes, and the GGUF keys that state them.

use std::path::Path;

use strata_kernels::Format;
use strata_model::Architecture;
use strata_model::gguf::{Metadata, Value};

use crate::tensors::{self, Role};
use crate::tokenizer;

/// The width of a head in a gated delta net or an indexer.
pub(crate) const NARROW_HEAD: usize = 128;
/// A random model's blocks each add about half of this to the residual, so an error in one shows in the logits.
const EMBEDDING_RMS: f32 = 2.0;

/// The sizes of a model. Those of parts that its architecture lacks are ignored.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Decides which parts it has.
    pub architecture: Architecture,
    /// Layers, without a draft layer.
    pub layers: usize,
    /// Values in a stream of the residual.
    pub width: usize,
    /// Tokens, at least 532.
    pub vocabulary: usize,
    /// Every so many layers have attention, and the others a gated delta net. In a `llama` all have attention.
    pub attention_interval: usize,
    /// Query heads and key heads in attention.
    pub heads: (usize, usize),
    /// Values in each of those.
    pub head_width: usize,
    /// Key heads and value heads in a gated delta net.
    pub gdn_heads: (usize, usize),
    /// Hidden values of the dense feed-forward or the shared expert.
    pub hidden: usize,
    /// The routed experts.
    pub experts: Experts,
    /// The rank of a hyper-connection.
    pub rank: usize,
    /// The indexer's heads, and the tokens that it selects.
    pub indexer: (usize, usize),
    /// The n-gram table.
    pub table: Table,
}

/// A layer's routed experts.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many a token uses.
    pub active: usize,
    /// Hidden values in each.
    pub hidden: usize,
}

/// An n-gram table.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    /// The layer that reads it.
    pub layer: usize,
    /// An even number, up to 16.
    pub heads: usize,
    /// Nearly the rows of each head.
    pub rows: usize,
    /// Values in a row.
    pub width: usize,
}

impl Table {
    /// The rows of each head, which differ as the real model's primes do.
    pub(crate) fn head_rows(&self) -> Vec<u64> {
        let more = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171];
        more[..self.heads].iter().map(|more| self.rows as u64 + more).collect()
    }
}

impl Shape {
    /// Flash-Next's own sizes.
    pub const FLASH_NEXT: Self = Self {
        architecture: Architecture::Qwen4Exp,
        layers: 48,
        width: 2560,
        vocabulary: 248_320,
        attention_interval: 4,
        heads: (24, 2),
        head_width: 256,
        gdn_heads: (16, 48),
        hidden: 640,
        experts: Experts { count: 512, active: 10, hidden: 640 },
        rank: 320,
        indexer: (4, 2048),
        table: Table { layer: 1, heads: 16, rows: 20_000_000, width: 160 },
    };

    /// Writes a model of random weights. `format` is given each matrix's role and inputs, and chooses its storage type.
    pub fn write_random(&self, path: &Path, mut format: impl FnMut(Role, usize) -> Format) -> strata_model::Result<()> {
        let mut list = tensors::body(self, EMBEDDING_RMS, &mut format);
        if self.is_flash_next() {
            list.push(tensors::table(self, format(Role::Table, self.table.width)));
        }
        let mut metadata = self.metadata(false);
        tokenizer::add(&mut metadata, self.vocabulary);
        tensors::write(path, metadata, &list, |tensor, row, out| tensor.fill(0, row, out))
    }

    pub(crate) fn is_flash_next(&self) -> bool {
        self.architecture == Architecture::Qwen4Exp
    }

    pub(crate) fn is_llama(&self) -> bool {
        self.architecture == Architecture::Llama
    }

    pub(crate) fn has_experts(&self) -> bool {
        matches!(self.architecture, Architecture::Qwen4Exp | Architecture::Qwen35Moe)
    }

    /// Whether a layer has attention, as a draft layer does.
    pub(crate) fn attends(&self, layer: usize) -> bool {
        self.is_llama() || layer == self.layers || (layer + 1).is_multiple_of(self.attention_interval)
    }

    /// The keys that a model and its draft layer share.
    pub(crate) fn metadata(&self, with_draft: bool) -> Metadata {
        let (mut metadata, prefix) = (Metadata::default(), self.architecture.to_string());
        let (blocks, words) = (self.layers + usize::from(with_draft), self.vocabulary - tokenizer::RESERVED);
        metadata.set("general.architecture", prefix.as_str());
        set_all(&mut metadata, &prefix, [("attention.layer_norm_rms_epsilon", 1e-6f32), ("rope.freq_base", 1e7)]);
        let mut sizes = vec![
            ("block_count", blocks),
            ("context_length", 262_144),
            ("embedding_length", self.width),
            ("attention.head_count", self.heads.0),
            ("attention.head_count_kv", self.heads.1),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
        ];
        sizes.extend(with_draft.then_some(("nextn_predict_layers", 1)));
        if !self.is_llama() {
            set_all(&mut metadata, &prefix, [("rope.dimension_sections", vec![11, 11, 10, 0])]);
            sizes.extend([
                ("full_attention_interval", self.attention_interval),
                ("rope.dimension_count", 64),
                ("ssm.conv_kernel", 4),
                ("ssm.state_size", NARROW_HEAD),
                ("ssm.inner_size", self.gdn_heads.1 * NARROW_HEAD),
                ("ssm.group_count", self.gdn_heads.0),
                ("ssm.time_step_rank", self.gdn_heads.1),
            ]);
        }
        if self.has_experts() {
            sizes.extend([
                ("expert_count", self.experts.count),
                ("expert_used_count", self.experts.active),
                ("expert_feed_forward_length", self.experts.hidden),
                ("expert_shared_feed_forward_length", self.hidden),
            ]);
        } else {
            sizes.push(("feed_forward_length", self.hidden));
        }
        if self.is_flash_next() {
            sizes.extend([
                ("attention.indexer.head_count", self.indexer.0),
                ("attention.indexer.key_length", NARROW_HEAD),
                ("attention.indexer.top_k", self.indexer.1),
                ("hyper_connection.count", 4),
                ("hyper_connection.low_rank", self.rank),
                ("ple.ngram_size", 3),
                ("ple.heads_per_ngram", self.table.heads / 2),
                ("ple.conv_kernel", 4),
                ("ple.eos_token_id", words),
                ("ple.image_token_id", words + 12),
                ("embedding_length_per_layer_input", self.table.width),
            ]);
            let ratios = (0..blocks).map(|layer| if self.attends(layer) { 4 } else { 0 }).collect();
            let lists = [("attention.compress_ratios", ratios), ("ple.layers", vec![self.table.layer as i32])];
            set_all(&mut metadata, &prefix, lists);
            let rows = self.table.head_rows();
            let hash = [
                ("ple.layer_multipliers", vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]),
                ("ple.head_offsets", (0..rows.len()).map(|head| rows[..head].iter().sum()).collect()),
                ("ple.head_vocab_sizes", rows),
            ];
            set_all(&mut metadata, &prefix, hash);
        }
        set_all(&mut metadata, &prefix, sizes.into_iter().map(|(key, size)| (key, size as u32)));
        metadata
    }
}

pub(crate) fn set_all<V: Into<Value>>(
    metadata: &mut Metadata,
    prefix: &str,
    pairs: impl IntoIterator<Item = (&'static str, V)>,
) {
    pairs.into_iter().for_each(|(key, value)| metadata.set(format!("{prefix}.{key}"), value));
}
