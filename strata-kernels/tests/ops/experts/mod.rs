//! The mixture of experts against its formula in f64, and its one contract for both kinds of row on both devices.

pub mod case;
mod tiers;

use case::{Case, Sizes};
use strata_kernels::Format;
use strata_kernels::ops::RowKind;

use crate::kit::{Rig, assert_same};
use crate::weights::Weights;
use crate::weights::formats;

fn every_format_matches_the_reference_at_real_widths(rig: &Rig) {
    for format in formats() {
        // Blocks of 256 do not divide the real hidden width, so real files pair them with another type.
        let down = if 640 % format.block_weights() == 0 { format } else { Format::Q2_0 };
        let shared = if format.is_float() { format } else { Format::Q5_0 };
        Case::random(
            rig,
            [format, format, down, shared],
            Sizes { width: 2560, hidden: 640, count: 3, active: 2, rows: 3 },
        )
        .check(rig);
    }
}

fn odd_sizes_and_mixed_formats_match_the_reference(rig: &Rig) {
    use Format::*;
    for (mix, width, hidden, count, active, rows) in [
        ([BF16, BF16, BF16, BF16], 96, 32, 7, 3, 19),
        ([F16, Q8_0, F32, Q4_0], 160, 96, 9, 5, 8),
        ([Q4_K, IQ3_S, Q6_K, F16], 256, 256, 4, 4, 2),
        ([Q8_0, Q4_1, IQ4_NL, Q8_0], 96, 32, 600, 16, 10),
        ([Q4_1, Q5_1, MXFP4, Q8_0], 160, 160, 3, 2, 40),
        ([F32, BF16, Q8_0, F16], 160, 96, 2, 2, 70),
        ([Q2_0, Q2_0, F16, Q8_0], 256, 128, 2, 2, 70),
        ([IQ1_M, IQ1_S, Q2_0, Q8_0], 10_240, 128, 2, 2, 3),
        ([Q2_0, Q2_0, Q2_0, IQ4_NL], 64, 64, 512, 10, 1),
    ] {
        Case::random(rig, mix, Sizes { width, hidden, count, active, rows }).check(rig);
    }
}

fn a_row_does_not_depend_on_its_companions(rig: &Rig) {
    let sizes = Sizes { width: 256, hidden: 128, count: 12, active: 4, rows: 300 };
    for format in [Format::Q2_0, Format::BF16] {
        let case = Case::random(rig, [format, format, format, Format::Q8_0], sizes);
        for (kind, all) in [(RowKind::Generated, 256), (RowKind::Prompt, 300)] {
            let whole = case.run(rig, kind, 0..all);
            for rows in [0..1, 3..5, 9..16, 20..28, 31..100] {
                let what = format!("{format}, {kind:?} rows {rows:?}");
                assert_same(&case.run(rig, kind, rows.clone()), &whole[rows.start * 1024..rows.end * 1024], &what);
            }
        }
    }
}

/// A layer of each quantised format, whose shared expert adds nothing, since that is outside the contract.
fn routed_cases(rig: &Rig) -> impl Iterator<Item = (Format, Case)> {
    formats().filter(|format| !format.is_float()).map(|format| {
        let sizes = Sizes { width: 512, hidden: 256, count: 5, active: 3, rows: 21 };
        let mut case = Case::random(rig, [format, format, format, Format::Q8_0], sizes);
        case.shared_up.blocks.fill(0);
        (format, case)
    })
}

fn assert_both_kinds_give(rig: &Rig, case: &Case, expected: &[f32], format: Format) {
    assert_same(&case.run(rig, RowKind::Prompt, 0..21), expected, &format!("{format} prompt"));
    assert_same(&case.run(rig, RowKind::Generated, 0..5), &expected[..5 * 2048], &format!("{format} generated"));
}

fn routed_experts_give_the_bits_of_the_host(rig: &Rig) {
    for (format, mut case) in routed_cases(rig) {
        let expected = case.route_evenly_on_host();
        assert_both_kinds_give(rig, &case, &expected, format);
    }
}

/// This adds the routing's softmax to what the test above covers.
#[test]
#[ignore = "needs a GPU"]
fn cuda_gives_routed_experts_the_bits_of_the_cpu() {
    let rig = Rig::cuda();
    for (format, case) in routed_cases(&rig) {
        assert_both_kinds_give(&rig, &case, &case.run(&Rig::cpu(), RowKind::Generated, 0..21), format);
    }
}

/// A GPU groups a wide window's rows by expert. These give an expert from none to several batches of them.
fn wide_windows_give_the_bits_of_narrow_ones(rig: &Rig) {
    use Format::*;
    for (formats, width, count) in [
        ([Q2_0, Q2_0, Q2_0, Q8_0], 512, 100),
        ([IQ3_S, IQ2_XS, IQ4_NL, Q5_0], 2560, 6),
        ([Q8_0, Q4_1, Q2_0, Q4_0], 160, 20),
    ] {
        let mut case = Case::random(rig, formats, Sizes { width, hidden: 192, count, active: 3, rows: 70 });
        case.shared_up = Weights::random(rig, formats[3], width, case.shared_up.outputs);
        let run = |rows| case.run(rig, RowKind::Generated, rows);
        let narrow: Vec<_> = (0..70).step_by(7).flat_map(|first| run(first..first + 7)).collect();
        for rows in [9, 24, 70] {
            assert_same(&run(0..rows), &narrow[..rows * 4 * width], &format!("{formats:?}, {rows} rows"));
        }
    }
}

/// Both experts take every row, so the row count is the height of their batches.
fn batches_of_every_height_give_the_same_bits(rig: &Rig) {
    use Format::*;
    for (gate, down, width) in [(Q2_0, Q2_0, 640), (IQ2_XS, Q2_0, 512), (Q2_0, IQ4_NL, 640)] {
        let mut case =
            Case::random(rig, [gate, gate, down, Q8_0], Sizes { width, hidden: 384, count: 2, active: 2, rows: 145 });
        case.shared_up.blocks.fill(0);
        let expected = case.run(&Rig::cpu(), RowKind::Prompt, 0..145);
        for rows in [1, 8, 9, 16, 17, 47, 64, 65, 90, 112, 127, 145] {
            let what = format!("{gate} and {down}, {rows} rows");
            assert_same(&case.run(rig, RowKind::Prompt, 0..rows), &expected[..rows * 4 * width], &what);
        }
    }
}

crate::on_both_devices!(
    batches_of_every_height_give_the_same_bits,
    every_format_matches_the_reference_at_real_widths,
    odd_sizes_and_mixed_formats_match_the_reference,
    a_row_does_not_depend_on_its_companions,
    wide_windows_give_the_bits_of_narrow_ones,
    routed_experts_give_the_bits_of_the_host,
);
