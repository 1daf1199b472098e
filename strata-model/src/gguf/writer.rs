//! Writes a GGUF file, making its tensors' bytes in parallel and never holding them all.

use std::path::Path;

use positioned_io::WriteAt;
use rayon::prelude::*;
use strata_kernels::Format;

use super::{MAGIC, Metadata, VERSION, Value, alignment};
use crate::error::{Error, Result, ensure};
use crate::output::Output;

/// Roughly how much of a tensor is made at a time.
const PIECE_BYTES: usize = 4 << 20;

/// Collects metadata and tensors, then writes them as one file.
pub struct Writer<'a> {
    metadata: Metadata,
    tensors: Vec<Entry<'a>>,
}

type Fill<'a> = dyn Fn(usize, &mut [u8]) + Sync + 'a;

struct Entry<'a> {
    name: String,
    format: Format,
    shape: Vec<usize>,
    fill: Box<Fill<'a>>,
}

impl<'a> Writer<'a> {
    /// Starts a file with this metadata.
    pub fn new(metadata: Metadata) -> Self {
        Self { metadata, tensors: Vec::new() }
    }

    /// Adds a tensor, whose shape has the contiguous axis first.
    ///
    /// `fill` is later given the index of a row, counted through all the other axes, and room for some whole rows
    /// from that one on.
    pub fn tensor(&mut self, name: &str, format: Format, shape: &[usize], fill: impl Fn(usize, &mut [u8]) + Sync + 'a) {
        self.tensors.push(Entry { name: name.to_owned(), format, shape: shape.to_vec(), fill: Box::new(fill) });
    }

    /// Writes the file, in place of any that is at `path`. It has no name until it is whole, so a writer that fails
    /// or is killed leaves nothing behind.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut output = Output::create(path.as_ref(), [], |_| true)?;
        self.fill(&mut output)?;
        output.commit()
    }

    pub(crate) fn fill(&self, Output { file, path }: &mut Output) -> Result<()> {
        let alignment = alignment(&self.metadata)?;
        let mut header = [*MAGIC, VERSION.to_le_bytes()].concat();
        put_size(&mut header, self.tensors.len());
        put_size(&mut header, self.metadata.iter().len());
        self.metadata.iter().for_each(|(key, value)| header.extend(value.encode(key)));
        let (mut pieces, mut end) = (Vec::new(), 0);
        for tensor in &self.tensors {
            let Entry { name, format, shape, .. } = tensor;
            ensure!(
                shape.first().is_some_and(|&width| width > 0 && width.is_multiple_of(format.block_weights())),
                "tensor {name} has shape {shape:?}, which is not whole blocks of {format}"
            );
            put_string(&mut header, &tensor.name);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().for_each(|&length| put_size(&mut header, length));
            header.extend((tensor.format as u32).to_le_bytes());
            put_size(&mut header, end);

            let (rows, row_bytes) = (tensor.shape[1..].iter().product(), tensor.format.row_bytes(tensor.shape[0]));
            let step = PIECE_BYTES.div_ceil(row_bytes);
            let piece = |row: usize| (tensor, row, end + row * row_bytes, step.min(rows - row) * row_bytes);
            pieces.extend((0..rows).step_by(step).map(piece));
            end += (rows * row_bytes).next_multiple_of(alignment);
        }
        let data = header.len().next_multiple_of(alignment);

        let mut write = || {
            file.set_len((data + end) as u64)?;
            file.write_all_at(0, &header)?;
            pieces.par_iter().try_for_each(|&(tensor, row, offset, length)| {
                let mut bytes = vec![0; length];
                (tensor.fill)(row, &mut bytes);
                file.try_clone()?.write_all_at((data + offset) as u64, &bytes)
            })
        };
        write().map_err(Error::io(path))
    }
}

impl Value {
    /// The value under a key, as a file holds it.
    pub(crate) fn encode(&self, key: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_string(&mut bytes, key);
        bytes.extend(kind(self).to_le_bytes());
        put_value(&mut bytes, self);
        bytes
    }
}

fn put_size(bytes: &mut Vec<u8>, size: usize) {
    bytes.extend((size as u64).to_le_bytes());
}

fn put_string(bytes: &mut Vec<u8>, string: &str) {
    put_size(bytes, string.len());
    bytes.extend(string.as_bytes());
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}

fn put_value(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(value) => bytes.extend(value.to_le_bytes()),
        Value::I8(value) => bytes.extend(value.to_le_bytes()),
        Value::U16(value) => bytes.extend(value.to_le_bytes()),
        Value::I16(value) => bytes.extend(value.to_le_bytes()),
        Value::U32(value) => bytes.extend(value.to_le_bytes()),
        Value::I32(value) => bytes.extend(value.to_le_bytes()),
        Value::U64(value) => bytes.extend(value.to_le_bytes()),
        Value::I64(value) => bytes.extend(value.to_le_bytes()),
        Value::F32(value) => bytes.extend(value.to_le_bytes()),
        Value::F64(value) => bytes.extend(value.to_le_bytes()),
        Value::Bool(value) => bytes.push(u8::from(*value)),
        Value::String(value) => put_string(bytes, value),
        Value::Array(values) => {
            bytes.extend(values.first().map_or(0, kind).to_le_bytes());
            put_size(bytes, values.len());
            values.iter().for_each(|value| put_value(bytes, value));
        }
    }
}
