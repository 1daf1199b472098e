//! The hyper-connection read against its formula in f64.

mod case;

use case::Mixer;
use strata_kernels::Format;
use strata_kernels::Op;
use strata_kernels::ops::{Mix, Part, Project, Residual, RowKind, Sink, StreamNorm};

use crate::experts::case::{Case, Sizes};
use crate::kit::{Rig, assert_close, assert_same};
use crate::weights::Weights;

fn matches_the_reference(rig: &Rig) {
    for (width, rank, format, inject, rows) in [
        (96, 32, Format::BF16, Some(Format::BF16), 11),
        (256, 32, Format::Q8_0, Some(Format::F32), 8),
        (160, 40, Format::F16, None, 3),
        (192, 256, Format::Q4_K, Some(Format::Q6_K), 2),
        (4168, 8, Format::BF16, None, 2),
        (2816, 400, Format::F16, Some(Format::F16), 1),
        (2560, 320, Format::BF16, Some(Format::BF16), 5),
        (2560, 320, Format::Q8_0, Some(Format::BF16), 1),
        (2824, 352, Format::Q8_0, None, 4),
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

fn wide_windows_give_the_bits_of_narrow_ones(rig: &Rig) {
    use Format::{F16, Q8_0};
    for (width, bottleneck, format, inject) in [
        (2560, 320, F16, Some(F16)),
        (168, 40, F16, None),
        (2816, 64, F16, Some(F16)),
        (2560, 320, Q8_0, Some(F16)),
        (168, 96, Q8_0, None),
    ] {
        let mixer = Mixer::random(rig, width, bottleneck, format, inject);
        let streams = mixer.streams(rig, 100);
        let run = |streams| mixer.run(rig, RowKind::Generated, streams);
        let (output, gates): (Vec<_>, Vec<_>) = streams.chunks(7 * 4 * width).map(run).unzip();
        for rows in [9, 33, 100] {
            let (wide, what) = (run(&streams[..rows * 4 * width]), format!("{rows} rows of {width}"));
            assert_same(&wide.0, &output.concat()[..rows * width], &what);
            if inject.is_some() {
                assert_same(&wide.1, &gates.concat()[..rows * 4], &what);
            }
        }
    }
}

fn a_norm_taken_by_the_last_write_changes_nothing(rig: &Rig) {
    let (kind, rows) = (RowKind::Prompt, 5);
    for (width, experts) in [(96, None), (4168, None), (96, Some(Format::Q8_0)), (96, Some(Format::F16))] {
        let mixer = Mixer::random(rig, width, 8, Format::BF16, None);
        let streams = mixer.streams(rig, rows);
        let write = |residual| -> Op {
            if let Some(format) = experts {
                let case = Case::random(rig, [format; 4], Sizes { width, hidden: 32, count: 4, active: 2, rows });
                return strata_kernels::ops::Experts { residual, ..case.operation(rig, kind, 0..rows) }.into();
            }
            let input = rig.activations(&rig.random(rows * 32, 1.0));
            let mut op = Project { kind, rows: rows as u32, input, part_count: 1, residual, ..Default::default() };
            let weights = Weights::random(rig, Format::Q8_0, 32, width).upload(rig);
            op.parts[0] = Part { weights, sink: Sink::Residual, output: std::ptr::null_mut() };
            op.into()
        };
        let (plain, normalised) = (mixer.operation(rig, kind, &streams), rig.poisoned_activations(streams.len()));
        let fused = Mix { normalised, output: rig.poisoned_activations(rows * width), ..plain };
        let next_norm = StreamNorm { weight: plain.norm, output: normalised, epsilon: plain.epsilon };
        let gates = rig.upload(&rig.random(rows * 4, 1.0));
        let residual = Residual { streams: plain.streams.cast_mut(), gates, stream_count: 4, next_norm };
        rig.run(&[write(residual), fused.into(), plain.into()]);
        let [fused, plain] = [fused, plain].map(|op| rig.read_activations(op.output, rows * width));
        assert_same(&fused, &plain, &format!("width {width}, experts {experts:?}"));
    }
}

crate::on_both_devices!(
    matches_the_reference,
    a_row_does_not_depend_on_its_companions,
    wide_windows_give_the_bits_of_narrow_ones,
    a_norm_taken_by_the_last_write_changes_nothing
);
