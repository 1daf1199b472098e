//! Completes a request's sampling with what the model's makers recommend, and checks its ranges.

use strata_model::{Model, RecommendedSampling};

use crate::error::invalid;
use crate::runner::Sampling;
use crate::{Result, SamplingOptions};

pub(crate) struct Defaults {
    from_file: RecommendedSampling,
    is_qwen: bool,
}

impl Defaults {
    pub(crate) fn of(model: &Model) -> Self {
        Self { from_file: model.sampling, is_qwen: model.architecture.has_qwen_sampling() }
    }

    /// Fills in what `options` leave out, and checks the rest. `direct` is a chat reply without reasoning.
    pub(crate) fn apply(&self, options: &SamplingOptions, direct: bool) -> Result<Sampling> {
        let file = self.from_file;
        // A file has room for one set of values, and Qwen's hold those for thinking.
        let (temperature, top_p, presence_penalty) = match direct && self.is_qwen {
            true => (0.7, 0.8, 1.5),
            false => {
                (file.temperature.unwrap_or(if self.is_qwen { 1.0 } else { 0.7 }), file.top_p.unwrap_or(0.95), 0.0)
            }
        };
        let within = |name: &str, value: Option<f32>, default: f32, least: f32, most: f32| match value {
            Some(value) if !(least..=most).contains(&value) => {
                Err(invalid(format!("{name} is {value}, but must be from {least} to {most}")))
            }
            value => Ok(value.unwrap_or(default)),
        };
        let temperature = within("temperature", options.temperature, temperature, 0.0, 100.0)?;
        // Whoever asks for the most likely token does not expect a penalty that they never set.
        let presence_penalty = if temperature == 0.0 { 0.0 } else { presence_penalty };
        Ok(Sampling {
            temperature,
            top_k: options.top_k.or(file.top_k).unwrap_or(20),
            top_p: within("top_p", options.top_p, top_p, 0.0, 1.0)?,
            min_p: within("min_p", options.min_p, file.min_p.unwrap_or(0.0), 0.0, 1.0)?,
            presence_penalty: within("presence_penalty", options.presence_penalty, presence_penalty, -2.0, 2.0)?,
            frequency_penalty: within("frequency_penalty", options.frequency_penalty, 0.0, -2.0, 2.0)?,
            repetition_penalty: within("repetition_penalty", options.repetition_penalty, 1.0, 0.01, 100.0)?,
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
            ..Sampling::default()
        })
    }
}
