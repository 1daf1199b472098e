//! Each operation against a plain reference, on both devices.

mod attention;
mod kit;
mod chain;
mod gdn;
mod norm;
mod ple;
mod sample;
mod sequences;
mod swiglu;
mod gdn_layer;
mod ple_layer;
mod sample_reference;
mod packs;
