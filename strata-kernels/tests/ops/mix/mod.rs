//! The hyper-connection read against its formula in f64.

mod case;

use case::Mixer;
use strata_kernels::Format;
use strata_kernels::ops::RowKind;

use crate::kit::{Rig, assert_close, assert_same};

fn matches_the_reference(rig: &Rig) {
    for (width, rank, format, inject, rows) in [
        (96, 32, Format::BF16, Some(Format::BF16), 11),
        (256, 32, Format::Q8_0, Some(Format::F32), 8),
        (160, 40, Format::F16, None, 3),
        (192, 256, Format::Q4_K, Some(Format::Q6_K), 2),
        (2560, 320, Format::BF16, Some(Format::BF16), 5),
    ] {
        let mixer = Mixer::random(rig, width, rank, format, inject);
        let streams = mixer.streams(rig, rows);
        let (output, gates) = mixer.reference(&streams);
        for kind in [RowKind::Generated, RowKind::Prompt] {
            let (actual_output, actual_gates) = mixer.run(rig, kind, &streams);
            let tolerance = if format.is_float() { 1e-3 } else { 5e-3 };
            let what = format!("{format}, width {width}, {kind:?}");
            assert_close(&actual_output, &output, tolerance, &what);
            if inject.is_some() {
                assert_close(&actual_gates, &gates, tolerance, &what);
            }
        }
    }
}

fn a_row_does_not_depend_on_its_companions(rig: &Rig) {
    let width = 320;
    let mixer = Mixer::random(rig, width, 64, Format::BF16, Some(Format::BF16));
    for (kind, all) in [(RowKind::Generated, 40), (RowKind::Prompt, 300)] {
        let streams = mixer.streams(rig, all);
        let (output, gates) = mixer.run(rig, kind, &streams);
        for (first, rows) in [(0, 1), (3, 2), (9, 7), (17, 8), (5, all / 2)] {
            let part = mixer.run(rig, kind, &streams[first * 4 * width..][..rows * 4 * width]);
            assert_same(&part.0, &output[first * width..][..rows * width], &format!("{rows} {kind:?} rows"));
            assert_same(&part.1, &gates[first * 4..][..rows * 4], &format!("gates of {rows} {kind:?} rows"));
        }
    }
}

crate::on_both_devices!(matches_the_reference, a_row_does_not_depend_on_its_companions);
