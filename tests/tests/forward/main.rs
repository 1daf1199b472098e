//! The forward pass, from model files to logits and tokens, on each device.

mod blocks;
mod changes;
mod conformance;
mod drafts;
mod exactness;
mod expert_cache;
mod files;
mod headers;
mod kit;
mod layouts;
mod limits;
mod mini_next;
mod not_finite;
mod packs;
mod random;
mod real_weights;
mod refusals;
mod smollm2;
mod split;
mod stored;
mod twin;
mod vision;
