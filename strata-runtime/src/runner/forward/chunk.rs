//! A prompt chunk's operations, and the memory that they need.

use std::ops::Range;

use strata_kernels::Device;
use strata_kernels::ops::{Row, RowKind};

use super::op_list::OpList;
use super::program::{Addresses, PLANNED, Program};
use super::recorder::Recorder;
use super::workspace::{Frame, LEAST_WINDOW_ROWS};
use crate::runner::sequences::pages::PageSwap;

/// Offsets are into the chunk's own memory, so generated windows may run between its layers.
pub(crate) struct Chunk {
    pub frame: Frame,
    /// Its rows, and then each row's next token.
    pub table: Range<usize>,
    /// The first also embeds the rows.
    pub layers: Vec<OpList>,
    /// How many of them come before the first use of n-gram rows.
    pub opening_layers: usize,
    /// Makes the head's input, if anything needs that.
    pub closing: OpList,
    /// Each makes the logits of this many further rows.
    pub heads: Vec<(usize, OpList)>,
    pub draft_cache: OpList,
    pub scratch: Range<usize>,
    /// Room for a [`PageSwap`], which ends the chunk's memory.
    pub page_swap: Range<usize>,
}

/// One sequence's rows in a chunk.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub rows: usize,
    /// The sequence's length after them.
    pub end: usize,
}

/// All that the operations of a chunk of one sequence depend on, but for where they work.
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

impl Span {
    /// The memory for swapping its offloaded pages in, which is none if that would not pay.
    pub fn swap_bytes(self, program: &Program) -> usize {
        PageSwap::bytes(&program.layout, self.end - self.rows..self.end)
    }
}

impl Chunk {
    /// `spans` are not empty, and only a lone one can have its pages swapped.
    pub fn record(
        program: &Program,
        addresses: &Addresses,
        device: &Device,
        (spans, wants_logits): (&[Span], bool),
        memory: *mut u8,
    ) -> Self {
        let (rows, depth) = spans.iter().fold((0, 0), |(rows, depth), span| (rows + span.rows, span.end.max(depth)));
        let table = 0..(rows * (size_of::<Row>() + size_of::<u32>())).next_multiple_of(256);
        let frame = Frame::new(&program.model, table.end, rows, program.activation_bytes);
        let mut recorder = Recorder::new(program, addresses, (memory, frame), RowKind::Prompt, rows, depth)
            .for_spans(memory.cast(), spans);
        let mut closing = OpList::default();
        recorder.opening();
        let mut layers = recorder.take().into_layers(&mut closing);
        let opening_layers = layers.len();
        recorder.body();
        let head_input = (wants_logits && program.model.is_last_part() || recorder.draft_follows_final_norm())
            .then(|| recorder.head_input());
        layers.extend(recorder.take().into_layers(&mut closing));
        let mut heads = Vec::new();
        if let Some(input) = head_input.filter(|_| wants_logits) {
            for first in (0..rows).step_by(LEAST_WINDOW_ROWS) {
                let rows = first..rows.min(first + LEAST_WINDOW_ROWS);
                recorder.head(input, rows.clone());
                heads.push((rows.len(), recorder.take()));
            }
        }
        recorder.draft_cache(memory.wrapping_add(rows * size_of::<Row>()).cast());
        let draft_cache = recorder.take();

        // Pictures' rows wait among the temporaries until the embedding has read them.
        let temporaries = recorder.peak.max(rows * program.model.width * size_of::<f32>());
        let start = (frame.temporaries + temporaries).next_multiple_of(256);
        let lists = layers.iter().chain([&closing, &draft_cache]).chain(heads.iter().map(|(_, head)| head));
        let scratch = lists.map(|list| device.scratch_bytes(&list.ops)).max().unwrap_or(0);
        let scratch = start..start + scratch.next_multiple_of(256);
        let page_swap = scratch.end..scratch.end + if let [span] = spans { span.swap_bytes(program) } else { 0 };
        Self { frame, table, layers, opening_layers, closing, heads, draft_cache, scratch, page_swap }
    }

    /// The memory that a chunk needs, a multiple of 256 bytes.
    pub fn bytes(program: &Program, device: &Device, shape: ChunkShape) -> usize {
        let ChunkShape { rows, end, wants_logits } = shape;
        Self::bytes_of_spans(program, device, (&[Span { rows, end }], wants_logits))
    }

    /// The same for any number of sequences.
    pub fn bytes_of_spans(program: &Program, device: &Device, shape: (&[Span], bool)) -> usize {
        Self::record(program, &Addresses::planned(), device, shape, PLANNED).page_swap.end
    }
}
