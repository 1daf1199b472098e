//! The rows of a window, and the sizes of the state that recurrent operations keep for each sequence.

use super::bindings::{CONV_TAPS, GDN_HEAD_WIDTH, GDN_RING_ROWS, Gdn, Ple, ROW_TILE, Row, STREAMS, Window};

impl Window {
    /// Each sequence's rows, with the place of the first in the window. Padding is left out.
    ///
    /// # Safety
    /// The rows must be in host memory.
    pub(crate) unsafe fn runs(&self) -> impl Iterator<Item = (usize, &[Row])> {
        // SAFETY: passed on from the caller.
        let rows = unsafe { std::slice::from_raw_parts(self.rows, self.count as usize) };
        let runs = rows.chunk_by(|row, next| row.state == next.state).scan(0, |next, run| {
            *next += run.len();
            Some((*next - run.len(), run))
        });
        runs.filter(|(_, run)| !run[0].state.is_null())
    }
}

impl Gdn {
    /// Bytes of one layer's state, a multiple of 16: each value head's matrix, then a ring of recent inputs.
    pub fn state_bytes(key_heads: u32, value_heads: u32) -> usize {
        let matrices = value_heads as usize * (GDN_HEAD_WIDTH * GDN_HEAD_WIDTH) as usize * size_of::<f32>();
        matrices + GDN_RING_ROWS as usize * Self::ring_width(key_heads, value_heads) * size_of::<half::f16>()
    }

    /// Values in a row of the ring: `qkv`, `alpha`, `beta` and padding.
    pub(crate) fn ring_width(key_heads: u32, value_heads: u32) -> usize {
        let (key_heads, value_heads) = (key_heads as usize, value_heads as usize);
        ((2 * key_heads + value_heads) * GDN_HEAD_WIDTH as usize + 2 * value_heads).next_multiple_of(8)
    }
}

impl Ple {
    /// Bytes of one layer's state, a multiple of 16: a ring of recent values, each with one scale a stream.
    pub fn state_bytes(width: u32, dilation: u32) -> usize {
        Self::ring_rows(dilation) * (width as usize + STREAMS as usize) * size_of::<f32>()
    }

    /// A run's rows must not overwrite any that its first row's taps read.
    pub(crate) fn ring_rows(dilation: u32) -> usize {
        (CONV_TAPS as usize - 1) * dilation as usize + ROW_TILE as usize
    }
}
