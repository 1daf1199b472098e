//! GELU after a bias, in both of its forms.

use std::f32::consts::FRAC_1_SQRT_2;
use std::slice;

use crate::ops::Gelu;
use crate::simd::loops::vectorised;
use crate::simd::math::{exp, sigmoid};
use crate::threads::parallel;

pub(crate) unsafe fn run(op: &Gelu) {
    let (width, exact) = (op.width as usize, op.exact != 0);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (values, bias) = unsafe {
        (
            slice::from_raw_parts_mut(op.values.cast::<f32>(), op.rows as usize * width),
            slice::from_raw_parts(op.bias, width),
        )
    };
    parallel::for_each_of(values.chunks_mut(width), |row| {
        vectorised(
            #[inline(always)]
            || {
                for (value, bias) in row.iter_mut().zip(bias) {
                    let x = *value + bias;
                    *value =
                        x * if exact { normal_below(x) } else { sigmoid(x * (1.595_769_2 + 0.071_354_814 * x * x)) };
                }
            },
        );
    });
}

/// The normal distribution function, from a rational form of the error function that is within 1.5e-7.
#[inline(always)]
fn normal_below(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}
