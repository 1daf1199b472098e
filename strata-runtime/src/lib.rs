//! An inference engine for Qwen3.8-Flash-Next: a request in, a stream of events out.

pub mod runner;
