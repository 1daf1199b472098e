//! `strata score`: a text's perplexity, and its logits as a NumPy file.

use std::fs::File;
use std::io::{self, Write};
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
    let text = args.text.as_deref().map(input::text).transpose()?;
    let ids = args.tokens.as_deref().map(input::tokens).transpose()?;
    args.model.spec = 1;
    let prepared = args.model.prepare()?;
    let tokens = match text {
        Some(text) => prepared.model.tokenizer()?.encode_prompt(&text),
        None => ids.unwrap_or_default(),
    };
    let pass = args.window.map_or(Pass::Chunks(args.chunk as usize), |rows| Pass::Windows(rows.into()));
    let mut runner = prepared.load_runner()?;

    let mut saved = args.logits.as_deref().map(|path| NpyWriter { path, rows: tokens.len(), file: None });
    let bar = terminal::tokens_bar("Scoring", tokens.len());
    let score = score(&mut runner, &tokens, pass, |logits| {
        bar.inc(1);
        if let Some(saved) = &mut saved {
            saved.push(logits);
        }
    })?;
    drop(bar);
    saved.map_or(Ok(()), NpyWriter::finish)?;
    Ok(out!("perplexity {:.4} over {} tokens", score.perplexity, score.tokens)?)
}

/// Writes a version 1.0 `.npy` file of little-endian f32 rows.
struct NpyWriter<'a> {
    path: &'a Path,
    rows: usize,
    /// Made with the first row, so that refused input leaves an older file as it was. An error waits for `finish`.
    file: Option<io::Result<File>>,
}

impl NpyWriter<'_> {
    fn push(&mut self, row: &[f32]) {
        let file = self.file.take().unwrap_or_else(|| self.create(row.len()));
        self.file = Some(file.and_then(|mut file| file.write_all(bytemuck::cast_slice(row)).map(|()| file)));
    }

    fn create(&self, columns: usize) -> io::Result<File> {
        let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {columns}), }}", self.rows);
        // Padded so that the data starts at byte 128.
        let header = format!("{fields:<117}\n");
        let mut file = File::create(self.path)?;
        file.write_all(&[b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat())?;
        Ok(file)
    }

    fn finish(self) -> Result<()> {
        self.file.transpose().map(drop).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
