//! The most that a device can do in a second, which benchmarks set their results against.

use std::hint::black_box;
use std::time::Instant;

use rayon::ThreadPool;
use rayon::prelude::*;

use crate::device::Backend;
use crate::simd::InstructionSet;
use crate::simd::lanes::{Kernel, Lanes, unindexed};
use crate::{Device, GpuInfo, Result};

/// Several times the largest caches.
const RAM_BYTES: usize = 1 << 30;
/// Not a power of two, at which its runs would meet in the same sets of the caches.
const PIECE_BYTES: usize = RUNS * 2701 * 64;
const LINK_BYTES: usize = 48 << 20;
const RUNS: usize = 8;
const TRIALS: usize = 5;
/// Independent sums, which hide the latency of each.
const SUMS: usize = 12;
/// The inputs that a task goes through, few enough for the first-level cache, and how often it does.
const STEPS: usize = 64;
const PASSES: usize = 64;
const TASKS_PER_THREAD: usize = 64;

/// A device's rates, each for a second. A multiplication and an addition count as two operations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    /// Bytes read from its memory.
    pub bytes: f64,
    /// Operations on floats: f16 on a GPU's tensor cores, and f32 on the CPU.
    pub float_operations: f64,
    /// Operations on 8-bit integers.
    pub integer_operations: f64,
}

impl GpuInfo {
    /// Its nominal rates.
    pub fn peaks(&self) -> Peaks {
        Peaks {
            bytes: self.bandwidth,
            float_operations: self.tensor_flops(),
            integer_operations: self.tensor_integer_operations(),
        }
    }
}

impl Device {
    /// The bytes that cross from pinned RAM into the device's memory in a second, as measured now.
    pub fn link_rate(&self) -> Result<f64> {
        let (from, to) = (self.allocate_host(LINK_BYTES)?, self.allocate(LINK_BYTES)?);
        let mut best: f64 = 0.0;
        // An idle link runs at a lower speed until it is used.
        for _ in 0..TRIALS {
            let started = Instant::now();
            self.copy(&to, &from).and(self.synchronize())?;
            best = best.max(LINK_BYTES as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// A GPU's nominal rates, or the CPU's as measured now on this device's threads, which takes a moment.
    pub fn peaks(&self) -> Result<Peaks> {
        let pool = match &self.backend {
            Backend::Cpu(pool) => pool,
            Backend::Gpu(gpu) => return Ok(gpu.info.peaks()),
        };
        let (set, buffer) = (InstructionSet::best(), self.allocate_ram(RAM_BYTES)?);
        // SAFETY: the buffer is zeroed host memory of this size, which nothing else knows of.
        let ram = unsafe { std::slice::from_raw_parts_mut(buffer.pointer::<u8>(), RAM_BYTES) };
        pool.install(|| ram.par_chunks_mut(PIECE_BYTES).for_each(|piece| piece.fill(1)));
        let read = |piece| set.run(Read(&ram[piece * PIECE_BYTES..][..PIECE_BYTES]));

        let (inputs, tasks) = ([[[1f32.to_bits(); 4]; SUMS]; STEPS], TASKS_PER_THREAD * pool.current_num_threads());
        let lane_operations = (2 * 16 * 4 * SUMS * STEPS * PASSES) as f64;
        Ok(Peaks {
            bytes: PIECE_BYTES as f64 * best_rate(pool, RAM_BYTES / PIECE_BYTES, read),
            float_operations: lane_operations * best_rate(pool, tasks, |_| set.run(Multiply::<false>(&inputs))),
            integer_operations: 4.0 * lane_operations * best_rate(pool, tasks, |_| set.run(Multiply::<true>(&inputs))),
        })
    }
}

/// Tasks done in a second.
fn best_rate(pool: &ThreadPool, tasks: usize, task: impl Fn(usize) + Sync) -> f64 {
    let trial = |_| {
        let started = Instant::now();
        pool.install(|| (0..tasks).into_par_iter().with_max_len(1).for_each(&task));
        tasks as f64 / started.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(trial).fold(0.0, f64::max)
}

/// Reads several runs in lock-step, which a core does faster than one.
struct Read<'a>(&'a [u8]);

impl Kernel for Read<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (lines, mut sum) = (self.0.as_chunks().0, V::splat(0));
        let length = lines.len() / RUNS;
        for place in 0..length {
            for run in 0..RUNS {
                sum = sum.xor(V::from_words(&lines[run * length + place]));
            }
        }
        black_box(sum.to_floats());
    }
}

/// The products' innermost step, with nothing around it.
struct Multiply<'a, const INTEGERS: bool>(&'a [[[u32; 4]; SUMS]; STEPS]);

impl<const INTEGERS: bool> Kernel for Multiply<'_, INTEGERS> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let weights = [V::float(black_box(1.0)); 4];
        let mut sums = [V::splat(0); SUMS];
        for _ in 0..PASSES {
            for step in black_box(self.0) {
                for (sum, inputs) in sums.iter_mut().zip(unindexed(step)) {
                    if INTEGERS {
                        *sum = V::dot(&weights, *inputs, 15, *sum);
                    } else {
                        for input in inputs {
                            *sum = weights[0].float_mul_add(V::splat(*input), *sum);
                        }
                    }
                }
            }
        }
        for sum in sums {
            black_box(sum.to_floats());
        }
    }
}
