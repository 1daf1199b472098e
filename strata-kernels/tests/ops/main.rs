//! Each operation against a plain reference, on both devices.

mod attention;
mod chain;
mod checks;
mod devices;
mod embed;
mod experts;
mod gdn;
mod gdn_layer;
mod kit;
mod limits;
mod memory;
mod mix;
mod norm;
mod packs;
mod patch_attention;
mod ple;
mod ple_layer;
mod project;
mod refine;
mod sample;
mod sample_reference;
mod sequences;
mod swiglu;
#[path = "../../build/targets.rs"]
mod targets;
mod weights;
