//! The sizes of attention's cache and state. They are the same on both devices, though each orders the bytes its own way.

use std::str::FromStr;

use super::bindings::{
    Attention, BLOCK_TOKENS, CACHE_SCALE_BYTES, CacheFormat, INDEXER_WIDTH, Indexer, MAX_BUDGET_BLOCKS,
    MAX_INDEXER_HEADS, MAX_SPARSE_DEPTH, PAGE_TOKENS, RECENT_KEYS, RecentKey,
};

const F16_BYTES: usize = 2;

impl CacheFormat {
    /// The size of one token's key or value.
    pub(crate) fn head_bytes(self, width: usize) -> usize {
        match self {
            Self::F16 => width * F16_BYTES,
            Self::Int8 => width + CACHE_SCALE_BYTES as usize,
        }
    }
}

#[expect(clippy::derivable_impls, reason = "the type is generated")]
impl Default for CacheFormat {
    fn default() -> Self {
        Self::F16
    }
}

impl FromStr for CacheFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f16" => Ok(Self::F16),
            "int8" => Ok(Self::Int8),
            _ => Err("expected f16 or int8"),
        }
    }
}

impl Attention {
    /// One layer's share of [`Page::keys_values`](super::Page). Layers start on multiples of 256 bytes.
    pub fn page_bytes(kv_heads: u32, head_width: u32, cache: CacheFormat) -> usize {
        PAGE_TOKENS as usize * kv_heads as usize * 2 * cache.head_bytes(head_width as usize)
    }

    /// Whether the kernels take these sizes, or else what they need. `indexer_heads` is zero for dense attention.
    pub fn check_sizes(head_width: u32, rope_pairs: u32, indexer_heads: u32) -> Result<(), String> {
        let narrowest = if indexer_heads > 0 { head_width.min(INDEXER_WIDTH) } else { head_width };
        if ![64, 128, 256].contains(&head_width) {
            Err(format!("attention heads are {head_width} wide, and only 64, 128 and 256 are supported"))
        } else if !rope_pairs.is_multiple_of(8) || rope_pairs > narrowest / 2 {
            Err(format!("RoPE turns {rope_pairs} pairs, which must be a multiple of 8 up to {}", narrowest / 2))
        } else if indexer_heads > MAX_INDEXER_HEADS {
            Err(format!("the indexer has {indexer_heads} heads, and at most {MAX_INDEXER_HEADS} are supported"))
        } else {
            Ok(())
        }
    }
}

impl Indexer {
    /// One layer's share of [`Page::pooled_keys`](super::Page). Layers start on multiples of 256 bytes.
    pub const PAGE_BYTES: usize = (PAGE_TOKENS / BLOCK_TOKENS * INDEXER_WIDTH) as usize * F16_BYTES;
    /// One layer's share of [`Row::state`](super::Row). It starts on a multiple of 16 bytes.
    pub const STATE_BYTES: usize = RECENT_KEYS as usize * size_of::<RecentKey>();

    /// Whether the kernels can choose that many blocks from that long a context, or else what they need.
    pub fn check_reach(budget_blocks: usize, context: usize) -> Result<(), String> {
        if !(1..=MAX_BUDGET_BLOCKS as usize).contains(&budget_blocks) {
            Err(format!("the indexer chooses {budget_blocks} blocks, and only 1 to {MAX_BUDGET_BLOCKS} are supported"))
        } else if context > MAX_SPARSE_DEPTH as usize {
            Err(format!("sparse attention reaches {MAX_SPARSE_DEPTH} tokens, not {context}: ask for a shorter context"))
        } else {
            Ok(())
        }
    }
}
