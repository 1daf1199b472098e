//! The forward pass, from model files to logits and tokens, on each device.

mod blocks;
mod conformance;
mod drafts;
mod exactness;
mod files;
mod kit;
mod limits;
mod mini_next;
mod packs;
mod random;
mod smollm2;
mod tiers;
mod twin;
mod vision;
