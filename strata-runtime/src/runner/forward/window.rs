//! A generated window's operations, in the segments that become CUDA graphs, and the memory that they need.

use strata_kernels::Device;
use strata_kernels::ops::{ROW_TILE, RowKind};

use super::op_list::OpList;
use super::program::{Addresses, Program};
use super::recorder::Recorder;
use super::workspace::LEAST_WINDOW_ROWS;

/// A part of a generated window that is recorded once and replayed. Its counts are [`padded`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Segment {
    /// Up to the first use of n-gram rows.
    Opening { rows: usize },
    /// The rest of the layers and, in the last part of a model, the logits.
    Body { rows: usize },
    /// Apart from the body, so that the host can make masks while that runs.
    Sample { rows: usize },
    /// Fills the draft layer's KV cache, and starts a chain of drafts for each of `runs`.
    DraftCache { rows: usize, runs: usize },
    /// Drafts one more token for each run.
    Draft { runs: usize },
}

/// Beyond one tile, kernels work on whole tiles of rows, so one recording serves all counts that fill the same tiles.
/// The widest windows go in pairs of tiles, since each recording takes time and memory.
pub(crate) fn padded(rows: usize) -> usize {
    let tile = ROW_TILE as usize;
    if rows <= tile { rows } else { rows.next_multiple_of(if rows <= LEAST_WINDOW_ROWS { tile } else { 2 * tile }) }
}

impl Segment {
    /// The segments of a window, in order.
    pub fn all(rows: usize, runs: usize, draft_depth: usize) -> [Self; 5] {
        let (rows, runs) = (padded(rows), padded(runs));
        let draft_cache = Self::DraftCache { rows, runs: if draft_depth > 0 { runs } else { 0 } };
        [Self::Opening { rows }, Self::Body { rows }, Self::Sample { rows }, draft_cache, Self::Draft { runs }]
    }

    pub fn record(self, program: &Program, addresses: &Addresses) -> OpList {
        self.recorder(program, addresses).take()
    }

    fn recorder<'a>(self, program: &'a Program, addresses: &'a Addresses) -> Recorder<'a> {
        let (Self::Opening { rows }
        | Self::Body { rows }
        | Self::Sample { rows }
        | Self::DraftCache { rows, .. }
        | Self::Draft { runs: rows }) = self;
        let frame = (addresses.workspace, program.workspace.frame);
        let mut recorder = Recorder::new(program, addresses, frame, RowKind::Generated, rows, program.context);
        match (self, &program.model.draft) {
            (Self::Opening { .. }, _) => recorder.opening(),
            (Self::Body { .. }, _) if !program.model.is_last_part() => recorder.body(),
            (Self::Sample { .. }, _) if !program.model.is_last_part() => {}
            (Self::Body { .. }, _) => {
                recorder.body();
                let input = recorder.head_input();
                recorder.head(input, 0..rows);
            }
            (Self::Sample { .. }, _) => recorder.sample(),
            (Self::DraftCache { runs, .. }, Some(_)) => {
                if runs > 0 {
                    recorder.pick(runs);
                }
                recorder.draft_cache(addresses.in_workspace(program.workspace.samples));
            }
            (Self::Draft { .. }, Some(draft)) => recorder.draft_step(draft),
            (Self::DraftCache { .. } | Self::Draft { .. }, None) => {}
        }
        recorder
    }
}

/// The device memory that serves every generated window.
#[derive(Clone, Copy, Default)]
pub(crate) struct WorkspaceSize {
    /// To the end of the temporaries.
    pub memory: usize,
    pub scratch: usize,
}

impl WorkspaceSize {
    pub fn measure(program: &Program, device: &Device) -> Self {
        let (addresses, mut size) = (Addresses::planned(), Self::default());
        let recorded = (1..=program.workspace.window_rows).filter(|&rows| padded(rows) == rows);
        for segment in recorded.flat_map(|rows| Segment::all(rows, rows, 1)) {
            let mut recorder = segment.recorder(program, &addresses);
            size.memory = size.memory.max(program.workspace.frame.temporaries + recorder.peak);
            size.scratch = size.scratch.max(device.scratch_bytes(&recorder.take().ops));
        }
        size
    }

    pub fn bytes(self) -> usize {
        self.memory + self.scratch
    }
}
