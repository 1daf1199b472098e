//! A prompt as the scheduler reads it: a token for every row, and pictures that are known by their content.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use sha2::{Digest as _, Sha256};
use strata_model::Pixels;

use crate::Result;

/// The most pixel data that waits for the tower. A picture that has dropped out is decoded again when its turn comes.
const DECODED_BYTES: usize = 64 << 20;
/// How many files are remembered as sound, so that a follow-up decodes none of its earlier pictures.
const KNOWN_FILES: usize = 4096;

/// A file's SHA-256. One user must not be able to make a file that passes for another's.
type Digest = [u8; 32];

#[derive(Default)]
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// Where each turn but the first starts, ascending.
    pub boundaries: Vec<usize>,
    /// Ascending.
    pub pictures: Vec<Placed>,
}

/// A picture in a prompt. Its cells take the places of as many placeholder tokens.
pub(crate) struct Placed {
    pub start: usize,
    cells: usize,
    pub digest: Digest,
    /// Only a request's own prompt has it. What the prefix cache keeps of a picture is its digest.
    source: Option<Source>,
}

struct Source {
    file: Arc<[u8]>,
    max_pixels: usize,
    decoded: Weak<Pixels>,
}

impl Placed {
    pub(crate) fn pixels(&self) -> Result<Arc<Pixels>, strata_model::Error> {
        let Source { file, max_pixels, decoded } = self.source.as_ref().expect("only requests encode pictures");
        decoded.upgrade().map_or_else(|| Pixels::decode(file, *max_pixels).map(Arc::new), Ok)
    }

    pub(crate) fn end(&self) -> usize {
        self.start + self.cells
    }
}

impl Prompt {
    /// How many of the first `limit` rows are the same in both prompts.
    pub(crate) fn common_length(&self, other: &Self, limit: usize) -> usize {
        const BLOCK: usize = 256;
        let same = |(a, b): &(&Placed, &Placed)| a.start == b.start && a.digest == b.digest;
        let shared = self.pictures.iter().zip(&other.pictures).take_while(same).count();
        let differing = [self, other].into_iter().filter_map(|prompt| prompt.pictures.get(shared));
        let limit = differing.fold(limit.min(self.tokens.len()), |limit, picture| limit.min(picture.start));

        // Whole blocks compare at memory speed.
        let (a, b) = (&self.tokens[..limit], &other.tokens);
        let skipped = BLOCK * a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK)).take_while(|(a, b)| a == b).count();
        skipped + a[skipped..].iter().zip(&b[skipped..]).take_while(|(a, b)| a == b).count()
    }

    /// The same prompt for comparing with others, which keeps no picture's file alive.
    pub(crate) fn without_files(self: &Arc<Self>) -> Arc<Self> {
        if self.pictures.iter().all(|picture| picture.source.is_none()) {
            return self.clone();
        }
        let pictures = self.pictures.iter().map(|picture| Placed { source: None, ..*picture }).collect();
        Arc::new(Self { tokens: self.tokens.clone(), boundaries: self.boundaries.clone(), pictures })
    }
}

/// Checks and decodes pictures, and keeps the latest ones for the tower.
pub(crate) struct Gallery {
    max_pixels: usize,
    /// Held while a file is decoded, so that only one is at full size. Decoding waits for no thread pool.
    turn: Mutex<()>,
    /// The files that have been decoded, latest first.
    known: Mutex<VecDeque<(Digest, Option<Arc<Pixels>>)>>,
}

impl Gallery {
    pub(crate) fn new(max_pixels: usize) -> Self {
        Self { max_pixels, turn: Mutex::default(), known: Mutex::default() }
    }

    /// The length that [`Self::expand`] will give, from the pictures' headers alone.
    pub(crate) fn length(&self, prompt: &strata_model::Prompt) -> Result<usize> {
        prompt.pictures.iter().try_fold(prompt.tokens.len(), |length, (_, file)| Ok(length + self.cells(file)? - 1))
    }

    /// Checks that the pictures can be decoded, and repeats each one's placeholder once for every cell.
    pub(crate) fn expand(&self, prompt: strata_model::Prompt) -> Result<Prompt> {
        let files: Vec<_> = prompt.pictures.iter().map(|(_, file)| file.clone()).collect();
        let mut expanded = self.outline(prompt)?;
        for (picture, file) in expanded.pictures.iter_mut().zip(files) {
            let decoded = self.decode(&file, picture.digest)?;
            picture.source = Some(Source { file, max_pixels: self.max_pixels, decoded });
        }
        Ok(expanded)
    }

    /// As [`Self::expand`], for a prompt whose pictures will not be encoded.
    pub(crate) fn outline(&self, prompt: strata_model::Prompt) -> Result<Prompt> {
        let mut expanded = Prompt { boundaries: prompt.boundaries, ..Prompt::default() };
        let mut copied = 0;
        for (index, file) in prompt.pictures {
            expanded.tokens.extend(&prompt.tokens[copied..index]);
            let (start, cells) = (expanded.tokens.len(), self.cells(&file)?);
            expanded.tokens.resize(start + cells, prompt.tokens[index]);
            for boundary in expanded.boundaries.iter_mut().filter(|boundary| **boundary > start) {
                *boundary += cells - 1;
            }
            expanded.pictures.push(Placed { start, cells, digest: Sha256::digest(&file).into(), source: None });
            copied = index + 1;
        }
        expanded.tokens.extend(&prompt.tokens[copied..]);
        Ok(expanded)
    }

    pub(crate) fn check(&self, file: &[u8]) -> Result<()> {
        self.decode(file, Sha256::digest(file).into()).map(drop)
    }

    fn cells(&self, file: &[u8]) -> Result<usize> {
        Pixels::count_tokens(file, self.max_pixels).map_err(refused)
    }

    /// Decodes a file unless it is known to be sound, and gives its pixels for as long as they are kept.
    fn decode(&self, file: &[u8], digest: Digest) -> Result<Weak<Pixels>> {
        let find = || {
            let known = lock(&self.known);
            let (_, pixels) = known.iter().find(|(other, _)| *other == digest)?;
            Some(pixels.as_ref().map(Arc::downgrade).unwrap_or_default())
        };
        if let Some(decoded) = find() {
            return Ok(decoded);
        }
        let _turn = lock(&self.turn);
        if let Some(decoded) = find() {
            return Ok(decoded);
        }
        let pixels = Arc::new(Pixels::decode(file, self.max_pixels).map_err(refused)?);
        let (mut known, mut bytes) = (lock(&self.known), 0);
        known.truncate(KNOWN_FILES - 1);
        known.push_front((digest, Some(pixels.clone())));
        for (_, kept) in known.iter_mut() {
            bytes += kept.as_ref().map_or(0, |pixels| pixels.bytes().len());
            kept.take_if(|_| bytes > DECODED_BYTES);
        }
        Ok(Arc::downgrade(&pixels))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A bad picture is the request's fault, not the model's.
fn refused(error: strata_model::Error) -> crate::Error {
    crate::Error::Invalid(error.to_string())
}
