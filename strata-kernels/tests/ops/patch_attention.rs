//! Attention between a picture's patches, against f64, at sizes that the vision fixture lacks.

use strata_kernels::ops::{PatchAttention, PatchGrid};

use crate::kit::{Rig, assert_close};

const ROPE_BASE: f64 = 10_000.0;

crate::on_both_devices!(every_width_and_grid_matches_the_reference);

fn reference(grid: PatchGrid, heads: usize, width: usize, qkv: &[f32], bias: &[f32]) -> Vec<f64> {
    let groups = (0..grid.rows / 2).flat_map(|row| (0..grid.columns / 2).map(move |column| (row, column)));
    let places: Vec<_> = groups.flat_map(|(y, x)| (0..4).map(move |at| [2 * y + at / 2, 2 * x + at % 2])).collect();
    let read = |part: usize, head: usize, patch: usize| {
        let values = ((part * heads + head) * width..).take(width);
        let mut values: Vec<_> =
            values.map(|at| f64::from(qkv[patch * bias.len() + at]) + f64::from(bias[at])).collect();
        for low in (0..width / 2).filter(|_| part < 2) {
            let (quarter, high) = (width / 4, low + width / 2);
            let frequency = ROPE_BASE.powf(-((low % quarter) as f64) / quarter as f64);
            let (sin, cos) = (f64::from(places[patch][low / quarter]) * frequency).sin_cos();
            (values[low], values[high]) =
                (values[low] * cos - values[high] * sin, values[low] * sin + values[high] * cos);
        }
        values
    };
    let mut output = vec![0.0; places.len() * heads * width];
    for head in 0..heads {
        let [queries, keys, values] =
            [0, 1, 2].map(|part| (0..places.len()).map(|patch| read(part, head, patch)).collect::<Vec<_>>());
        for (patch, query) in queries.iter().enumerate() {
            let score = |key: &Vec<f64>| query.iter().zip(key).map(|(query, key)| query * key).sum::<f64>();
            let weights: Vec<_> = keys.iter().map(|key| (score(key) / (width as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            for (weight, values) in weights.iter().zip(&values) {
                let sums = &mut output[(patch * heads + head) * width..];
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight / total * value);
            }
        }
    }
    output
}

fn every_width_and_grid_matches_the_reference(rig: &Rig) {
    for (rows, columns, heads, width) in [(2, 2, 1, 8), (8, 16, 3, 64), (2, 70, 2, 72), (14, 6, 1, 96)] {
        let grid = PatchGrid { rows, columns };
        let (qkv, bias) = (rig.random(grid.count() * 3 * heads * width, 1.0), rig.random(3 * heads * width, 0.5));
        let expected = reference(grid, heads, width, &qkv, &bias);
        let op = PatchAttention {
            grid,
            qkv: rig.activations(&qkv),
            bias: rig.upload(&bias),
            heads: heads as u32,
            head_width: width as u32,
            rope_base: ROPE_BASE as f32,
            output: rig.poisoned_activations(expected.len()),
        };
        rig.run(&[op.into()]);
        let tolerance = if rig.is_gpu() { 1e-3 } else { 1e-5 };
        assert_close(
            &rig.read_activations(op.output, expected.len()),
            &expected,
            tolerance,
            &format!("{grid:?}, {width}"),
        );
    }
}
