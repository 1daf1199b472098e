//! What the kernels assume of an operation's sizes. Launchers divide by them and index arrays with them, even in a dry
//! run, so no operation reaches either device unchecked.
//!
//! Pointers are not checked: a plan has none yet, and whoever runs an operation vouches for them.

use std::ops::RangeInclusive;

use super::bindings::*;
use crate::matmul::ExpertShape;
use crate::pack;

// These three are far above any model's sizes, and keep the launchers' sums within 32 bits.
const MOST_INPUTS: usize = 1 << 20;
const MOST_OUTPUTS: usize = 1 << 24;
const MOST_ROWS: usize = 1 << 20;
const MOST_HEADS: usize = 1 << 10;

/// A size that the kernels cannot take.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum InvalidSize {
    #[error("{what} is {value}, and only {} to {} is supported", .allowed.start(), .allowed.end())]
    OutOfRange { what: &'static str, value: usize, allowed: RangeInclusive<usize> },
    #[error("{what} is {value}, and only multiples of {unit} are supported")]
    NotAMultiple { what: &'static str, value: usize, unit: usize },
    #[error("{what} is {value}, and only {allowed:?} are supported")]
    NotListed { what: &'static str, value: usize, allowed: &'static [u32] },
    #[error("{what} is {value}, where the other sizes call for {expected}")]
    Mismatch { what: &'static str, value: usize, expected: usize },
}

type Checked = Result<(), InvalidSize>;

fn within(what: &'static str, value: impl TryInto<usize>, allowed: RangeInclusive<usize>) -> Checked {
    let value = value.try_into().unwrap_or(usize::MAX);
    if allowed.contains(&value) { Ok(()) } else { Err(InvalidSize::OutOfRange { what, value, allowed }) }
}

fn multiple(what: &'static str, value: usize, unit: usize) -> Checked {
    if value.is_multiple_of(unit) { Ok(()) } else { Err(InvalidSize::NotAMultiple { what, value, unit }) }
}

fn equal(what: &'static str, value: u32, expected: u32) -> Checked {
    let (value, expected) = (value as usize, expected as usize);
    if value == expected { Ok(()) } else { Err(InvalidSize::Mismatch { what, value, expected }) }
}

fn width(what: &'static str, value: u32) -> Checked {
    within(what, value, 8..=MOST_INPUTS)?;
    multiple(what, value as usize, 8)
}

fn rows(count: u32) -> Checked {
    within("the number of rows", count, 0..=MOST_ROWS)
}

fn window(window: &Window) -> Checked {
    match window.kind {
        RowKind::Prompt => rows(window.count),
        RowKind::Generated => within("the number of generated rows", window.count, 0..=MAX_GENERATED_ROWS as usize),
    }
}

fn streams(count: u32) -> Checked {
    within("the number of residual streams", count, 1..=STREAMS as usize)
}

/// Each of `shared` heads serves the same number of `heads`.
fn grouped_heads(heads: u32, shared: u32) -> Checked {
    within("the number of heads", heads, 1..=MOST_HEADS)?;
    within("the number of key heads", shared, 1..=MOST_HEADS)?;
    multiple("the number of heads", heads as usize, shared as usize)
}

fn grid(grid: PatchGrid) -> Checked {
    for side in [grid.rows, grid.columns] {
        within("a picture's side in patches", side, 2..=MOST_ROWS)?;
        multiple("a picture's side in patches", side as usize, 2)?;
    }
    within("the number of patches", grid.count(), 4..=MOST_ROWS)
}

fn matrix(matrix: &Matrix) -> Checked {
    width("a matrix's number of inputs", matrix.inputs)?;
    multiple("a matrix's number of inputs", matrix.inputs as usize, matrix.format.block_weights())?;
    within("a matrix's number of outputs", matrix.outputs, 1..=MOST_OUTPUTS)?;
    equal("a strip's size", matrix.strip_bytes, pack::strip_bytes(matrix.format, matrix.inputs as usize) as u32)
}

fn shaped(given: &Matrix, inputs: u32, outputs: u32) -> Checked {
    matrix(given)?;
    equal("a matrix's number of inputs", given.inputs, inputs)?;
    equal("a matrix's number of outputs", given.outputs, outputs)
}

/// Whether `active` of `count` experts can be chosen.
pub(crate) fn check_routing(count: usize, active: usize) -> Checked {
    within("the number of experts", count, 1..=MAX_EXPERTS as usize)?;
    within("the number of active experts", active, 1..=count.min(MAX_ACTIVE_EXPERTS as usize))
}

/// Whether an expert of these sizes can have this gate, up and down.
pub(crate) fn check_expert(width: usize, hidden: usize, matrices: [ExpertMatrix; 3]) -> Checked {
    within("an expert's larger width", width.max(hidden), 0..=MOST_INPUTS)?;
    let sizes = [(width, hidden), (width, hidden), (hidden, width)];
    for (ExpertMatrix { offset, format, strip_bytes }, (inputs, outputs)) in matrices.into_iter().zip(sizes) {
        multiple("a matrix's offset in its blob", offset as usize, 16)?;
        matrix(&Matrix { format, strip_bytes, inputs: inputs as u32, outputs: outputs as u32, ..Matrix::default() })?;
    }
    Ok(())
}

impl Attention {
    /// Whether the kernels take these sizes. `indexer_heads` is zero for dense attention.
    pub fn check_sizes(head_width: u32, rope_pairs: u32, indexer_heads: u32) -> Result<(), InvalidSize> {
        let allowed = &[64, 128, 256];
        if !allowed.contains(&head_width) {
            return Err(InvalidSize::NotListed { what: "the width of a head", value: head_width as usize, allowed });
        }
        let narrowest = if indexer_heads > 0 { head_width.min(INDEXER_WIDTH) } else { head_width };
        within("the number of pairs that RoPE turns", rope_pairs, 0..=narrowest as usize / 2)?;
        multiple("the number of pairs that RoPE turns", rope_pairs as usize, 8)?;
        within("the number of the indexer's heads", indexer_heads, 0..=MAX_INDEXER_HEADS as usize)
    }
}

impl Indexer {
    /// Whether the kernels can choose that many blocks from that long a context.
    pub fn check_reach(budget_blocks: usize, context: usize) -> Result<(), InvalidSize> {
        within("the number of blocks that the indexer chooses", budget_blocks, 1..=MAX_BUDGET_BLOCKS as usize)?;
        within("the context of sparse attention", context, 0..=MAX_SPARSE_DEPTH as usize)
    }
}

pub(super) trait Check {
    fn check(&self) -> Checked;
}

impl Check for Advance {
    fn check(&self) -> Checked {
        rows(self.count)
    }
}

impl Check for Attention {
    fn check(&self) -> Checked {
        let Window { count, kind, depth, .. } = self.window;
        window(&self.window)?;
        grouped_heads(self.heads, self.kv_heads)?;
        Self::check_sizes(self.head_width, self.rope.pairs, self.indexer.heads)?;
        let least = if kind == RowKind::Prompt { count as usize } else { 0 };
        within("the window's depth", depth, least..=i32::MAX as usize)?;
        match self.indexer.heads {
            0 => Ok(()),
            _ => Indexer::check_reach(self.indexer.budget_blocks as usize, depth as usize),
        }
    }
}

impl Check for Embed {
    fn check(&self) -> Checked {
        rows(self.window.count)?;
        streams(self.stream_count)?;
        matrix(&self.table)
    }
}

impl Check for Experts {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        streams(self.residual.stream_count)?;
        check_routing(self.count as usize, self.active as usize)?;
        check_expert(self.width as usize, self.hidden as usize, [self.gate, self.up, self.down])?;
        if !self.tiers.host_outputs.is_null() {
            let is_asked = self.kind == RowKind::Generated && !self.tiers.mailbox.is_null();
            let has_places = self.kind == RowKind::Prompt && !self.tiers.host_places.is_null();
            let shape = ExpertShape::from(self);
            let can_share = is_asked && shape.is_quantised() || has_places && shape.shares_prompts();
            within("the number of rows that the host shares in", self.rows, 0..=if can_share { MOST_ROWS } else { 0 })?;
        }
        let hidden = self.shared_down.inputs;
        shaped(&self.shared_down, hidden, self.width)?;
        shaped(&self.shared_gate, self.width, hidden)?;
        shaped(&self.shared_up, self.width, hidden)
    }
}

impl Check for Gdn {
    fn check(&self) -> Checked {
        window(&self.window)?;
        grouped_heads(self.value_heads, self.key_heads)
    }
}

impl Check for Gelu {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        width("the width", self.width)
    }
}

impl Check for LayerNorm {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        width("the width", self.width)
    }
}

impl Check for Mix {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        matrix(&self.down)?;
        multiple("the width of all streams", self.down.inputs as usize, 8 * STREAMS as usize)?;
        shaped(&self.up, self.down.outputs, self.down.inputs)?;
        if self.inject.outputs == 0 { Ok(()) } else { shaped(&self.inject, self.down.inputs, STREAMS) }
    }
}

impl Check for Norm {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        width("the width", self.width)
    }
}

impl Check for PatchAttention {
    fn check(&self) -> Checked {
        grid(self.grid)?;
        grouped_heads(self.heads, 1)?;
        width("the width of a head", self.head_width)?;
        within("the width of a head", self.head_width, 8..=MAX_PATCH_HEAD_WIDTH as usize)
    }
}

impl Check for Patches {
    fn check(&self) -> Checked {
        grid(self.grid)?;
        within("a patch's side in pixels", self.side, 1..=256)?;
        within("the side of the square of positions", self.position_side, 1..=MOST_HEADS)?;
        width("the width", self.width)
    }
}

impl Check for Pick {
    fn check(&self) -> Checked {
        window(&Window { kind: RowKind::Generated, ..self.window })?;
        rows(self.count)?;
        width("the width", self.width)
    }
}

impl Check for Place {
    fn check(&self) -> Checked {
        within("the number of rows", self.rows, 0..=MAX_PLACED_ROWS as usize)?;
        check_routing(self.count as usize, self.active as usize)?;
        multiple("the width", self.width as usize, 8)?;
        multiple("a blob's size", self.blob_bytes as usize, 16)
    }
}

impl Check for Route {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        multiple("the width", self.width as usize, 8)?;
        check_routing(self.count as usize, self.active as usize)
    }
}

impl Check for Ple {
    fn check(&self) -> Checked {
        window(&self.window)?;
        within("the dilation", self.dilation, 1..=MOST_ROWS)?;
        width("the width", self.width)
    }
}

impl Check for Project {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        within("the number of matrices", self.part_count, 1..=MAX_PARTS as usize)?;
        let parts = &self.parts[..self.part_count as usize];
        for Part { weights, sink, .. } in parts {
            shaped(weights, parts[0].weights.inputs, weights.outputs)?;
            if *sink == Sink::Residual {
                width("the residual's width", weights.outputs)?;
                streams(self.residual.stream_count)?;
            }
        }
        let adding = parts.iter().filter(|part| part.sink == Sink::Residual).count();
        within("the number of products added to the residual", adding, 0..=1)
    }
}

impl Check for Refine {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        matrix(&self.weights)?;
        within("the number of groups", self.groups, 1..=self.weights.outputs.div_ceil(STRIP_ROWS) as usize)
    }
}

impl Check for Sample {
    fn check(&self) -> Checked {
        rows(self.rows)?;
        within("the number of logits", self.width, 1..=MOST_OUTPUTS)?;
        within("the vocabulary", self.vocabulary, 1..=self.width as usize)
    }
}

impl Check for Swiglu {
    fn check(&self) -> Checked {
        within("the number of values", self.count, 0..=MOST_ROWS * MOST_INPUTS)?;
        multiple("the number of values", self.count, 8)
    }
}
