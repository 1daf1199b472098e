//! A *routing trace*: the experts that a model's rows chose, and how many tokens were kept. It holds no text.
//!
//! The file is little-endian words: a tag, a version, and records. A record is its [`Kind`], the number of its words, those
//! words, and a checksum of all three. The first describes the layers.

mod recorder;
mod replay;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use strata_kernels::ops::{MAX_EXPERTS, MAX_PLACED_ROWS};

pub(super) use self::recorder::TraceRecorder;
pub use self::replay::Replay;
use super::demand::COUNTED_ROWS;
use super::directory::{Directory, LayerSize};
use super::dry::Use;

const TAG: [u8; 4] = *b"STXT";
const VERSION: u32 = 1;
/// Recording stops here, which is after more than 100,000 generated tokens of Flash-Next.
const MOST_BYTES: u64 = 256 << 20;
const MOST_LAYERS: usize = 256;
const MOST_BLOB_BYTES: usize = 256 << 20;
/// A *use* is one word: an expert's number through all layers, and below it this many bits for the rows that chose it.
const ROWS_BITS: u32 = 8;

/// What a record's words are.
#[derive(Clone, Copy)]
enum Kind {
    /// For each layer: its experts, how many a row chooses, and the bytes of one.
    Layers,
    /// A generated window's uses, layer after layer. The draft layer comes once for each step of drafting.
    Window,
    /// The number of tokens that were kept since the last such record.
    Kept,
    /// The number of rows of a prompt chunk that begins.
    Chunk,
    /// A use for each choice of that chunk's last rows in one layer, row after row.
    Choices,
}

/// Why a routing trace could not be recorded or read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
#[non_exhaustive]
pub enum TraceError {
    #[error("cannot use {} for a routing trace: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is not a routing trace", path.display())]
    Foreign { path: PathBuf },
    #[error("{} exists and is not a routing trace of this model, so it is left alone. Choose another name", path.display())]
    Occupied { path: PathBuf },
    #[error("another program is recording its routing in {}. Choose another name", path.display())]
    InUse { path: PathBuf },
    #[error("{} is a routing trace of version {version}, and this Strata reads version {VERSION}", path.display())]
    Version { path: PathBuf, version: u32 },
    #[error("the routing trace {} is damaged or cut short at byte {offset}. Copy it again, or record a new one", path.display())]
    Damaged { path: PathBuf, offset: usize },
    #[error("the routing trace {} has no generated tokens. Record a reply as well as its prompt", path.display())]
    NoTokens { path: PathBuf },
    #[error("routing can be recorded only if a GPU caches the model's experts, because it cannot hold them all")]
    NotCached,
}

impl TraceError {
    fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

/// The routing that [`RunnerOptions::routing_trace`](crate::RunnerOptions::routing_trace) recorded.
pub struct Trace {
    layers: Vec<LayerSize>,
    uses: Vec<u32>,
    steps: Vec<Step>,
}

enum Step {
    Window(Vec<Pass>),
    Kept(usize),
    Chunk(usize),
    Choices(Pass),
}

/// One layer's uses.
struct Pass {
    layer: usize,
    uses: Range<usize>,
}

impl Trace {
    /// Reads and checks a file.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        let bytes = File::open(path).and_then(|file| read_bytes(&file)).map_err(TraceError::io(path))?;
        let trace = Self::decode(&bytes, path)?;
        if trace.tokens() == 0 { Err(TraceError::NoTokens { path: path.to_owned() }) } else { Ok(trace) }
    }

    /// The experts of all layers.
    pub fn experts(&self) -> usize {
        self.layers.iter().map(|layer| layer.count).sum()
    }

    /// The generated tokens that were kept.
    pub fn tokens(&self) -> usize {
        self.steps.iter().map(|step| if let Step::Kept(tokens) = step { *tokens } else { 0 }).sum()
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self, TraceError> {
        let path = || path.to_owned();
        let mut rest = bytes.strip_prefix(&TAG).ok_or_else(|| TraceError::Foreign { path: path() })?;
        let damaged = |rest: &[u8]| TraceError::Damaged { path: path(), offset: bytes.len() - rest.len() };
        match take_word(&mut rest).ok_or_else(|| damaged(rest))? {
            VERSION => {}
            version => return Err(TraceError::Version { path: path(), version }),
        }
        let (start, layers) = (rest, take_record(&mut rest).and_then(|(kind, words)| layers_of(kind, &words)));
        let directory = Directory::new(layers.ok_or_else(|| damaged(start))?, 0);
        let mut trace = Self { layers: directory.layers.clone(), uses: Vec::new(), steps: Vec::new() };
        while !rest.is_empty() {
            let (start, record) = (rest, take_record(&mut rest));
            let step = record.and_then(|(kind, words)| trace.step(kind, &words, &directory));
            trace.steps.push(step.ok_or_else(|| damaged(start))?);
        }
        Ok(trace)
    }

    /// Takes in a record's uses, if it makes sense.
    fn step(&mut self, kind: u32, words: &[u32], directory: &Directory) -> Option<Step> {
        match (kind, words) {
            (_, &[tokens]) if kind == Kind::Kept as u32 => {
                return (tokens <= MAX_PLACED_ROWS).then_some(Step::Kept(tokens as usize));
            }
            (_, &[rows]) if kind == Kind::Chunk as u32 => return Some(Step::Chunk(rows as usize)),
            _ => {}
        }
        let is_window = kind == Kind::Window as u32;
        let (mut passes, mut last_pass) = (Vec::<Pass>::new(), vec![0; directory.entries().len()]);
        for &word in words {
            let (expert, rows) = use_of(word);
            // An expert that comes again shows that its layer has run again.
            let is_repeated = *last_pass.get(expert).filter(|_| rows > 0)? == passes.len() && is_window;
            let (layer, index) = (directory.layer_of(expert), self.uses.len());
            match passes.last_mut().filter(|pass| pass.layer == layer && !is_repeated) {
                Some(pass) => pass.uses.end += 1,
                None => passes.push(Pass { layer, uses: index..index + 1 }),
            }
            last_pass[expert] = passes.len();
            self.uses.push(word);
        }
        if is_window {
            // Only the draft layer may be left out.
            return (passes.len() + 1 >= self.layers.len()).then_some(Step::Window(passes));
        }
        let [pass] = <[Pass; 1]>::try_from(passes).ok().filter(|_| kind == Kind::Choices as u32)?;
        let active = self.layers[pass.layer].active;
        (words.len().is_multiple_of(active) && words.len() <= COUNTED_ROWS * active).then_some(Step::Choices(pass))
    }

    fn uses(&self, pass: &Pass) -> impl Iterator<Item = Use> {
        self.uses[pass.uses.clone()].iter().map(|&word| use_of(word))
    }
}

/// Of any other kind of file, which may be huge, it reads only the start.
fn read_bytes(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(TAG.len() as u64).read_to_end(&mut bytes)?;
    file.take(if bytes == TAG { MOST_BYTES } else { 0 }).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn use_of(word: u32) -> Use {
    ((word >> ROWS_BITS) as usize, word as u16 % (1 << ROWS_BITS))
}

fn layers_of(kind: u32, words: &[u32]) -> Option<Vec<LayerSize>> {
    let (layers, []) = words.as_chunks() else { return None };
    let layer = |words: &[u32; 3]| {
        let [count, active, blob_bytes] = words.map(|word| word as usize);
        let is_sane = count <= MAX_EXPERTS as usize && (1..=count).contains(&active);
        (is_sane && (1..=MOST_BLOB_BYTES).contains(&blob_bytes)).then_some(LayerSize { count, active, blob_bytes })
    };
    (kind == Kind::Layers as u32 && (1..=MOST_LAYERS).contains(&layers.len()))
        .then(|| layers.iter().map(layer).collect())?
}

fn take_word(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes.split_off(..size_of::<u32>())?.try_into().ok()?))
}

/// The kind and the words of the next record, if it is whole.
fn take_record(bytes: &mut &[u8]) -> Option<(u32, Vec<u32>)> {
    let (start, kind, count) = (*bytes, take_word(bytes)?, take_word(bytes)?);
    let words = (0..count).map(|_| take_word(bytes)).collect::<Option<_>>()?;
    let checksum = crc32fast::hash(&start[..start.len() - bytes.len()]);
    (take_word(bytes)? == checksum).then_some((kind, words))
}

fn encode_record(kind: Kind, words: impl ExactSizeIterator<Item = u32>) -> Vec<u8> {
    let mut bytes: Vec<_> =
        [kind as u32, words.len() as u32].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}
