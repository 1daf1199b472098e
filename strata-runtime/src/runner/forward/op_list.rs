//! What the recorders write.

use strata_kernels::Op;
use strata_kernels::ops::{Activation, Part, Project, Residual, RowKind};

/// Operations in order, each with the name that the profiler gives it.
#[derive(Default)]
pub(crate) struct OpList {
    pub ops: Vec<Op>,
    pub labels: Vec<&'static str>,
}

impl OpList {
    pub fn push(&mut self, label: &'static str, op: impl Into<Op>) {
        self.ops.push(op.into());
        self.labels.push(label);
    }

    /// Cuts the list after each layer, and so just after any routed experts. `rest` starts the first layer, and is
    /// left with what follows the last.
    pub fn into_layers(self, rest: &mut Self) -> Vec<Self> {
        let mut layers = Vec::new();
        for (op, label) in self.ops.into_iter().zip(self.labels) {
            rest.push(label, op);
            if matches!(label, "experts" | "ffn.out") {
                layers.push(std::mem::take(rest));
            }
        }
        layers
    }

    /// Multiplies the same rows by each of `parts`.
    pub fn project(
        &mut self,
        label: &'static str,
        kind: RowKind,
        rows: u32,
        input: *const Activation,
        parts: &[Part],
        residual: Residual,
    ) {
        let mut op = Project { kind, rows, input, part_count: parts.len() as u32, residual, ..Project::default() };
        op.parts[..parts.len()].copy_from_slice(parts);
        self.push(label, op);
    }
}
