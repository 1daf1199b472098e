//! A prompt chunk's operations, and the memory that they need.

use std::ops::Range;

use strata_kernels::Device;
use strata_kernels::ops::{Row, RowKind};

use super::op_list::OpList;
use super::program::{Addresses, PLANNED, Program};
use super::recorder::Recorder;
use super::workspace::{Frame, MAX_ROWS};
use crate::runner::sequences::pages::PageSwap;

/// The table of a chunk holds its rows, and then each row's next token. Offsets are into the chunk's own memory.
pub(crate) struct Chunk {
    pub frame: Frame,
    /// Up to the first use of n-gram rows.
    pub opening: OpList,
    pub body: OpList,
    /// Each makes the logits of this many further rows.
    pub heads: Vec<(usize, OpList)>,
    pub draft_cache: OpList,
    pub scratch: Range<usize>,
    /// Room for a [`PageSwap`], which ends the chunk's memory.
    pub page_swap: Range<usize>,
}

/// All that a chunk's operations depend on, but for where they work.
#[derive(Clone, Copy)]
pub(crate) struct ChunkShape {
    pub rows: usize,
    /// The sequence's length after it.
    pub end: usize,
    pub wants_logits: bool,
}

/// The next length to try for a chunk that does not fit. Kernels waste least on round numbers of rows.
pub(crate) fn shorter(rows: usize) -> usize {
    let step = (rows.next_power_of_two() / 32).max(1);
    (rows - 1) / step * step
}

impl Chunk {
    pub fn record(
        program: &Program,
        addresses: &Addresses,
        device: &Device,
        shape: ChunkShape,
        memory: *mut u8,
    ) -> Self {
        let ChunkShape { rows, end, wants_logits } = shape;
        let frame = program.chunk_frame(rows);
        let mut recorder = Recorder::new(program, addresses, (memory, frame), RowKind::Prompt, rows, end);
        recorder.opening();
        let opening = recorder.take();
        recorder.body();
        let head_input = (wants_logits || recorder.draft_follows_final_norm()).then(|| recorder.head_input());
        let body = recorder.take();
        let mut heads = Vec::new();
        if let Some(input) = head_input.filter(|_| wants_logits) {
            for first in (0..rows).step_by(MAX_ROWS) {
                let rows = first..rows.min(first + MAX_ROWS);
                recorder.head(input, rows.clone());
                heads.push((rows.len(), recorder.take()));
            }
        }
        recorder.draft_cache(addresses.in_workspace(program.workspace.table + rows * size_of::<Row>()));
        let draft_cache = recorder.take();

        // Pictures' rows wait among the temporaries until the embedding has read them.
        let temporaries = recorder.peak.max(rows * program.model.width * size_of::<f32>());
        let start = (frame.temporaries + temporaries).next_multiple_of(256);
        let lists = [&opening, &body, &draft_cache].into_iter().chain(heads.iter().map(|(_, head)| head));
        let scratch = lists.map(|list| device.scratch_bytes(&list.ops)).max().unwrap_or(0);
        let scratch = start..start + scratch.next_multiple_of(256);
        let page_swap = scratch.end..scratch.end + PageSwap::bytes(&program.layout, end - rows..end);
        Self { frame, opening, body, heads, draft_cache, scratch, page_swap }
    }

    /// The memory that a chunk needs, a multiple of 256 bytes.
    pub fn bytes(program: &Program, device: &Device, shape: ChunkShape) -> usize {
        Self::record(program, &Addresses::planned(), device, shape, PLANNED).page_swap.end
    }
}
