//! What `cargo xtask gpu-tests` asks of the tests, so that they run as on a smaller PC.

use std::fmt::Debug;
use std::str::FromStr;

use strata_kernels::matmul::InstructionSet;

/// The multiprocessors that a GPU is held to.
pub fn multiprocessors() -> Option<u32> {
    setting("STRATA_TEST_MULTIPROCESSORS")
}

/// The instruction set that the CPU is held to.
pub fn instruction_set() -> Option<InstructionSet> {
    setting("STRATA_TEST_INSTRUCTION_SET")
}

fn setting<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}
