//! Writes the twin: a model with Flash-Next's tensors, shapes, mix of storage types and routing statistics.
//!
//! Its text means nothing; it is for measuring speed. Under greedy decoding token i is followed by token i + 1, so a
//! prompt for it is a run of consecutive ids. This is a crate of its own so that other chores build without the engine.

mod metadata;
#[cfg(test)]
mod routing;
mod tensors;
mod walk;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use strata_kernels::Format;
use strata_model::gguf::{Metadata, Writer};

use crate::tensors::Tensor;
use crate::walk::{VOCABULARY, Walk};

/// Write a synthetic model with Flash-Next's shapes, storage types and routing
#[derive(Parser)]
#[command(bin_name = "cargo xtask twin")]
struct Args {
    /// Where to write it: 43 GB in all, or 9 GB with four layers
    folder: PathBuf,
    /// Layers, a multiple of four
    #[arg(long, default_value_t = 48, value_parser = clap::value_parser!(u32).range(4..=48))]
    layers: u32,
    /// Storage type of the experts' gate and up matrices, such as IQ2_XS or IQ3_S
    #[arg(long, default_value = "Q2_0", value_parser = |name: &str| name.parse::<Format>().map_err(|e| e.to_string()))]
    experts: Format,
    /// Rows for each head of the n-gram table; the real model has 20,000,000
    #[arg(long, default_value_t = 1_000_000)]
    table_rows: u32,
    /// Chooses the weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let Args { folder, layers, experts, table_rows, seed } = Args::parse();
    ensure!(layers % 4 == 0, "--layers must be a multiple of four");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let walk = Walk::new(seed, VOCABULARY);
    let write = |name: &str, metadata, tensors: &[Tensor]| write(&folder.join(name), metadata, tensors, &walk, seed);

    let heads = metadata::table_heads(table_rows);
    let body = tensors::body(layers, experts, tensors::MIX_SEED);
    let shard = |number, metadata| metadata::shard(metadata, number, body.len() + 1);
    write("twin-00001-of-00002.gguf", shard(0, metadata::model(layers, &heads)), &body)?;
    write("twin-00002-of-00002.gguf", shard(1, Metadata::default()), &[tensors::table(heads.iter().sum())])?;
    write("mtp-twin.gguf", metadata::sizes(layers, &heads, true), &tensors::draft(layers))?;
    write("mmproj-twin.gguf", metadata::tower(), &tensors::tower())
}

fn write(path: &Path, metadata: Metadata, tensors: &[Tensor], walk: &Walk, seed: u64) -> Result<()> {
    let mut writer = Writer::new(metadata);
    for tensor in tensors {
        writer.tensor(&tensor.name, tensor.format, &tensor.shape, move |row, out| tensor.fill(walk, seed, row, out));
    }
    writer.write(path)?;
    println!("{}: {} tensors, {:.2} GB", path.display(), tensors.len(), fs::metadata(path)?.len() as f64 / 1e9);
    Ok(())
}
