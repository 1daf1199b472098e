//! One token's key and value in the cache. In 8 bits, each is its codes and then its scales.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::head::store;
use crate::ops::{CACHE_GROUP, CacheFormat, MAX_CACHE_SCALE};

const GROUP: usize = CACHE_GROUP as usize;

pub(super) fn write(format: CacheFormat, entry: &mut [u8], key_and_value: [&[f32]; 2]) {
    for (bytes, head) in entry.chunks_mut(entry.len() / 2).zip(key_and_value) {
        if format == CacheFormat::F16 {
            store(bytemuck::cast_slice_mut(bytes), head);
            continue;
        }
        let (codes, scales) = bytes.split_at_mut(head.len());
        let scales: &mut [f16] = bytemuck::cast_slice_mut(scales);
        for ((codes, scale), values) in codes.chunks_mut(GROUP).zip(scales).zip(head.chunks(GROUP)) {
            let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
            *scale = f16::from_f32((largest / 127.0).min(MAX_CACHE_SCALE));
            for (code, value) in codes.iter_mut().zip(values) {
                *code = ((value / scale.to_f32()).round_ties_even().clamp(-127.0, 127.0) as i8).cast_unsigned();
            }
        }
    }
}

/// Entries in f16, where they lie or else in `widened`.
pub(super) fn read<'a>(
    format: CacheFormat,
    width: usize,
    entries: impl ExactSizeIterator<Item = &'a [u8]>,
    widened: &'a mut Vec<f16>,
) -> Vec<&'a [f16]> {
    if format == CacheFormat::F16 {
        return entries.map(bytemuck::cast_slice).collect();
    }
    widened.resize(entries.len() * 2 * width, f16::ZERO);
    for (bytes, head) in entries.flat_map(|entry| entry.chunks(entry.len() / 2)).zip(widened.chunks_mut(width)) {
        let (codes, scales) = bytes.split_at(width);
        let scales: &[f16] = bytemuck::cast_slice(scales);
        for ((codes, scale), values) in codes.as_chunks::<GROUP>().0.iter().zip(scales).zip(head.chunks_mut(GROUP)) {
            let scale = scale.to_f32();
            values.convert_from_f32_slice(&codes.map(|code| f32::from(code.cast_signed()) * scale));
        }
    }
    widened.chunks(2 * width).collect()
}
