//! Reads prompts, token lists and pictures as people save them. Every input file but the model comes through here.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use strata_model::Part;

/// Far more than any context holds, so that an endless or mistaken input is refused before it fills memory.
pub const MOST_BYTES: u64 = 64 << 20;
/// After this long, a pipe that has not ended may be one that nobody writes to.
const PIPE_PATIENCE: Duration = Duration::from_secs(2);

pub fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0"].iter().any(|name| path == *name)
}

fn name(path: &Path) -> String {
    if path == "-" { "the input".to_owned() } else { path.display().to_string() }
}

/// The bytes of a file, or of stdin for `-`.
fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MOST_BYTES + 1).read_to_end(&mut bytes);
    let count =
        if path == "-" { read(&mut io::stdin()) } else { File::open(path).and_then(|mut file| read(&mut file)) };
    let count = count.with_context(|| format!("cannot read {}", name(path)))?;
    ensure!(count as u64 <= MOST_BYTES, "{} is over 64 MiB; make it smaller", name(path));
    Ok(bytes)
}

/// A file's text, with Unix line ends. A byte-order mark chooses UTF-16.
pub fn text(path: &Path) -> Result<String> {
    let bytes = bytes(path)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), "{} is not UTF-8 text; save it again as UTF-8", name(path));
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The text that is piped in, if there is any. It is awaited however slow its writer is, since giving up would drop it.
pub fn piped() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let (done, waiting) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if waiting.recv_timeout(PIPE_PATIENCE) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("waiting for the piped input to end; if there is none, add `< /dev/null`");
        }
    });
    let text = text(Path::new("-"));
    drop(done);
    Ok(Some(text?).filter(|text| !text.is_empty()))
}

/// A picture's file, which the engine decodes.
pub fn picture(path: &Path) -> Result<Part> {
    Ok(Part::Picture(bytes(path)?.into()))
}

/// A JSON array of token ids.
pub fn tokens(path: &Path) -> Result<Vec<u32>> {
    let context = || format!("{} is not a JSON array of token ids, such as [760, 6511, 314]", name(path));
    serde_json::from_str(&text(path)?).with_context(context)
}
