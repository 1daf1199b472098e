//! Weights as they lie in a file: their format, their shape, and where each row is.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use strata_kernels::{Format, pack};

use crate::error::{Result, ensure, invalid, support};
use crate::layers::Vector;
use crate::mapped::MappedFile;

/// A vector, a matrix or a stack of matrices in a file. Cloning is cheap, and keeps the file open.
///
/// Two tensors are equal if they are the same weights of the same open file. Methods that take a row or a matrix
/// panic if it is out of range.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: Arc<str>,
    format: Format,
    shape: Vec<usize>,
    /// Absent only inside an [`Outline`](crate::Outline), which reads no weights.
    file: Option<Arc<MappedFile>>,
    /// Bytes from the start of the file to the first row.
    offset: usize,
    row_stride: usize,
    matrix_stride: usize,
    /// The width of heads whose two halves the file interleaves, row by row.
    interleaved_heads: Option<usize>,
    /// The factor of each matrix, if the file gives any.
    scales: Option<Vector>,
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
        file: Option<&Arc<MappedFile>>,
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
        let length = file.map_or(isize::MAX as usize, |file| file.bytes.len());
        if end.is_none_or(|end| end > length) {
            return Err(invalid!(
                "the file is truncated or damaged: tensor {name} lies beyond its {length} bytes; download it again"
            ));
        }
        let row_stride = format.row_bytes(width);
        let matrix_stride = row_stride * shape.get(1).unwrap_or(&1);
        let (name, file) = (name.into(), file.cloned());
        Ok(Self { name, format, shape, file, offset, row_stride, matrix_stride, interleaved_heads: None, scales: None })
    }

    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How the weights are stored. It is a [scaled](Format::scaled) format if the file gives them a `.scale`.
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

    /// What products with the first matrix are multiplied by: the file's `.scale` for it, or else 1.
    pub fn scale(&self) -> f32 {
        self.scales.as_ref().map_or(1.0, |scales| scales[0])
    }

    /// One matrix of a stack.
    pub fn matrix(&self, index: usize) -> Self {
        assert!(index < self.shape.iter().skip(2).product());
        let (shape, offset) = (vec![self.inputs(), self.outputs()], self.offset + index * self.matrix_stride);
        let scales = self.scales.as_ref().map(|scales| [scales[index]].into());
        Self { shape, offset, scales, ..self.clone() }
    }

    /// One row of the first matrix, from the mapping.
    pub fn row(&self, index: usize) -> &[u8] {
        &self.file().bytes[self.row_offset(index)..][..self.row_bytes()]
    }

    /// Starts reading rows of the first matrix from the disk.
    pub fn prefetch_rows(&self, rows: Range<usize>) {
        self.file().prefetch(self.row_offset(rows.start), rows.len() * self.row_stride);
    }

    /// Copies rows of the first matrix. Unlike [`Self::row`], this leaves no pages mapped into the process.
    pub fn read_rows(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        assert!(rows.end <= self.outputs() && bytes.len() == rows.len() * self.row_bytes());
        let adjacent = self.row_stride == self.row_bytes() && self.interleaved_heads.is_none();
        let step = if adjacent { rows.len().max(1) } else { 1 };
        for (row, bytes) in rows.step_by(step).zip(bytes.chunks_mut(step * self.row_bytes())) {
            self.file().read(self.row_offset(row), bytes)?;
        }
        Ok(())
    }

    /// Packs `count` rows of the first matrix, given their bytes by `row`, with its scale.
    pub fn pack<'a>(&self, count: usize, row: impl Fn(usize) -> &'a [u8], packed: &mut [u8]) {
        pack::pack(self.format, self.inputs(), 0..count, row, packed);
        if self.scales.is_some() {
            pack::set_factors(self.format, self.inputs(), count, packed, |_| self.scale());
        }
    }

    /// Decodes the bytes of one of the first matrix's rows, and applies its scale.
    pub fn decode_row(&self, bytes: &[u8], values: &mut [f32]) {
        self.format.decode(bytes, values);
        if self.scales.is_some() {
            let scale = self.scale();
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    /// Decodes the first matrix, and applies its scale.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.inputs() * self.outputs()];
        for (index, values) in values.chunks_mut(self.inputs()).enumerate() {
            self.decode_row(self.row(index), values);
        }
        values
    }

    pub(crate) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub(crate) fn file(&self) -> &MappedFile {
        self.file.as_ref().expect("no weights are read from a header alone")
    }

    /// Some bytes of a tensor that is as the file lists it, from the mapping, read ahead.
    pub(crate) fn stored(&self, start: usize, length: usize) -> &[u8] {
        self.file().prefetch(self.offset + start, length);
        &self.mapped()[start..][..length]
    }

    /// All bytes of such a tensor, which are not read ahead.
    pub(crate) fn mapped(&self) -> &[u8] {
        &self.file().bytes[self.offset..][..self.bytes()]
    }

    fn identity(&self) -> impl Eq + Hash {
        (self.file.as_ref().map(Arc::as_ptr), &self.name, self.offset, &self.shape)
    }

    pub(crate) fn row_offset(&self, index: usize) -> usize {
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
        support!(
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

    /// The same weights with a factor for each matrix. Their format must be able to carry one.
    pub(crate) fn with_scales(self, scales: Vector) -> Self {
        Self { format: self.format.scaled().expect("the format was checked"), scales: Some(scales), ..self }
    }

    /// Presents stored rows `2j` and `2j + 1` of each head as rows `j` and `j + width / 2`.
    pub(crate) fn with_interleaved_heads(self, width: usize) -> Self {
        Self { interleaved_heads: Some(width), ..self }
    }
}
