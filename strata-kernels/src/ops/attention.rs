//! The sizes of attention's cache and state. They are the same on both devices, though each orders the bytes its own way.

use std::str::FromStr;

use super::bindings::{
    Attention, BLOCK_TOKENS, CACHE_SCALE_BYTES, CacheFormat, INDEXER_WIDTH, Indexer, PAGE_TOKENS, RECENT_KEYS,
    RecentKey,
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

/// A name that belongs to no [`CacheFormat`].
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("expected f16 or int8")]
pub struct UnknownCacheFormat;

impl FromStr for CacheFormat {
    type Err = UnknownCacheFormat;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f16" => Ok(Self::F16),
            "int8" => Ok(Self::Int8),
            _ => Err(UnknownCacheFormat),
        }
    }
}

impl Attention {
    /// One layer's share of [`Page::keys_values`](super::Page). Layers start on multiples of 256 bytes.
    pub fn page_bytes(kv_heads: u32, head_width: u32, cache: CacheFormat) -> usize {
        PAGE_TOKENS as usize * kv_heads as usize * 2 * cache.head_bytes(head_width as usize)
    }
}

impl Indexer {
    /// One layer's share of [`Page::pooled_keys`](super::Page). Layers start on multiples of 256 bytes.
    pub const PAGE_BYTES: usize = (PAGE_TOKENS / BLOCK_TOKENS * INDEXER_WIDTH) as usize * F16_BYTES;
    /// One layer's share of [`Row::state`](super::Row). It starts on a multiple of 16 bytes.
    pub const STATE_BYTES: usize = RECENT_KEYS as usize * size_of::<RecentKey>();
}
