//! A prompt as the scheduler reads it: a token for every row, and pictures that are known by their content.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use strata_model::Pixels;

use crate::Result;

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
    decoded: Arc<Decoded>,
}

struct Decoded {
    file: Arc<[u8]>,
    pixels: Pixels,
}

impl Placed {
    pub(crate) fn pixels(&self) -> &Pixels {
        &self.decoded.pixels
    }

    pub(crate) fn end(&self) -> usize {
        self.start + self.pixels().cells()
    }
}

impl Prompt {
    /// How many of the first `limit` rows are the same in both prompts.
    pub(crate) fn common_length(&self, other: &Self, limit: usize) -> usize {
        const BLOCK: usize = 256;
        let same = |(a, b): &(&Placed, &Placed)| a.start == b.start && Arc::ptr_eq(&a.decoded, &b.decoded);
        let shared = self.pictures.iter().zip(&other.pictures).take_while(same).count();
        let differing = [self, other].into_iter().filter_map(|prompt| prompt.pictures.get(shared));
        let limit = differing.fold(limit.min(self.tokens.len()), |limit, picture| limit.min(picture.start));

        // Whole blocks compare at memory speed.
        let (a, b) = (&self.tokens[..limit], &other.tokens);
        let skipped = BLOCK * a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK)).take_while(|(a, b)| a == b).count();
        skipped + a[skipped..].iter().zip(&b[skipped..]).take_while(|(a, b)| a == b).count()
    }
}

/// Decodes pictures, and finds again those that some prompt still holds. So equal files are one picture.
pub(crate) struct Gallery {
    max_pixels: usize,
    known: Mutex<Vec<Weak<Decoded>>>,
}

impl Gallery {
    pub(crate) fn new(max_pixels: usize) -> Self {
        Self { max_pixels, known: Mutex::default() }
    }

    /// The length that [`Self::expand`] will give, from the pictures' headers alone.
    pub(crate) fn length(&self, prompt: &strata_model::Prompt) -> Result<usize> {
        let mut cells = prompt.pictures.iter().map(|(_, file)| Pixels::count_tokens(file, self.max_pixels));
        cells.try_fold(prompt.tokens.len(), |length, cells| Ok(length + cells.map_err(refused)? - 1))
    }

    /// Decodes the pictures, and repeats each one's placeholder once for every cell.
    pub(crate) fn expand(&self, prompt: strata_model::Prompt) -> Result<Prompt> {
        let mut expanded = Prompt { boundaries: prompt.boundaries, ..Prompt::default() };
        let mut copied = 0;
        for (index, file) in prompt.pictures {
            expanded.tokens.extend(&prompt.tokens[copied..index]);
            let picture = Placed { start: expanded.tokens.len(), decoded: self.decode(file)? };
            expanded.tokens.resize(picture.end(), prompt.tokens[index]);
            for boundary in expanded.boundaries.iter_mut().filter(|boundary| **boundary > picture.start) {
                *boundary += picture.pixels().cells() - 1;
            }
            expanded.pictures.push(picture);
            copied = index + 1;
        }
        expanded.tokens.extend(&prompt.tokens[copied..]);
        Ok(expanded)
    }

    fn decode(&self, file: Arc<[u8]>) -> Result<Arc<Decoded>> {
        // The lock is held throughout, so that a file is decoded once and only one is at full size at a time.
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|decoded| decoded.strong_count() > 0);
        if let Some(decoded) = known.iter().filter_map(Weak::upgrade).find(|decoded| decoded.file == file) {
            return Ok(decoded);
        }
        let decoded = Arc::new(Decoded { pixels: Pixels::decode(&file, self.max_pixels).map_err(refused)?, file });
        known.push(Arc::downgrade(&decoded));
        Ok(decoded)
    }
}

/// A bad picture is the request's fault, not the model's.
fn refused(error: strata_model::Error) -> crate::Error {
    crate::Error::Invalid(error.to_string())
}
