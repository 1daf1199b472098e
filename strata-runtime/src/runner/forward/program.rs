//! A model and the places of its parts, which is all that recording a window needs.

use strata_kernels::Device;
use strata_model::Model;

use crate::runner::error::Result;
use crate::runner::options::RunnerOptions;
use crate::runner::sequences::layout::{Layout, pages_for};
use crate::runner::weights::dense::Weights;
use crate::runner::weights::experts::{Backing, Experts};

pub(crate) struct Program {
    pub model: Model,
    pub weights: Weights,
    pub experts: Experts,
    pub layout: Layout,
    pub activation_bytes: usize,
}

impl Program {
    /// Lays the parts out for a device, and loads nothing.
    pub fn plan(model: Model, device: &Device, options: &RunnerOptions, context: usize) -> Result<Self> {
        let (mut layout, experts) =
            (Layout::new(&model, context, options.cache)?, Experts::plan(&model, Backing::Copied));
        if let Some(tokens) = options.gpu_context {
            layout.offload_after(pages_for(tokens));
        }
        let (weights, activation_bytes) = (Weights::plan(&model, device), device.activation_bytes());
        Ok(Self { model, weights, experts, layout, activation_bytes })
    }
}
