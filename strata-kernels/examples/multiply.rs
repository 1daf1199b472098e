//! Packs a random matrix in each format, multiplies it on the CPU, and shows what 8-bit activations cost in accuracy.

use strata_kernels::Format;
use strata_kernels::matmul::{InstructionSet, PackedMatrix};

const INPUTS: usize = 1024;
const OUTPUTS: usize = 256;

fn main() {
    let set = InstructionSet::best();
    let row: Vec<f32> = (0..INPUTS).map(|input| (input as f32).sin()).collect();
    println!("{OUTPUTS} x {INPUTS}, with {set}\n{:8} {:>13} {:>15}", "format", "bits a weight", "relative error");
    for format in Format::ALL {
        // A real program takes these blocks from a GGUF file.
        let blocks = format.random(INPUTS * OUTPUTS, 0.03, 1);
        let matrix = PackedMatrix::new(format, INPUTS, &blocks);
        let product = matrix.multiply(set, &row);

        let mut weights = vec![0.0; INPUTS * OUTPUTS];
        format.decode(&blocks, &mut weights);
        let (mut error, mut size) = (0.0, 0.0);
        for (actual, weights) in product.iter().zip(weights.chunks(INPUTS)) {
            let expected: f32 = weights.iter().zip(&row).map(|(weight, value)| weight * value).sum();
            error += (actual - expected).powi(2);
            size += expected.powi(2);
        }
        let bits = 8.0 * matrix.bytes().len() as f32 / weights.len() as f32;
        println!("{format:8} {bits:13.2} {:15.1e}", (error / size).sqrt());
    }
}
