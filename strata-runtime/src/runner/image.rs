//! Lays weights out in one buffer, then packs them into it on all threads.
//!
//! Weights go from the file through a small buffer for each thread, so the host keeps no copy of what a GPU holds.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPool;
use strata_kernels::ops::STRIP_ROWS;
use strata_kernels::{Buffer, Device, Format, pack};
use strata_model::layers::Vector;
use strata_model::{Blobs, Tensor};

use super::error::Result;
use super::staging::Staging;

/// Roughly how much is read at a time, which is little enough to be packed from the core's own cache.
const PIECE_BYTES: usize = 256 << 10;
/// Roughly how much is copied to a GPU at a time.
const BATCH_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 256;

/// The contents that a buffer will have.
#[derive(Default)]
pub(super) struct Image {
    /// Ascending and disjoint.
    pieces: Vec<Piece>,
    /// The next piece starts here or later.
    floor: usize,
}

struct Piece {
    place: Range<usize>,
    source: Source,
}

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
pub(super) struct Recoding {
    pub format: Format,
    encode: fn(&[f32], &mut [u8]),
}

impl Recoding {
    pub const HALVES: Self = Self { format: Format::F16, encode: Format::narrow };
    pub const SKETCH: Self = Self { format: Format::Q2_0, encode: Format::sketch };

    fn apply(self, matrix: &Tensor, rows: &[u8]) -> Vec<u8> {
        let (rows, row_bytes) = (rows.chunks(matrix.row_bytes()), self.format.row_bytes(matrix.inputs()));
        let (mut values, mut recoded) = (vec![0.0; matrix.inputs()], vec![0; rows.len() * row_bytes]);
        for (row, recoded) in rows.zip(recoded.chunks_mut(row_bytes)) {
            matrix.format().decode(row, &mut values);
            (self.encode)(&values, recoded);
        }
        recoded
    }
}

impl Image {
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

    /// Builds the buffer in the device's memory. `progress` is told of each further stretch of bytes.
    pub fn load(&self, device: &Device, pool: &ThreadPool, progress: &(dyn Fn(usize) + Sync)) -> Result<Buffer> {
        let buffer = device.allocate(self.bytes())?;
        let filled = pool.install(|| self.fill(&buffer, device.gpu().map(|_| device), progress));
        device.synchronize()?;
        filled.map(|()| buffer)
    }

    /// Fills a new buffer on the current thread pool. It is in host memory, unless its `gpu` is given to queue copies.
    pub fn fill(&self, buffer: &Buffer, gpu: Option<&Device>, progress: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let batches: Vec<_> =
            self.pieces.chunk_by(|a, b| a.place.start / BATCH_BYTES == b.place.start / BATCH_BYTES).collect();
        let largest = batches.iter().map(|batch| span(batch).len()).max().unwrap_or(0);
        let next = AtomicUsize::new(0);
        let work = || {
            // While one is being copied, the other is filled.
            let mut stagings = Vec::new();
            let mut rows = Vec::new();
            while let Some(batch) = batches.get(next.fetch_add(1, Ordering::Relaxed)) {
                let span = span(batch);
                let target = buffer.range::<u8>(span.start, span.len());
                if let Some(device) = gpu {
                    if stagings.len() < 2 {
                        stagings.push(Staging::new(device, largest)?);
                    }
                    stagings.rotate_right(1);
                    fill(batch, stagings[0].open()?, &mut rows)?;
                    // SAFETY: the range is this batch's own, and dropping a buffer waits for the copies.
                    unsafe { stagings[0].send(target, span.len()) }?;
                } else {
                    // SAFETY: the buffer is in host memory, and each batch has its own range and one thread.
                    fill(batch, unsafe { std::slice::from_raw_parts_mut(target, span.len()) }, &mut rows)?;
                }
                progress(span.len());
            }
            Result::<()>::Ok(())
        };
        rayon::broadcast(|_| work().inspect_err(|_| next.store(batches.len(), Ordering::Relaxed))).into_iter().collect()
    }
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
                pack::pack(format, matrix.inputs(), 0..outputs.len(), row, bytes);
            }
        }
    }
    Ok(())
}
