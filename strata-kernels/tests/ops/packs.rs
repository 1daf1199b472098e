//! Packs, the 8-bit quantiser, and the CPU's instruction sets.

use half::vec::HalfFloatVecExt;
use strata_kernels::matmul::{Block, ExpertShape, InstructionSet, PackedMatrix};
use strata_kernels::{Format, pack};

use crate::kit::{Rig, assert_close, assert_same};
use crate::weights::{Weights, formats, sigmoid};

fn decoded(format: Format, blocks: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; blocks.len() / format.block_bytes() * format.block_weights()];
    format.decode(blocks, &mut weights);
    weights
}

/// The widths that a format allows, with some that end within a tile.
fn widths(format: Format) -> impl Iterator<Item = usize> {
    [8, 96, 192, 256, 768].into_iter().filter(move |width| width % format.block_weights() == 0)
}

#[test]
fn names_and_ids_lead_back_to_their_formats() {
    for format in Format::ALL {
        assert_eq!(Format::from_id(format as u32), Some(format));
        assert_eq!(format.name().to_lowercase().parse::<Format>().unwrap(), format);
    }
    assert_eq!(Format::from_id(4), None);
    assert!("Q9".parse::<Format>().unwrap_err().to_string().contains("Q4_K"));
}

#[test]
fn random_blocks_have_the_asked_size_and_no_bias() {
    for format in Format::ALL {
        let weights = decoded(format, &format.random(1 << 17, 0.02, 5));
        let mean = weights.iter().sum::<f32>() / weights.len() as f32;
        let rms = (weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32).sqrt();
        assert!(mean.abs() < 0.001 && (0.018..0.022).contains(&rms), "{format}: mean {mean}, rms {rms}");
    }
}

#[test]
fn packs_are_lossless_for_any_bytes() {
    let mut random = fastrand::Rng::with_seed(3);
    for (format, inputs) in Format::ALL.into_iter().flat_map(|format| widths(format).map(move |width| (format, width)))
    {
        let mut blocks = vec![0; 37 * format.row_bytes(inputs)];
        random.fill(&mut blocks);
        let matrix = PackedMatrix::new(format, inputs, &blocks);
        let mut actual = vec![0.0; inputs];
        for (row, expected) in decoded(format, &blocks).chunks(inputs).enumerate() {
            pack::unpack_row(format, matrix.bytes(), row, &mut actual);
            let same = |(a, e): (&f32, &f32)| a == e || !(a.is_finite() || e.is_finite());
            assert!(actual.iter().zip(expected).all(same), "{format}, row {row}: {actual:?} is not {expected:?}");
        }
    }
}

#[test]
fn a_scaled_pack_multiplies_each_output_by_its_factor() {
    let (format, inputs, outputs) = (Format::NVFP4.scaled().unwrap(), 320, 21);
    assert_eq!((Format::from_id(format as u32), Format::from_pack_id(format as u32)), (None, Some(format)));
    assert_eq!(Format::Q4_0.scaled(), None);
    let blocks = Format::NVFP4.random(inputs * outputs, 30.0, 1);
    let mut packed = PackedMatrix::new(format, inputs, &blocks).bytes().to_vec();
    assert_eq!(packed.len(), pack::packed_bytes(Format::NVFP4, inputs, outputs) + 2 * 64);
    let check = |packed: &[u8], factor: fn(usize) -> f32, tolerance| {
        let mut actual = vec![0.0; inputs];
        for (output, plain) in decoded(Format::NVFP4, &blocks).chunks(inputs).enumerate() {
            pack::unpack_row(format, packed, output, &mut actual);
            let expected: Vec<_> = plain.iter().map(|&weight| f64::from(weight) * f64::from(factor(output))).collect();
            assert_close(&actual, &expected, tolerance, &format!("output {output}"));
        }
    };
    check(&packed, |_| 1.0, 0.0);
    let factor = |output| 0.001 * (output as f32 - 3.3);
    pack::set_factors(format, inputs, outputs, &mut packed, factor);
    check(&packed, factor, 4e-6);
}

#[test]
fn packs_are_aligned_and_at_most_three_percent_larger() {
    for format in Format::ALL {
        for inputs in [320, 640, 2560, 6144, 10_240].into_iter().filter(|width| width % format.block_weights() == 0) {
            let (packed, plain) = (pack::strip_bytes(format, inputs), 16 * format.row_bytes(inputs));
            assert!(packed % 16 == 0 && packed * 100 <= plain * 103, "{format} x {inputs}: {packed} for {plain}");
        }
    }
}

#[test]
fn quantising_rounds_to_even_and_interleaves() {
    let mut values: [f32; 64] = std::array::from_fn(|input| input as f32 - 31.5);
    values[63] = -127.0;
    let block = Block::quantise(&values, false);
    assert_eq!(block.scales(), [1.0; 2]);
    for (at, &code) in block.codes().iter().enumerate() {
        let (t, j, b) = (at / 16, at / 4 % 4, at % 4);
        assert_eq!(f32::from(code), values[16 * j + 2 * t + b % 2 + b / 2 * 8].round_ties_even());
    }
    assert_eq!(Block::quantise(&[1e-31; 64], false).codes(), &[0; 64]);

    values[0] = 63.5;
    let halves = Block::quantise(&values, true);
    assert_eq!((halves.scales(), &halves.codes()[..2]), ([0.5, 1.0], &[127, -61][..]));
}

/// One large activation leaves its block's others nothing, so this shows how far a block reaches.
#[test]
fn formats_with_short_blocks_meet_blocks_of_32() {
    use Format::*;
    let short = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4, NVFP4_SCALED];
    for format in formats().filter(|format| !format.is_float()) {
        let matrix = PackedMatrix::new(format, 256, &format.random(16 * 256, 1.0, 1));
        let product = |other: usize| {
            let mut row = [0.0; 256];
            (row[other], row[0]) = (1.0, 1000.0);
            matrix.multiply(InstructionSet::best(), &row)
        };
        let is_heard = [31, 32, 63, 64].map(|other| product(other) != product(0));
        assert_eq!(is_heard, [false, short.contains(&format), short.contains(&format), true], "{format}");
    }
}

#[test]
fn every_instruction_set_gives_the_same_bytes() {
    let rig = Rig::cpu();
    for (format, inputs) in Format::ALL.into_iter().flat_map(|format| widths(format).map(move |width| (format, width)))
    {
        let blocks = format.random(21 * inputs, 0.05, rig.seed());
        let (matrix, weights) = (PackedMatrix::new(format, inputs, &blocks), decoded(format, &blocks));
        let rows = rig.random(71 * inputs, 1.0);
        let dot = |row: &[f32], weights: &[f32]| row.iter().zip(weights).map(|(&x, &w)| f64::from(x * w)).sum();
        let expected: Vec<f64> =
            rows.chunks(inputs).flat_map(|row| weights.chunks(inputs).map(|w| dot(row, w))).collect();
        let portable = matrix.multiply(InstructionSet::PORTABLE, &rows);
        assert_close(&portable, &expected, if format.is_float() { 1e-6 } else { 1e-2 }, format.name());
        for set in InstructionSet::available() {
            assert_same(&matrix.multiply(set, &rows), &portable, &format!("{format} x {inputs}, {set}"));
        }
    }
}

/// Without VNNI, sums pass through 16 bits.
#[test]
fn extreme_codes_overflow_no_instruction_set() {
    for format in Format::ALL.into_iter().filter(|format| !format.is_float()) {
        // Each row is filled with one byte, except where that would make a scale huge.
        let fills = [0x00, 0x77, 0x80, 0x88, 0xaa, 0xff];
        let mut blocks = format.random(fills.len() * 256, 0.05, 1);
        for (row, fill) in blocks.chunks_mut(format.row_bytes(256)).zip(fills) {
            for at in 0..row.len() {
                let before = std::mem::replace(&mut row[at], fill);
                if !decoded(format, row).iter().all(|weight| weight.abs() < 1e9) {
                    row[at] = before;
                }
            }
        }
        let (matrix, rows) = (PackedMatrix::new(format, 256, &blocks), [[1.0; 256], [-1.0; 256]]);
        let portable = matrix.multiply(InstructionSet::PORTABLE, rows.as_flattened());
        for set in InstructionSet::available() {
            assert_same(&matrix.multiply(set, rows.as_flattened()), &portable, &format!("{format}, {set}"));
        }
    }
}

#[test]
fn one_expert_matches_its_formula() {
    let (rig, width, hidden, mut blob) = (Rig::cpu(), 256, 96, Vec::new());
    let sizes = [(Format::IQ2_S, width, hidden), (Format::Q4_1, width, hidden), (Format::Q5_1, hidden, width)];
    let weights = sizes.map(|(format, inputs, outputs)| Weights::random(&rig, format, inputs, outputs));
    let [gate, up, down] = weights.each_ref().map(|weights| weights.append_to(&mut blob));
    let shape = ExpertShape { width, hidden, gate, up, down };
    assert_eq!(shape.blob_bytes(), blob.len());

    let input = rig.random(50 * width, 1.0);
    let actual = shape.run(InstructionSet::best(), &blob, &Vec::from_f32_slice(&input));
    let products = weights[0].multiply(&input).into_iter().zip(weights[1].multiply(&input));
    let expected = weights[2].multiply(&products.map(|(gate, up)| gate * sigmoid(gate) * up).collect::<Vec<_>>());
    assert_close(&actual.into_iter().map(f32::from).collect::<Vec<_>>(), &expected, 2e-2, "an expert");
}
