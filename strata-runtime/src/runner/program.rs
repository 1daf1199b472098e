//! A model and the places of its parts, which is all that recording a window needs.

use strata_kernels::Device;
use strata_model::Model;

use super::error::Result;
use super::experts::{Experts, Keeping};
use super::layout::{Layout, pages_for};
use super::options::RunnerOptions;
use super::weights::Weights;

pub(super) struct Program {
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
            (Layout::new(&model, context, options.cache)?, Experts::plan(&model, Keeping::Copied));
        if let Some(tokens) = options.gpu_context {
            layout.keep_near(pages_for(tokens));
        }
        let (weights, activation_bytes) = (Weights::plan(&model, device), device.activation_bytes());
        Ok(Self { model, weights, experts, layout, activation_bytes })
    }
}
