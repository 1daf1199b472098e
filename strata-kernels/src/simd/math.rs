//! Scalar functions that give the same bits as the GPU's, most of which are in `math.cuh`.
//!
//! They have no branches and are always inlined, so that loops over them vectorise, with FMA, in callers that
//! enable it.

use half::f16;

/// Adding this rounds a float of magnitude under 2^22 to an integer, which the low bits of the sum then hold.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Limits a value to f16's range, so that it rounds as the GPU's saturating conversion would.
#[inline(always)]
pub(crate) fn saturate(value: f32) -> f32 {
    value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const())
}

/// e to the `x`, within two units in the last place. `x` is clamped to where the result is a normal number.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.clamp(-86.0, 88.0);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, x));
    let taylor = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let mut sum: f32 = 1.0 / 5040.0;
    for coefficient in taylor {
        sum = sum.mul_add(rest, coefficient);
    }
    sum * f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()))
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for step in -86_000..88_000 {
            let x = step as f32 / 1000.0;
            let error = f64::from(super::exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
    }
}
