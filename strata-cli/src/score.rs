//! `strata score`: a text's perplexity, and its logits as a NumPy file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use strata_model::Output;
use strata_runtime::score::{Pass, score};

use crate::input;
use crate::load::ModelArgs;
use crate::saved_logits::{NPY_MAGIC, SavedLogits};
use crate::terminal::{self, out};

const NPY_FIELDS: &str = "{'descr': '<f4', 'fortran_order': False, 'shape': ";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// The text to score; - reads stdin
    #[arg(long, value_name = "FILE", group = "input")]
    text: Option<PathBuf>,
    /// A JSON array of token ids to score
    #[arg(long, value_name = "IDS.json", group = "input")]
    tokens: Option<PathBuf>,
    /// Save the f32 logits that follow every token
    #[arg(long, value_name = "OUT.npy")]
    logits: Option<PathBuf>,
    /// Report KL divergence and top-1 agreement against logits saved from the same tokens
    #[arg(long, value_name = "SAVED.npy")]
    against: Option<PathBuf>,
    /// Read the input as a prompt, N tokens at a time
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    chunk: u32,
    /// Read it as generated tokens, in windows of N rows
    #[arg(long, value_name = "N", conflicts_with = "chunk", value_parser = clap::value_parser!(u8).range(1..=8))]
    window: Option<u8>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let text = args.text.as_deref().map(input::text).transpose()?;
    let ids = args.tokens.as_deref().map(input::tokens).transpose()?;
    args.model.spec = 1;
    let prepared = args.model.prepare()?;
    let tokens = match text {
        Some(text) => prepared.model.tokenizer()?.encode_prompt(&text),
        None => ids.unwrap_or_default(),
    };
    let open = |path| SavedLogits::open(path, tokens.len(), prepared.model.vocabulary);
    let mut reference = args.against.as_deref().map(open).transpose()?;
    let pass = args.window.map_or(Pass::Chunks(args.chunk as usize), |rows| Pass::Windows(rows.into()));
    let inputs = prepared.model.all_files().chain(args.text.as_deref()).chain(args.tokens.as_deref());
    let inputs = inputs.chain(args.against.as_deref());
    let create = |path| NpyWriter::create(path, inputs, tokens.len(), prepared.model.vocabulary);
    let mut saved = args.logits.as_deref().map(create).transpose()?;
    let mut runner = prepared.load_runner()?;

    let bar = terminal::tokens_bar("Scoring", tokens.len());
    let score = score(&mut runner, &tokens, pass, |logits| {
        bar.inc(1);
        reference.iter_mut().for_each(|reference| reference.compare(logits));
        if let Some(saved) = &mut saved {
            saved.push(logits);
        }
    })?;
    drop(bar);
    let agreement = reference.map(SavedLogits::finish).transpose()?;
    saved.map_or(Ok(()), NpyWriter::finish)?;
    out!("perplexity {:.4} over {} tokens", score.perplexity, score.tokens)?;
    if let Some(agreement) = agreement {
        // Rounding can leave identical distributions just under zero.
        out!("KL divergence {:.6}", agreement.kl_divergence().max(0.0))?;
        out!("top-1 agreement {:.2}%", 100.0 * agreement.top_1())?;
    }
    Ok(())
}

/// Writes a version 1.0 `.npy` file of little-endian f32 rows, which appears only once it is whole.
struct NpyWriter<'a> {
    path: &'a Path,
    /// A row's error waits here for `finish`.
    output: io::Result<Output>,
}

impl<'a> NpyWriter<'a> {
    fn create(path: &'a Path, inputs: impl Iterator<Item = &'a Path>, rows: usize, columns: usize) -> Result<Self> {
        let fields = format!("{NPY_FIELDS}({rows}, {columns}), }}");
        // Padded so that the data starts at byte 128.
        let header = format!("{fields:<117}\n");
        let mut output = Output::create(path, inputs, holds_logits)?;
        let written =
            output.write_all(&[NPY_MAGIC, &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat());
        Ok(Self { path, output: written.map(|()| output) })
    }

    fn push(&mut self, row: &[f32]) {
        if let Ok(Err(error)) = self.output.as_mut().map(|output| output.write_all(bytemuck::cast_slice(row))) {
            self.output = Err(error);
        }
    }

    fn finish(self) -> Result<()> {
        Ok(self.output.with_context(|| format!("cannot write {}", self.path.display()))?.commit()?)
    }
}

/// Whether a file starts as those that are written here.
fn holds_logits(path: &Path) -> bool {
    let mut start = [0; NPY_MAGIC.len() + size_of::<u16>() + NPY_FIELDS.len()];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && start.starts_with(NPY_MAGIC) && start.ends_with(NPY_FIELDS.as_bytes())
}
