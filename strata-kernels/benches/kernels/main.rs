//! Kernel benchmarks at Flash-Next's sizes, on the first GPU or else on the CPU. Each checks its result first.

mod attention;
#[path = "../../tests/ops/gdn_layer.rs"]
mod gdn_layer;
mod harness;
mod host;
#[path = "../../tests/ops/kit.rs"]
mod kit;
#[path = "../../tests/ops/ple_layer.rs"]
mod ple_layer;
mod products;
mod recurrent;
mod sample;
#[path = "../../tests/ops/sample_reference.rs"]
mod sample_reference;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/ops/sequences.rs"]
mod sequences;
#[path = "../../tests/ops/weights.rs"]
mod weights;

use std::time::Duration;

use criterion::Criterion;
use strata_kernels::Device;

type Entry = fn(&mut Criterion, &kit::Rig);

/// Each module's name and entry point. Setting one up is slow, so a filter that starts with a name skips the others.
const MODULES: &[(&str, Entry)] = &[
    ("experts", products::experts),
    ("host", host::experts),
    ("packing", host::packing),
    ("mix", products::mix),
    ("project", products::project),
    ("attention", attention::run),
    ("gdn", recurrent::gdn),
    ("ple", recurrent::ple),
    ("sample", sample::run),
];

fn main() {
    let brief = Criterion::default().sample_size(10).nresamples(1001).warm_up_time(Duration::from_millis(20));
    let mut criterion = brief.measurement_time(Duration::from_millis(60)).configure_from_args();
    let device = Device::cuda(0).or_else(|_| Device::cpu(0)).unwrap();
    let named = |name: &str| std::env::args().skip(1).any(|argument| argument.starts_with(name));
    let all = !MODULES.iter().any(|(name, _)| named(name));
    for (_, run) in MODULES.iter().filter(|(name, _)| all || named(name)) {
        run(&mut criterion, &kit::Rig::on(device.clone()));
    }
}
