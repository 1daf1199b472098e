//! A picture's patches, and the embeddings of their positions.

use std::slice;

use crate::ops::Patches;
use crate::threads::parallel;

pub(crate) unsafe fn run(op: &Patches) {
    let Patches { grid, scale, offset, .. } = *op;
    let (side, width, square) = (op.side as usize, op.width as usize, op.position_side as usize);
    let patch_values = 3 * side * side;
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (pixels, positions, output, stream) = unsafe {
        (
            slice::from_raw_parts(op.pixels, grid.count() * patch_values),
            slice::from_raw_parts(op.positions, square * square * width),
            slice::from_raw_parts_mut(op.output.cast::<f32>(), grid.count() * patch_values),
            slice::from_raw_parts_mut(op.stream, grid.count() * width),
        )
    };
    // The two embeddings on either side of a patch along one axis, with their weights.
    let neighbours = |at: usize, count: u32| {
        let (scaled, steps) = (at * (square - 1), count as usize - 1);
        let past = (scaled % steps) as f32 / steps as f32;
        [(scaled / steps, 1.0 - past), (scaled.div_ceil(steps), past)]
    };
    let patches = output.chunks_mut(patch_values).zip(stream.chunks_mut(width));
    parallel::for_each_of(patches.enumerate(), |(patch, (output, stream))| {
        let [row, column] = grid.place(patch);
        for (at, output) in output.iter_mut().enumerate() {
            let (colour, y, x) = (at / (side * side), row * side + at / side % side, column * side + at % side);
            let byte = pixels[3 * (y * grid.columns as usize * side + x) + colour];
            *output = scale[colour] * f32::from(byte) + offset[colour];
        }
        stream.fill(0.0);
        for (y, down) in neighbours(row, grid.rows) {
            for (x, across) in neighbours(column, grid.columns) {
                let embedding = &positions[(y * square + x) * width..];
                stream.iter_mut().zip(embedding).for_each(|(sum, value)| *sum += down * across * value);
            }
        }
    });
}
