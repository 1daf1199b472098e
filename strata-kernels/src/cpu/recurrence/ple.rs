//! Gates the n-gram embedding for each stream, convolves it over time, and adds both to the streams.
//!
//! A stream's gated and normalised embedding is the row's value times one scale and the norm's weights. So the ring
//! keeps a value and four scales a row, a quarter of what the convolution reads.

use std::slice;

use crate::ops::{CONV_TAPS, Ple, STREAMS};
use crate::simd::loops::{dot, inverse_rms, vectorised};
use crate::simd::math::{sigmoid, silu};
use crate::threads::parallel;

const TAPS: usize = CONV_TAPS as usize;
const COUNT: usize = STREAMS as usize;

/// What a row's value is multiplied by for one stream: to add it, and to convolve it.
#[derive(Clone, Copy)]
struct Factors {
    gate: f32,
    scale: f32,
}

pub(crate) unsafe fn run(op: &Ple) {
    let (width, dilation, epsilon) = (op.width as usize, op.dilation as usize, op.epsilon);
    let (wide, slot_width, ring_rows) = (COUNT * width, COUNT + width, Ple::ring_rows(op.dilation));
    // SAFETY: the caller vouches for the operation's pointers.
    let ([key_norm, query_norm, conv_norm], conv) = unsafe {
        let norms = [op.key_norm, op.query_norm, op.conv_norm].map(|norm| slice::from_raw_parts(norm, wide));
        (norms, slice::from_raw_parts(op.conv.cast::<[f32; TAPS]>(), wide))
    };
    // SAFETY: as above.
    for (place, rows) in unsafe { op.window.runs() } {
        // SAFETY: as above, and the CPU's activations are f32.
        let (keys, values, streams, ring) = unsafe {
            (
                slice::from_raw_parts(op.key.cast::<f32>().add(place * wide), rows.len() * wide),
                slice::from_raw_parts(op.value.cast::<f32>().add(place * width), rows.len() * width),
                slice::from_raw_parts_mut(op.streams.add(place * wide), rows.len() * wide),
                slice::from_raw_parts_mut(rows[0].state.add(op.state_offset).cast::<f32>(), ring_rows * slot_width),
            )
        };
        let (start, value) = (rows[0].index as usize, |row: usize| &values[row * width..][..width]);

        let factors = parallel::map(rows.len() * COUNT, |at| {
            let (stream, key) = (&streams[at * width..][..width], &keys[at * width..][..width]);
            let norms = [key_norm, query_norm].map(|norm| &norm[at % COUNT * width..][..width]);
            vectorised(
                #[inline(always)]
                || weigh(stream, key, value(at / COUNT), norms, epsilon),
            )
        });

        parallel::for_each_of(streams.chunks_mut(width).enumerate(), |(at, stream)| {
            let (row, which) = (at / COUNT, at % COUNT);
            let taps = std::array::from_fn(|tap| match (start + row).checked_sub((TAPS - 1 - tap) * dilation) {
                None => (value(row), 0.0),
                Some(index) if index >= start => (value(index - start), factors[(index - start) * COUNT + which].scale),
                Some(index) => {
                    let (scales, value) = ring[index % ring_rows * slot_width..][..slot_width].split_at(COUNT);
                    (value, scales[which])
                }
            });
            vectorised(
                #[inline(always)]
                || add(stream, factors[at].gate, taps, &conv[which * width..], &conv_norm[which * width..]),
            );
        });

        for row in rows.len().saturating_sub(ring_rows)..rows.len() {
            let (scales, kept) = ring[(start + row) % ring_rows * slot_width..][..slot_width].split_at_mut(COUNT);
            kept.copy_from_slice(value(row));
            scales.iter_mut().zip(&factors[row * COUNT..]).for_each(|(scale, factors)| *scale = factors.scale);
        }
    }
}

#[inline(always)]
fn weigh(stream: &[f32], key: &[f32], value: &[f32], [key_norm, query_norm]: [&[f32]; 2], epsilon: f32) -> Factors {
    let width = value.len() as f32;
    let weighted: Vec<f32> = key.iter().zip(key_norm).zip(query_norm).map(|((key, a), b)| key * a * b).collect();
    let score = dot(&weighted, stream) * inverse_rms(key, epsilon) * inverse_rms(stream, epsilon) / width.sqrt();
    let gate = sigmoid(if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt().copysign(score) });
    Factors { gate, scale: gate / (gate * gate * dot(value, value) / width + epsilon).sqrt() }
}

/// `taps` are the values and scales that the convolution reads. The last is this row's.
#[inline(always)]
fn add(stream: &mut [f32], gate: f32, taps: [(&[f32], f32); TAPS], conv: &[[f32; TAPS]], norm: &[f32]) {
    let width = stream.len();
    let (taps, conv, norm) = (taps.map(|(value, scale)| (&value[..width], scale)), &conv[..width], &norm[..width]);
    for at in 0..width {
        let mut sum = 0.0;
        for (tap, (value, scale)) in taps.iter().enumerate() {
            sum = conv[at][tap].mul_add(value[at] * scale, sum);
        }
        stream[at] += gate.mul_add(taps[TAPS - 1].0[at], silu(sum * norm[at]));
    }
}
