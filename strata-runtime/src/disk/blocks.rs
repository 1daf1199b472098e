//! What is in a file of the cache: a piece of an image, cut into blocks that can be read and checked apart.
//!
//! Each block is followed by a trailer. Its checksum also covers the file's key and the block's place, so sound bytes
//! in the wrong place are damage too.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use positioned_io::ReadAt;
use strata_kernels::platform;

use super::keys::Name;

pub(super) const VERSION: u16 = 1;
const MAGIC: [u8; 4] = *b"STKV";
const BLOCK_BYTES: usize = 2 << 20;
const TRAILER_BYTES: usize = 16;
/// The room that a block needs in RAM.
pub(super) const BUFFER_BYTES: usize = BLOCK_BYTES + TRAILER_BYTES;

/// What is known of a checkpoint besides its memory. A page has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    /// The next token's position.
    pub position: u32,
    /// Whether other conversations are likely to start from it.
    pub shared: bool,
}

/// A range of one file's piece.
pub(super) struct Block {
    pub name: Name,
    pub range: Range<usize>,
}

pub(super) fn file_bytes(piece_bytes: usize) -> u64 {
    (piece_bytes + piece_bytes.div_ceil(BLOCK_BYTES) * TRAILER_BYTES) as u64
}

impl Block {
    pub fn all(name: Name, piece_bytes: usize) -> impl Iterator<Item = Self> {
        let block = move |start| Self { name, range: start..piece_bytes.min(start + BLOCK_BYTES) };
        (0..piece_bytes).step_by(BLOCK_BYTES).map(block)
    }

    /// Appends the block, which is at the start of `buffer`.
    pub fn write(&self, file: &mut File, buffer: &mut [u8], label: Label) -> io::Result<()> {
        let buffer = &mut buffer[..self.range.len() + TRAILER_BYTES];
        let (contents, trailer) = buffer.split_at_mut(self.range.len());
        trailer.copy_from_slice(&self.trailer(contents, label));
        file.write_all(buffer)
    }

    /// Reads the block to the start of `buffer`, and checks it.
    pub fn read(&self, file: &File, buffer: &mut [u8]) -> io::Result<Label> {
        let (offset, buffer) = (file_bytes(self.range.start), &mut buffer[..self.range.len() + TRAILER_BYTES]);
        // Left to itself, the system would ask the disk for a small part at a time.
        platform::prefetch(file, offset as usize, buffer.len());
        file.read_exact_at(offset, buffer)?;
        let (contents, trailer) = buffer.split_at(self.range.len());
        let position = u32::from_le_bytes([trailer[8], trailer[9], trailer[10], trailer[11]]);
        let label = Label { position, shared: trailer[6] != 0 };
        if trailer != self.trailer(contents, label) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong"));
        }
        Ok(label)
    }

    fn trailer(&self, contents: &[u8], label: Label) -> Vec<u8> {
        let flags = u16::from(label.shared).to_le_bytes();
        let mut trailer = [&MAGIC[..], &VERSION.to_le_bytes(), &flags, &label.position.to_le_bytes()].concat();
        let mut hasher = crc32fast::Hasher::new();
        for bytes in [&self.name.key.0[..], &(self.range.start as u64).to_le_bytes(), contents, &trailer] {
            hasher.update(bytes);
        }
        trailer.extend(hasher.finalize().to_le_bytes());
        trailer
    }
}
