//! RMS norm.

use strata_kernels::ops::Norm;

use crate::kit::{Rig, assert_close, assert_same};

crate::on_both_devices!(matches_its_definition_for_any_number_of_rows);

fn matches_its_definition_for_any_number_of_rows(rig: &Rig) {
    // The smallest values show where epsilon goes.
    for (width, rms) in [(72, 1e-3), (576, 1.0), (10240, 50.0)] {
        let (input, weight) = (rig.random(5 * width, rms), rig.random(width, 1.0));
        let expected = input.chunks(width).flat_map(|row| {
            let rms = (row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64 + 1e-6).sqrt();
            row.iter().zip(&weight).map(move |(&x, &weight)| f64::from(x) / rms * f64::from(weight))
        });
        let (expected, what) = (expected.collect::<Vec<_>>(), format!("width {width}"));

        let (floats, weight) = (rig.upload(&input), rig.upload(&weight));
        let [all, last] = [5, 1].map(|rows| rig.poisoned_activations(rows * width));
        let op = Norm { input: floats, weight, output: all, floats, rows: 5, width: width as u32, epsilon: 1e-6 };
        let alone =
            Norm { input: floats.wrapping_add(4 * width), output: last, floats: std::ptr::null_mut(), rows: 1, ..op };
        rig.run(&[alone.into(), op.into()]);
        let all = rig.read_activations(all, 5 * width);
        assert_close(&all, &expected, if rig.is_gpu() { 3e-4 } else { 1e-6 }, &what);
        assert_close(&rig.read(floats, 5 * width), &expected, 1e-6, &what);
        assert_same(&rig.read_activations(last, width), &all[4 * width..], &what);
    }
}
