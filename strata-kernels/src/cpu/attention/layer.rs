//! Reads an operation's inputs and finds its entries in the KV cache.

use std::slice;

use super::head::{self, Rotation};
use crate::ops::{Activation, Attention, PAGE_TOKENS, Row};

/// An operation whose pointers `run`'s caller has vouched for. Only `run` makes one.
pub(super) struct Layer<'a> {
    pub(super) op: &'a Attention,
    pub(super) rows: &'a [Row],
    pub(super) width: usize,
}

// SAFETY: parallel tasks write only their own row's output and cache entries, and nothing reads those meanwhile.
unsafe impl Sync for Layer<'_> {}

impl Layer<'_> {
    /// The `index`th group of `width` values in one of the operation's inputs.
    pub(super) fn input(&self, from: *const Activation, index: usize, width: usize) -> &[f32] {
        // SAFETY: callers stay within the window's rows and the operation's heads.
        unsafe { slice::from_raw_parts(from.cast::<f32>().add(index * width), width) }
    }

    /// Normalises a head, if there are weights for it, and rotates it.
    pub(super) fn prepare(&self, values: &[f32], norm: *const f32, rotation: &Rotation) -> Vec<f32> {
        let mut values = values.to_vec();
        if !norm.is_null() {
            // SAFETY: a norm has a weight for each value of its head.
            let weights = unsafe { slice::from_raw_parts(norm, values.len()) };
            head::normalise(&mut values, weights, self.op.epsilon);
        }
        rotation.apply(&mut values);
        values
    }

    pub(super) fn rotation(&self, position: [u32; 3]) -> Rotation {
        let rope = &self.op.rope;
        // SAFETY: there is a frequency for each pair.
        Rotation::new(unsafe { slice::from_raw_parts(rope.frequencies, rope.pairs as usize) }, rope.gain, position)
    }

    /// A token's key and value.
    pub(super) fn cache_entry(&self, row: &Row, kv_head: usize, token: u32) -> *mut [u8] {
        let entry = kv_head * PAGE_TOKENS as usize + (token % PAGE_TOKENS) as usize;
        let bytes = 2 * self.op.cache.head_bytes(self.width);
        // SAFETY: the page table covers every token up to the run's last.
        let page = unsafe { (*row.pages.add((token / PAGE_TOKENS) as usize)).keys_values };
        std::ptr::slice_from_raw_parts_mut(page.wrapping_add(self.op.page_offset).wrapping_add(entry * bytes), bytes)
    }
}
