//! Lays weights out in one buffer, then packs them into it on all threads.
//!
//! Weights go from the file through a small buffer for each thread, so the host keeps no copy of what a GPU holds.

use std::cell::RefCell;
use std::ops::Range;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::ops::STRIP_ROWS;
use strata_kernels::{Buffer, Device, Format, pack};
use strata_model::layers::Vector;
use strata_model::{Blobs, Tensor};

use crate::runner::error::Result;
use crate::runner::memory::staging::Relay;

/// Roughly how much is read at a time, which is little enough to be packed from the core's own cache.
const PIECE_BYTES: usize = 256 << 10;
/// Roughly how much is copied to a GPU at a time.
const GPU_BATCH_BYTES: usize = 2 << 20;
/// Many huge pages, since two threads that first touch one together both have it cleared.
pub(crate) const RAM_BATCH_BYTES: usize = 16 << 20;
const ALIGNMENT: usize = 256;

/// Is told of each further stretch of bytes that has been loaded.
pub(crate) type Advance<'a> = &'a (dyn Fn(usize) + Sync);

/// The contents that a buffer will have.
#[derive(Clone, Default)]
pub(crate) struct Blueprint {
    /// Ascending and disjoint.
    pieces: Vec<Piece>,
    /// The next piece starts here or later.
    floor: usize,
}

#[derive(Clone)]
struct Piece {
    place: Range<usize>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Floats(Vector),
    /// An expert that is packed already.
    Blob(Blobs, usize),
    /// Some outputs of a matrix. Output `interleave * i + c` is row `i` of the matrix's `c`th part.
    Strips {
        matrix: Tensor,
        outputs: Range<usize>,
        interleave: usize,
        recoding: Option<Recoding>,
    },
}

/// A format that a matrix is turned into while it is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Recoding {
    pub format: Format,
    encode: fn(&[f32], &mut [u8]),
}

impl Recoding {
    pub const HALVES: Self = Self { format: Format::F16, encode: Format::narrow };
    pub const BYTES: Self = Self { format: Format::Q8_0, encode: Format::round_to_bytes };
    const SKETCH: Self = Self { format: Format::Q2_0, encode: Format::sketch };

    /// [`Self::SKETCH`], if the matrix can take it and is smaller for it.
    pub fn sketch_of(matrix: &Tensor) -> Option<Self> {
        let (format, inputs) = (Self::SKETCH.format, matrix.inputs());
        (inputs.is_multiple_of(format.block_weights()) && format.row_bytes(inputs) < matrix.row_bytes())
            .then_some(Self::SKETCH)
    }

    fn apply(self, matrix: &Tensor, rows: &[u8]) -> Vec<u8> {
        let (rows, row_bytes) = (rows.chunks(matrix.row_bytes()), self.format.row_bytes(matrix.inputs()));
        let (mut values, mut recoded) = (vec![0.0; matrix.inputs()], vec![0; rows.len() * row_bytes]);
        for (row, recoded) in rows.zip(recoded.chunks_mut(row_bytes)) {
            matrix.decode_row(row, &mut values);
            (self.encode)(&values, recoded);
        }
        recoded
    }
}

impl Blueprint {
    pub fn bytes(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.place.end).next_multiple_of(ALIGNMENT).max(self.floor)
    }

    /// Leaves a gap, so that what is appended next starts at `offset`.
    pub fn skip_to(&mut self, offset: usize) {
        assert!(offset >= self.bytes());
        self.floor = offset;
    }

    pub fn add_blob(&mut self, blobs: &Blobs, expert: usize) {
        let start = self.bytes();
        let place = start..start + blobs.mapped(expert).len();
        self.pieces.push(Piece { place, source: Source::Blob(blobs.clone(), expert) });
    }

    /// Appends a vector and gives its offset.
    pub fn add_floats(&mut self, vector: &Vector) -> usize {
        let start = self.bytes();
        self.pieces
            .push(Piece { place: start..start + size_of_val(&**vector), source: Source::Floats(vector.clone()) });
        start
    }

    /// Appends a matrix's pack, with the rows of its `interleave` parts taken in turn, and gives its offset.
    pub fn add_matrix(&mut self, matrix: &Tensor, interleave: usize) -> usize {
        self.add_recoded(matrix, interleave, None)
    }

    /// The same, in another format if one is given.
    pub fn add_recoded(&mut self, matrix: &Tensor, interleave: usize, recoding: Option<Recoding>) -> usize {
        let (start, format) = (self.bytes(), recoding.map_or(matrix.format(), |recoding| recoding.format));
        let offset = |output| start + pack::packed_bytes(format, matrix.inputs(), output);
        let step = PIECE_BYTES.div_ceil(pack::strip_bytes(matrix.format(), matrix.inputs())) * STRIP_ROWS as usize;
        for first in (0..matrix.outputs()).step_by(step) {
            let outputs = first..matrix.outputs().min(first + step);
            let place = offset(outputs.start)..offset(outputs.end);
            self.pieces.push(Piece {
                place,
                source: Source::Strips { matrix: matrix.clone(), outputs, interleave, recoding },
            });
        }
        start
    }

    /// Fills a new buffer of the device's own memory. `progress` is told of each further stretch of bytes.
    pub fn load(&self, device: &Device, buffer: &Buffer, threads: &ThreadPool, progress: Advance) -> Result<()> {
        if !device.has_own_memory() {
            return threads.install(|| self.fill_ram(buffer, progress));
        }
        let batches = self.batches(GPU_BATCH_BYTES);
        let largest = batches.iter().map(|batch| span(batch).len()).max().unwrap_or(0);
        let relay = Relay::new(device, threads.current_num_threads(), largest)?;
        let send = |batch: &[Piece], rows: &mut Vec<u8>| {
            let lane = rayon::current_thread_index().unwrap_or(0);
            relay.send(lane, &buffer.slice(span(batch)), |bytes| fill(batch, bytes, rows))?;
            progress(span(batch).len());
            Ok(())
        };
        threads.install(|| share_out(&batches, send))?;
        Ok(device.synchronize()?)
    }

    /// Fills a new buffer in host memory, from front to back, on the current thread pool.
    pub fn fill_ram(&self, buffer: &Buffer, progress: Advance) -> Result<()> {
        share_out(&self.batches(RAM_BATCH_BYTES), |batch, rows| {
            let mut part = buffer.slice(span(batch));
            // SAFETY: nothing reads the buffer before it is full, and each batch has its own range and one thread.
            fill(batch, unsafe { part.host_bytes_mut() }, rows)?;
            progress(span(batch).len());
            Ok(())
        })
    }

    /// Makes the contents of a range that starts with a piece and cuts none, on this thread.
    pub fn fill_range(&self, range: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        thread_local!(static ROWS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        ROWS.with_borrow_mut(|rows| fill(self.pieces_in(range), bytes, rows))
    }

    /// Starts reading the parts of the files that such a range is made from.
    pub fn prefetch(&self, range: Range<usize>) {
        for piece in self.pieces_in(range) {
            match &piece.source {
                Source::Blob(blobs, expert) => blobs.prefetch(*expert),
                Source::Strips { matrix, outputs, interleave: 1, .. } => matrix.prefetch_rows(outputs.clone()),
                _ => {}
            }
        }
    }

    fn pieces_in(&self, range: Range<usize>) -> &[Piece] {
        let before = |offset: usize| self.pieces.partition_point(|piece| piece.place.start < offset);
        &self.pieces[before(range.start)..before(range.end)]
    }

    fn batches(&self, bytes: usize) -> Vec<&[Piece]> {
        self.pieces.chunk_by(|a, b| a.place.start / bytes == b.place.start / bytes).collect()
    }
}

/// Hands batches to the threads in order, so that a disk is read from front to back. Each thread has room to read into.
fn share_out(batches: &[&[Piece]], work: impl Fn(&[Piece], &mut Vec<u8>) -> Result<()> + Sync) -> Result<()> {
    batches.iter().par_bridge().try_for_each_init(Vec::new, |rows, batch| work(batch, rows))
}

fn span(batch: &[Piece]) -> Range<usize> {
    batch[0].place.start..batch[batch.len() - 1].place.end
}

/// Writes adjacent pieces to `bytes`, which starts where the first does. `rows` is room to read into.
fn fill(batch: &[Piece], bytes: &mut [u8], rows: &mut Vec<u8>) -> Result<()> {
    let start = batch[0].place.start;
    for Piece { place, source } in batch {
        let bytes = &mut bytes[place.start - start..place.end - start];
        match source {
            Source::Floats(vector) => bytes.copy_from_slice(bytemuck::cast_slice(vector)),
            Source::Blob(blobs, expert) => blobs.read(*expert, bytes)?,
            Source::Strips { matrix, outputs, interleave, recoding } => {
                let (row_bytes, count) = (matrix.row_bytes(), outputs.len() / interleave);
                rows.resize(rows.len().max(outputs.len() * row_bytes), 0);
                for (part, rows) in rows.chunks_mut(count * row_bytes).take(*interleave).enumerate() {
                    let first = (part * matrix.outputs() + outputs.start) / interleave;
                    matrix.read_rows(first..first + count, rows)?;
                }
                let rows = &rows[..outputs.len() * row_bytes];
                let recoded = recoding.map(|recoding| (recoding.format, recoding.apply(matrix, rows)));
                let (format, rows) = recoded.as_ref().map_or((matrix.format(), rows), |(format, rows)| (*format, rows));
                let row_bytes = format.row_bytes(matrix.inputs());
                let row = |row: usize| &rows[(row % interleave * count + row / interleave) * row_bytes..][..row_bytes];
                match recoding {
                    Some(_) => pack::pack(format, matrix.inputs(), 0..outputs.len(), row, bytes),
                    None => matrix.pack(outputs.len(), row, bytes),
                }
            }
        }
    }
    Ok(())
}
