//! `strata score`: a text's perplexity, and its logits as a NumPy file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use strata_runtime::score::{Pass, score};

use crate::input;
use crate::load::ModelArgs;
use crate::terminal::{self, out};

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
    let (text, ids) = (args.text.as_deref().map(input::text), args.tokens.as_deref().map(input::tokens));
    let (text, ids) = (text.transpose()?, ids.transpose()?);
    args.model.spec = 1;
    let prepared = args.model.prepare()?;
    let tokens = match text {
        Some(text) => {
            let tokenizer = prepared.model.tokenizer()?;
            tokenizer.bos().into_iter().chain(tokenizer.encode(&text)).collect()
        }
        None => ids.unwrap_or_default(),
    };
    let pass = args.window.map_or(Pass::Chunks(args.chunk as usize), |rows| Pass::Windows(rows.into()));
    let mut runner = prepared.load_runner()?;

    // The file is made with the first logits, so that refused input leaves an older one as it was.
    let mut file: io::Result<Option<BufWriter<File>>> = Ok(None);
    let bar = terminal::tokens_bar("Scoring", tokens.len());
    let score = score(&mut runner, &tokens, pass, |logits| {
        bar.inc(1);
        let Some(path) = &args.logits else { return };
        file = std::mem::replace(&mut file, Ok(None)).and_then(|file| {
            let mut file = file.map_or_else(|| create_npy(path, tokens.len(), logits.len()), Ok)?;
            file.write_all(bytemuck::cast_slice(logits))?;
            Ok(Some(file))
        });
    })?;
    drop(bar);
    if let Some(path) = &args.logits {
        let flushed = file.and_then(|file| file.map_or(Ok(()), |mut file| file.flush()));
        flushed.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(out!("perplexity {:.4} over {} tokens", score.perplexity, score.tokens)?)
}

/// Starts a version 1.0 `.npy` file of little-endian f32 rows.
fn create_npy(path: &Path, rows: usize, columns: usize) -> io::Result<BufWriter<File>> {
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    // Padded so that the data starts at byte 128.
    let header = format!("{fields:<117}\n");
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(&[b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat())?;
    Ok(file)
}
