//! A cut of SmolLM2 against a plain forward pass in F32. Real weights make outliers that random ones do not.

use std::path::{Path, PathBuf};

use strata_runtime::runner::DeviceChoice;
use strata_tests::smollm2::{CUT_TEXT_KEY, Reference};
use strata_tests::{Checkpoint, Tolerance};

use crate::kit::*;

#[test]
#[ignore = "downloads 270 MB"]
fn the_cpu_holds_a_cut_of_smollm2_to_f32() {
    let (folder, cache) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")));
    Reference::read().write_cut(cache, &folder.path().join("cut.gguf"));
    check(&folder.path().join("cut.gguf"), DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs a GPU, and the file in STRATA_SMOLLM2_CUT that `cargo xtask gpu-tests` makes"]
fn cuda_holds_a_cut_of_smollm2_to_f32() {
    let cut = PathBuf::from(std::env::var_os("STRATA_SMOLLM2_CUT").expect("STRATA_SMOLLM2_CUT is not set"));
    assert!(cut.is_file(), "{} is missing; it is packed apart from the tests", cut.display());
    check(&cut, DeviceChoice::Cuda(None));
}

fn check(path: &Path, device: DeviceChoice) {
    let cut = Checkpoint::read(path);
    let tokens: Vec<u32> = cut.metadata.require(CUT_TEXT_KEY).unwrap();
    let (expected, largest) = forward(&cut, &tokens);
    println!("the largest activation is {largest}");
    assert!(largest > 20_000.0, "the cut has lost its outliers: {largest}");
    let (mut runner, width) = (load_path(path, device), expected.len() / tokens.len());
    Tolerance::INT8.check("as prompts", &chunk_logits(&mut runner, &tokens, 100), &expected, width);
    for rows in [1, 8] {
        let logits = window_logits(&mut runner, &tokens, rows);
        Tolerance::INT8.check(&format!("as windows of {rows}"), &logits, &expected, width);
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Every token's logits, and the largest value that the residual holds on the way.
fn forward(model: &Checkpoint, tokens: &[u32]) -> (Vec<f32>, f32) {
    let key = |name: &str| model.metadata.require::<f32>(&format!("llama.{name}")).unwrap();
    let weights = |name: &str| model.tensors[&format!("{name}.weight")].values();
    let multiply = |name: &str, rows: &[Vec<f32>]| -> Vec<Vec<f32>> {
        let matrix = weights(name);
        rows.iter().map(|row| matrix.chunks(row.len()).map(|weights| dot(weights, row)).collect()).collect()
    };
    let norm = |name: &str, rows: &[Vec<f32>]| -> Vec<Vec<f32>> {
        let (gains, epsilon) = (weights(name), key("attention.layer_norm_rms_epsilon"));
        let scaled = |row: &Vec<f32>| {
            let rms = (dot(row, row) / row.len() as f32 + epsilon).sqrt();
            row.iter().zip(&gains).map(|(value, gain)| value / rms * gain).collect()
        };
        rows.iter().map(scaled).collect()
    };
    let add = |rows: &mut [Vec<f32>], terms: Vec<Vec<f32>>| {
        rows.iter_mut().flatten().zip(terms.iter().flatten()).for_each(|(value, term)| *value += term);
    };

    let (width, embedding, mut largest) = (key("embedding_length") as usize, weights("token_embd"), 0.0_f32);
    let head = width / key("attention.head_count") as usize;
    let mut residual: Vec<_> =
        tokens.iter().map(|&token| embedding[token as usize * width..][..width].to_vec()).collect();
    for layer in 0..key("block_count") as usize {
        let name = |name: &str| format!("blk.{layer}.{name}");
        let input = norm(&name("attn_norm"), &residual);
        let [mut queries, mut keys, values] = ["attn_q", "attn_k", "attn_v"].map(|part| multiply(&name(part), &input));
        [&mut queries, &mut keys].into_iter().for_each(|rows| rotate(rows, head, key("rope.freq_base")));
        add(&mut residual, multiply(&name("attn_output"), &attend(&queries, &keys, &values, head)));

        let input = norm(&name("ffn_norm"), &residual);
        let [gates, mut hidden] = ["ffn_gate", "ffn_up"].map(|part| multiply(&name(part), &input));
        let pairs = hidden.iter_mut().flatten().zip(gates.iter().flatten());
        pairs.for_each(|(value, gate)| *value *= gate / (1.0 + (-gate).exp()));
        add(&mut residual, multiply(&name("ffn_down"), &hidden));
        largest = residual.iter().flatten().fold(largest, |largest, value| largest.max(value.abs()));
    }
    (multiply("token_embd", &norm("output_norm", &residual)).concat(), largest)
}

fn rotate(rows: &mut [Vec<f32>], head: usize, base: f32) {
    for (position, row) in rows.iter_mut().enumerate() {
        for (index, pair) in row.chunks_mut(2).enumerate() {
            let (sin, cos) = (position as f32 * base.powf(-((2 * index % head) as f32) / head as f32)).sin_cos();
            (pair[0], pair[1]) = (pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos);
        }
    }
}

fn attend(queries: &[Vec<f32>], keys: &[Vec<f32>], values: &[Vec<f32>], head: usize) -> Vec<Vec<f32>> {
    let group = queries[0].len() / keys[0].len();
    let one_head = |position: usize, index: usize, query: &[f32]| {
        let first = index / group * head;
        let score = |key: &Vec<f32>| dot(query, &key[first..][..head]) / (head as f32).sqrt();
        let scores: Vec<_> = keys[..=position].iter().map(score).collect();
        let most = scores.iter().copied().fold(f32::MIN, f32::max);
        let shares: Vec<_> = scores.iter().map(|score| (score - most).exp()).collect();
        let total: f32 = shares.iter().sum();
        let mean = move |at| shares.iter().zip(values).map(|(share, value)| share * value[at]).sum::<f32>() / total;
        (first..first + head).map(mean)
    };
    let row = |(position, row): (usize, &Vec<f32>)| {
        row.chunks(head).enumerate().flat_map(|(index, query)| one_head(position, index, query)).collect()
    };
    queries.iter().enumerate().map(row).collect()
}
