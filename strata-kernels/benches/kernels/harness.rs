//! Times operations under criterion, and sets the time against the hardware's limit.

use std::cell::Cell;
use std::time::Instant;

use criterion::Criterion;
use strata_kernels::Op;

use crate::kit::Rig;

/// The least that an operation must do.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Bytes through the device's memory.
    pub bytes: f64,
    /// Multiplications and additions in matrix products.
    pub flops: f64,
}

/// Times one step of `steps`, which are replayed from one recording as a model's layers are. They should name more
/// memory than the caches hold, and the caller has checked their results.
pub fn measure(criterion: &mut Criterion, rig: &Rig, name: &str, work: Work, steps: &[Vec<Op>]) {
    let ops = steps.concat();
    let scratch = rig.device.allocate(rig.device.scratch_bytes(&ops)).unwrap();
    let recording = rig.device.record(&ops, &scratch).unwrap();
    let best = Cell::new(f64::INFINITY);
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| {
            let replays = iterations.div_ceil(steps.len() as u64).max(2);
            let start = Instant::now();
            for _ in 0..replays {
                // SAFETY: the operations name the rig's buffers, which outlive the wait below.
                unsafe { recording.launch() }.unwrap();
            }
            rig.device.synchronize().unwrap();
            let each = start.elapsed().as_secs_f64() / (replays as f64 * steps.len() as f64);
            best.set(best.get().min(each));
            std::time::Duration::from_secs_f64(each * iterations as f64)
        });
    });
    let seconds = best.get();
    if seconds.is_finite() {
        let (rate, flops) = (work.bytes / seconds, work.flops / seconds);
        let share = rig.device.gpu().map(|gpu| (rate / gpu.bandwidth).max(flops / gpu.tensor_flops()));
        let share = share.map_or(String::new(), |share| format!(", {:.0}% of the limit", 100.0 * share));
        println!("=> {name}: {:.2} us, {:.0} GB/s, {:.2} TFLOP/s{share}", seconds * 1e6, rate / 1e9, flops / 1e12);
    }
}
