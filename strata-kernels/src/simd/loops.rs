//! Plain loops, compiled once for each instruction set and chosen at run time.

/// Runs `body` with the widest vectors that this CPU has, and with FMA.
///
/// Only inlined code gains, so mark the closure, and what it calls, `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorised<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512bw,avx512vl")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the CPU has the features.
            return unsafe { with_avx512(body) };
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has the features.
            return unsafe { with_avx2(body) };
        }
    }
    body()
}

/// The inner product, summed in an order that depends only on the length.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 32;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    for distance in [16, 8, 4, 2, 1] {
        for lane in 0..distance {
            sums[lane] += sums[lane + distance];
        }
    }
    sums[0] + rest
}

/// What an RMS norm multiplies `values` by.
#[inline(always)]
pub(crate) fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    (dot(values, values) / values.len() as f32 + epsilon).sqrt().recip()
}

/// Sums that [`add_weighted`] keeps in registers at once. Its rows are a multiple of this long.
pub(crate) const HELD_SUMS: usize = 64;

/// Adds each of `values`' rows to `sums`, times its weight.
#[inline(always)]
pub(crate) fn add_weighted(sums: &mut [f32], weights: &[f32], values: &[f32]) {
    let (runs, values) = (sums.as_chunks_mut::<HELD_SUMS>().0, values.as_chunks::<HELD_SUMS>().0);
    let stride = runs.len();
    for (index, run) in runs.iter_mut().enumerate() {
        let mut held = *run;
        for (row, weight) in weights.iter().enumerate() {
            for (sum, value) in held.iter_mut().zip(&values[row * stride + index]) {
                *sum = weight.mul_add(*value, *sum);
            }
        }
        *run = held;
    }
}

/// Turns values `j` and `j + turns.len()` by the `j`th sine and cosine.
pub(crate) fn rotate(values: &mut [f32], turns: &[(f32, f32)]) {
    let (low, high) = values.split_at_mut(turns.len());
    for ((low, high), (sin, cos)) in low.iter_mut().zip(high).zip(turns) {
        (*low, *high) = (*low * cos - *high * sin, *low * sin + *high * cos);
    }
}
