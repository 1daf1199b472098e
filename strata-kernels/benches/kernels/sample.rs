//! Sampling, from logits that the head has just left in the cache. They are flat, which is the slowest case.

use criterion::Criterion;
use strata_kernels::ops::Sampling;

use crate::harness::{Work, measure};
use crate::kit::Rig;
use crate::sample_reference::{draw, op, plain, ranked};

const VOCABULARY: usize = 248_320;

pub fn run(criterion: &mut Criterion, rig: &Rig) {
    let logits = rig.random(VOCABULARY, 2.0);
    let ranked = ranked(&logits);
    let greedy = plain(2000);
    let usual = Sampling { temperature: 1.0, top_k: 20, top_p: 0.95, ..greedy };
    // Penalties of no weight do all the work, and leave the logits as they were for the next replay.
    let history = rig.upload(&(0..2000_u32).map(|index| index * index % 100_000).collect::<Vec<_>>());
    for (name, rows, entry) in [
        ("greedy", 1, greedy),
        ("top-k", 1, usual),
        ("top-k", 4, usual),
        ("top-k", 32, usual),
        ("top-k-200", 1, Sampling { top_k: 200, ..usual }),
        ("penalties", 1, Sampling { history, ..usual }),
        ("logprobs", 1, Sampling { logprobs: 1, ..usual }),
        ("unfiltered", 1, Sampling { top_k: 0, top_p: 1.0, ..usual }),
        ("top-p", 1, Sampling { top_k: 0, ..usual }),
    ] {
        let op = op(rig, &logits.repeat(rows), &vec![entry; rows], VOCABULARY);
        rig.run(&[op.into()]);
        assert_eq!(rig.read(op.tokens, rows), vec![draw(&ranked, &entry); rows], "{name}");
        let work = Work { bytes: (rows * VOCABULARY * size_of::<f32>()) as f64, flops: 0.0 };
        measure(criterion, rig, &format!("sample/{name}/{rows}"), work, &vec![vec![op.into()]; 16]);
    }
}
