//! Weights as they lie in a file: their format, their shape, and where each row is.

use std::fs::File;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use positioned_io::ReadAt;
use strata_kernels::{Format, platform};

use crate::error::{Error, Result, ensure, invalid};

/// A weights file, both open and mapped.
#[derive(Debug)]
pub(crate) struct MappedFile {
    pub path: PathBuf,
    pub bytes: Mmap,
    file: File,
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        // Asked before opening, which would wait for ever on a pipe.
        ensure!(path.metadata().map_err(Error::io(path))?.is_file(), "{} is not a regular file", path.display());
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: the mapping is only read, and a model's files must not change while it is open.
        let bytes = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        ensure!(!bytes.is_empty(), "{} is empty; download it again", path.display());
        let start = bytes[..bytes.len().min(64)].trim_ascii_start();
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            "{} is a Git LFS pointer, not a model; run `git lfs pull`, or download the file itself",
            path.display()
        );
        ensure!(
            ![&b"<!doctype"[..], b"<html"].iter().any(|tag| start.to_ascii_lowercase().starts_with(tag)),
            "{} is a web page, not a model; download the file itself (a link with /resolve/, not /blob/)",
            path.display()
        );
        Ok(Arc::new(Self { path: path.to_owned(), bytes, file }))
    }
}

/// A vector, a matrix or a stack of matrices in a file. Cloning is cheap, and keeps the file open.
///
/// Two tensors are equal if they are the same weights of the same open file.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: Arc<str>,
    format: Format,
    shape: Vec<usize>,
    file: Arc<MappedFile>,
    /// Bytes from the start of the file to the first row.
    offset: usize,
    row_stride: usize,
    matrix_stride: usize,
    /// The width of heads whose two halves the file interleaves, row by row.
    interleaved_heads: Option<usize>,
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl Tensor {
    /// Describes the data at `offset`, which must lie within the file.
    pub(crate) fn new(
        name: &str,
        format: Format,
        shape: Vec<usize>,
        file: &Arc<MappedFile>,
        offset: usize,
    ) -> Result<Self> {
        let width = shape.first().copied().unwrap_or(1);
        ensure!(
            width.is_multiple_of(format.block_weights()) && !shape.contains(&0),
            "tensor {name} has shape {shape:?}, which is not whole blocks of {format}; download the file again"
        );
        let blocks = width / format.block_weights();
        let end = (shape.iter().skip(1).chain([&blocks]))
            .try_fold(format.block_bytes(), |bytes, &length| bytes.checked_mul(length))
            .and_then(|bytes| bytes.checked_add(offset));
        let length = file.bytes.len();
        if end.is_none_or(|end| end > length) {
            return Err(invalid!(
                "the file is truncated or damaged: tensor {name} lies beyond its {length} bytes; download it again"
            ));
        }
        let row_stride = format.row_bytes(width);
        let matrix_stride = row_stride * shape.get(1).unwrap_or(&1);
        let file = file.clone();
        Ok(Self { name: name.into(), format, shape, file, offset, row_stride, matrix_stride, interleaved_heads: None })
    }

    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The lengths of the axes, the contiguous one first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The weights in a row.
    pub fn inputs(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The rows in a matrix.
    pub fn outputs(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }

    /// The bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.inputs())
    }

    /// The bytes in all rows.
    pub fn bytes(&self) -> usize {
        self.row_bytes() * self.shape.iter().skip(1).product::<usize>()
    }

    /// One matrix of a stack.
    pub fn matrix(&self, index: usize) -> Self {
        assert!(index < self.shape.iter().skip(2).product());
        let (shape, offset) = (vec![self.inputs(), self.outputs()], self.offset + index * self.matrix_stride);
        Self { shape, offset, ..self.clone() }
    }

    /// One row of the first matrix, from the mapping.
    pub fn row(&self, index: usize) -> &[u8] {
        &self.file.bytes[self.row_offset(index)..][..self.row_bytes()]
    }

    /// Asks the system to start reading a row, so that many rows cost one wait.
    pub fn prefetch_row(&self, index: usize) {
        platform::prefetch(&self.file.file, self.row_offset(index), self.row_bytes());
    }

    /// Copies rows of the first matrix. Unlike [`Self::row`], this leaves no pages mapped into the process.
    pub fn read_rows(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        assert!(rows.end <= self.outputs() && bytes.len() == rows.len() * self.row_bytes());
        let adjacent = self.row_stride == self.row_bytes() && self.interleaved_heads.is_none();
        let step = if adjacent { rows.len().max(1) } else { 1 };
        for (row, bytes) in rows.step_by(step).zip(bytes.chunks_mut(step * self.row_bytes())) {
            self.file.file.read_exact_at(self.row_offset(row) as u64, bytes).map_err(Error::io(&self.file.path))?;
        }
        Ok(())
    }

    /// Decodes the first matrix.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.inputs() * self.outputs()];
        for (index, values) in values.chunks_mut(self.inputs()).enumerate() {
            self.format.decode(self.row(index), values);
        }
        values
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    /// Some bytes of a tensor that is as the file lists it, from the mapping, read ahead.
    pub(crate) fn stored(&self, start: usize, length: usize) -> &[u8] {
        platform::prefetch(&self.file.file, self.offset + start, length);
        &self.file.bytes[self.offset..][..self.bytes()][start..][..length]
    }

    fn identity(&self) -> impl Eq + Hash {
        (Arc::as_ptr(&self.file), &self.name, self.offset, &self.shape)
    }

    fn row_offset(&self, index: usize) -> usize {
        assert!(index < self.outputs());
        let stored = match self.interleaved_heads {
            Some(head) => index / head * head + index % (head / 2) * 2 + index % head / (head / 2),
            None => index,
        };
        self.offset + stored * self.row_stride
    }

    /// The rows of each matrix before `row`, and those from it on.
    pub(crate) fn split_rows(&self, row: usize) -> (Self, Self) {
        let (mut first, mut second) = (self.clone(), self.clone());
        first.shape[1] = row;
        second.shape[1] -= row;
        second.offset += row * self.row_stride;
        (first, second)
    }

    /// The first and the second half of each row.
    pub(crate) fn halve_columns(&self) -> Result<(Self, Self)> {
        ensure!(
            self.inputs().is_multiple_of(2 * self.format.block_weights()),
            "tensor {} cannot be halved between blocks of {}; use a file that stores it as Q8_0",
            self.name,
            self.format
        );
        let mut first = self.clone();
        first.shape[0] /= 2;
        Ok((first.clone(), Self { offset: first.offset + first.row_bytes(), ..first }))
    }

    /// The same weights with all axes but the last, which has `outputs`, joined into rows.
    pub(crate) fn into_matrix(self, outputs: usize) -> Self {
        let (inputs, bytes) = (self.shape.iter().product::<usize>() / outputs, self.bytes());
        Self { shape: vec![inputs, outputs], row_stride: bytes / outputs, matrix_stride: bytes, ..self }
    }

    /// Presents stored rows `2j` and `2j + 1` of each head as rows `j` and `j + width / 2`.
    pub(crate) fn with_interleaved_heads(self, width: usize) -> Self {
        Self { interleaved_heads: Some(width), ..self }
    }
}
