//! Refuses the keys that ask for arithmetic which the forward pass does not have.
//!
//! Published files carry many keys that only inform, so a key that is not known here is let through.

use crate::error::{Result, unsupported};
use crate::gguf::{FromValue, Metadata, Value};

/// Whole families of keys, and what they mean.
const FAMILIES: &[(&str, &str)] = &[("prism.hadamard.", "the weights are rotated")];

/// Keys under the architecture's name, each with the values at which it changes nothing. True is 1 and false is 0.
const NEUTRAL: &[(&str, &[f32])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[1.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attention.value_scale", &[1.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    // 1 is softmax.
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("num_loops", &[1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scale_linear", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0, 1.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_attn_factor", &[1.0]),
    ("rope.scaling.yarn_beta_fast", &[32.0]),
    ("rope.scaling.yarn_beta_slow", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("rope.scaling.yarn_truncate", &[1.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swiglu_clamp", &[0.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("swiglu_clamp_shexp", &[0.0]),
    ("use_parallel_residual", &[0.0]),
    // A vision tower's, under `clip`.
    ("use_gelu", &[1.0]),
    ("use_silu", &[0.0]),
];

/// The same for keys that hold text.
const NEUTRAL_TEXT: &[(&str, &[&str])] = &[("hidden_activation", &["silu", "swish", "swiglu"])];

/// Checks the keys of a file whose own start with `prefix`.
pub(crate) fn refuse_other_arithmetic(metadata: &Metadata, prefix: &str) -> Result<()> {
    for (key, value) in metadata.iter() {
        if let Some((_, meaning)) = FAMILIES.iter().find(|(family, _)| key.starts_with(family)) {
            return Err(unsupported!(
                "metadata key {key} says that {meaning}, which is not supported; use another file"
            ));
        }
        let Some(own) = key.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.')) else { continue };
        let is_other_text = |texts: &[&str]| !<&str>::from_value(value).is_some_and(|text| texts.contains(&text));
        if NEUTRAL.iter().any(|(name, neutral)| *name == own && !is_among(value, neutral))
            || NEUTRAL_TEXT.iter().any(|(name, neutral)| *name == own && is_other_text(neutral))
        {
            return Err(unsupported!(
                "metadata key {key} changes the model's arithmetic in a way that is not supported; use another model"
            ));
        }
    }
    Ok(())
}

/// Whether a value, or each layer's, is one of `numbers`.
fn is_among(value: &Value, numbers: &[f32]) -> bool {
    match value {
        Value::Array(values) => values.iter().all(|value| is_among(value, numbers)),
        Value::Bool(flag) => numbers.contains(&f32::from(*flag)),
        _ => f32::from_value(value).is_some_and(|number| numbers.contains(&number)),
    }
}
