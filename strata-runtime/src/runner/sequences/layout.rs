//! Where each layer keeps its part of a sequence: in the state, of which a sequence has one, and in each page.

use strata_kernels::ops::{Attention, CacheFormat, Gdn, Indexer, PAGE_TOKENS, Page, Ple, ROW_TILE};
use strata_model::Model;
use strata_model::layers::Mixer;

use crate::runner::error::{Result, RunnerError};

const ALIGNMENT: usize = 256;

/// A sequence's *header* holds its state, then its tokens for penalties, then its page table. Each shard has its own.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    /// The draft layer's come last.
    pub layers: Vec<Offsets>,
    pub state_bytes: usize,
    /// What a header holds for each token, which is nothing in a shard that does not sample.
    token_bytes: usize,
    /// A page's keys and values, which its pooled keys follow.
    pub keys_values_bytes: usize,
    pub pooled_bytes: usize,
    /// The most that one layer has of a page's keys and values.
    pub layer_page_bytes: usize,
    pub cache: CacheFormat,
    /// How many of a sequence's pages keep their keys and values on the device.
    pub resident_pages: usize,
    has_dense_attention: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Offsets {
    pub ple_state: usize,
    pub mixer_state: usize,
    pub keys_values: usize,
    pub pooled_keys: usize,
}

impl Layout {
    pub fn new(model: &Model, context: usize, cache: CacheFormat) -> Result<Self> {
        let take = |end: &mut usize, bytes: usize| std::mem::replace(end, (*end + bytes).next_multiple_of(ALIGNMENT));
        let token_bytes = if model.is_last_part() { size_of::<u32>() } else { 0 };
        let mut layout = Self { cache, token_bytes, resident_pages: usize::MAX, ..Self::default() };
        for layer in model.all_layers() {
            let mut offsets = Offsets::default();
            if let Some(ple) = &layer.ple {
                let bytes = Ple::state_bytes(model.width as u32, ple.dilation as u32);
                offsets.ple_state = take(&mut layout.state_bytes, bytes);
            }
            match &layer.mixer {
                Mixer::Gdn(gdn) => {
                    let bytes = Gdn::state_bytes(gdn.key_heads as u32, gdn.value_heads as u32);
                    offsets.mixer_state = take(&mut layout.state_bytes, bytes);
                }
                Mixer::Attention(attention) => {
                    let indexer_heads = attention.indexer.as_ref().map_or(0, |indexer| indexer.heads);
                    Attention::check_sizes(attention.head_width as u32, model.rope.pairs as u32, indexer_heads as u32)
                        .map_err(|size| RunnerError::Unsupported(size.to_string()))?;
                    let bytes = Attention::page_bytes(attention.kv_heads as u32, attention.head_width as u32, cache);
                    offsets.keys_values = take(&mut layout.keys_values_bytes, bytes);
                    layout.layer_page_bytes = layout.layer_page_bytes.max(bytes.next_multiple_of(ALIGNMENT));
                    layout.has_dense_attention |= attention.indexer.is_none();
                    if let Some(indexer) = &attention.indexer {
                        Indexer::check_reach(indexer.budget_blocks, context)
                            .map_err(|size| RunnerError::Unsupported(size.to_string()))?;
                        offsets.mixer_state = take(&mut layout.state_bytes, Indexer::STATE_BYTES);
                        offsets.pooled_keys = take(&mut layout.pooled_bytes, Indexer::PAGE_BYTES);
                    }
                }
            }
            layout.layers.push(offsets);
        }
        Ok(layout)
    }

    /// Memory is handed out in multiples of this, so it is not tiny even in a model without attention.
    pub fn page_bytes(&self) -> usize {
        (self.keys_values_bytes + self.pooled_bytes).max(64 << 10)
    }

    /// The start of a header that a sequence of this length has used, its page table apart.
    pub fn used_header_bytes(&self, tokens: usize) -> usize {
        self.state_bytes + tokens * self.token_bytes
    }

    pub fn page_table_offset(&self, context: usize) -> usize {
        self.used_header_bytes(context + ROW_TILE as usize).next_multiple_of(ALIGNMENT)
    }

    /// A header's size, in pages.
    pub fn header_pages(&self, context: usize) -> usize {
        (self.page_table_offset(context) + pages_for(context) * size_of::<Page>()).div_ceil(self.page_bytes())
    }

    /// Sends the keys and values of later pages to RAM, unless a layer would read them all for every token.
    pub fn offload_after(&mut self, pages: usize) {
        if !self.has_dense_attention && self.pooled_bytes > 0 {
            self.resident_pages = pages;
        }
    }

    pub fn offloaded_pages(&self, tokens: usize) -> usize {
        pages_for(tokens).saturating_sub(self.resident_pages)
    }

    /// The offloaded pages whose pooled keys take the device memory of one resident page.
    pub fn offloaded_pages_a_block(&self) -> usize {
        (self.page_bytes() / self.pooled_bytes.max(1)).min(u64::BITS as usize)
    }

    /// The device memory of a sequence's pages, in resident pages.
    pub fn device_pages(&self, tokens: usize) -> usize {
        pages_for(tokens).min(self.resident_pages)
            + self.offloaded_pages(tokens).div_ceil(self.offloaded_pages_a_block())
    }

    /// The device memory of a sequence that fills its context.
    pub fn sequence_bytes(&self, context: usize) -> usize {
        (self.header_pages(context) + self.device_pages(context)) * self.page_bytes()
    }
}

pub(crate) fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS as usize)
}
