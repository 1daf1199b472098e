//! Reads prompts and token lists as people save them. Every file that the user supplies as text comes through here.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Far more than any context holds, so that an endless or mistaken input is refused before it fills memory.
const MOST_BYTES: u64 = 64 << 20;

/// The text of a file, or of stdin for `-`, with Unix line ends. A byte-order mark chooses UTF-16.
pub fn text(path: &Path) -> Result<String> {
    let (name, source): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
        Some("-") => ("the input".to_owned(), Ok(Box::new(io::stdin()))),
        _ => (path.display().to_string(), std::fs::File::open(path).map(|file| Box::new(file) as _)),
    };
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    ensure!(
        read.with_context(|| format!("cannot read {name}"))? as u64 <= MOST_BYTES,
        "{name} is over 64 MiB; shorten it"
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), "{name} is not UTF-8 text; save it again with the encoding UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A JSON array of token ids.
pub fn tokens(path: &Path) -> Result<Vec<u32>> {
    let context = || format!("{} is not a JSON array of token ids, such as [760, 6511, 314]", path.display());
    serde_json::from_str(&text(path)?).with_context(context)
}
