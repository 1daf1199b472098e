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
    },
    /// Some outputs of a matrix, as rough two-bit copies.
    Sketch {
        matrix: Tensor,
        outputs: Range<usize>,
    },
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
        self.add_strips(matrix, matrix.format(), |outputs| Source::Strips {
            matrix: matrix.clone(),
            outputs,
            interleave,
        })
    }

    /// Appends the pack of a matrix's [`Format::sketch`], and gives its offset.
    pub fn add_sketch(&mut self, matrix: &Tensor) -> usize {
        self.add_strips(matrix, Format::Q2_0, |outputs| Source::Sketch { matrix: matrix.clone(), outputs })
    }

    fn add_strips(&mut self, matrix: &Tensor, format: Format, source: impl Fn(Range<usize>) -> Source) -> usize {
        let start = self.bytes();
        let offset = |output| start + pack::packed_bytes(format, matrix.inputs(), output);
        let step = PIECE_BYTES.div_ceil(pack::strip_bytes(matrix.format(), matrix.inputs())) * STRIP_ROWS as usize;
        for first in (0..matrix.outputs()).step_by(step) {
            let outputs = first..matrix.outputs().min(first + step);
            self.pieces.push(Piece { place: offset(outputs.start)..offset(outputs.end), source: source(outputs) });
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
            Source::Strips { matrix, outputs, interleave } => {
                let (row_bytes, count) = (matrix.row_bytes(), outputs.len() / interleave);
                rows.resize(rows.len().max(outputs.len() * row_bytes), 0);
                for (part, rows) in rows.chunks_mut(count * row_bytes).take(*interleave).enumerate() {
                    let first = (part * matrix.outputs() + outputs.start) / interleave;
                    matrix.read_rows(first..first + count, rows)?;
                }
                let row = |row: usize| &rows[(row % interleave * count + row / interleave) * row_bytes..][..row_bytes];
                pack::pack(matrix.format(), matrix.inputs(), 0..outputs.len(), row, bytes);
            }
            Source::Sketch { matrix, outputs } => {
                rows.resize(outputs.len() * matrix.row_bytes(), 0);
                matrix.read_rows(outputs.clone(), rows)?;
                let row_bytes = Format::Q2_0.row_bytes(matrix.inputs());
                let (mut values, mut sketch) = (vec![0.0; matrix.inputs()], vec![0; outputs.len() * row_bytes]);
                for (row, sketch) in rows.chunks(matrix.row_bytes()).zip(sketch.chunks_mut(row_bytes)) {
                    matrix.format().decode(row, &mut values);
                    Format::sketch(&values, sketch);
                }
                let row = |row: usize| &sketch[row * row_bytes..][..row_bytes];
                pack::pack(Format::Q2_0, matrix.inputs(), 0..outputs.len(), row, bytes);
            }
        }
    }
    Ok(())
}
