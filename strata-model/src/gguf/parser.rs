//! Parses one GGUF file's header.

use std::collections::HashSet;
use std::sync::Arc;

use strata_kernels::Format;

use super::{MAGIC, Metadata, VERSION, Value, alignment};
use crate::error::{Result, ensure, invalid};
use crate::tensor::{MappedFile, Tensor};

/// A damaged count can fit in a file of many gigabytes, so counts are also held to these.
const MAX_HEADER_BYTES: usize = 256 << 20;
const MAX_VALUES: usize = 8 << 20;
const MAX_AXES: u32 = 4;
const MAX_NESTING: usize = 4;
const DAMAGED: &str = "the file is truncated or damaged";

pub(super) fn parse(file: &Arc<MappedFile>) -> Result<(Metadata, Vec<Tensor>)> {
    let header = &file.bytes[..file.bytes.len().min(MAX_HEADER_BYTES)];
    ensure!(header.starts_with(MAGIC), "not a GGUF file; give a .gguf file, or a folder of safetensors");
    let mut parser = Parser { rest: &header[MAGIC.len()..], values_left: MAX_VALUES };
    let version = parser.u32()?;
    ensure!(
        (2..=VERSION).contains(&version),
        "GGUF version {version} is not supported; use a little-endian file of version 2 or 3"
    );
    let (tensor_count, key_count) = (parser.count("tensors")?, parser.count("keys")?);

    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let (key, kind) = (parser.string()?, parser.u32()?);
        metadata.set(key, parser.value(kind, 0)?);
    }
    let entries = (0..tensor_count).map(|_| parser.entry()).collect::<Result<Vec<_>>>()?;
    let data = (header.len() - parser.rest.len()).next_multiple_of(alignment(&metadata)?);

    let mut names = HashSet::new();
    let tensors = entries.into_iter().map(|Entry { name, shape, format, offset }| {
        ensure!(names.insert(name), "tensor {name} appears twice; convert the model again");
        Tensor::new(name, format, shape, file, data.saturating_add(offset))
    });
    Ok((metadata, tensors.collect::<Result<_>>()?))
}

struct Entry<'a> {
    name: &'a str,
    shape: Vec<usize>,
    format: Format,
    offset: usize,
}

struct Parser<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl<'a> Parser<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or_else(|| invalid!("{DAMAGED}: its header is cut short; download it again"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.bytes().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str) -> Result<usize> {
        let count = self.size()?;
        ensure!(
            count <= self.rest.len().min(self.values_left),
            "{DAMAGED}: it claims {count} {what}; download it again"
        );
        self.values_left -= count;
        Ok(count)
    }

    fn string(&mut self) -> Result<&'a str> {
        let length = self.size()?;
        str::from_utf8(self.take(length)?).map_err(|_| invalid!("{DAMAGED}: a string is not UTF-8; download it again"))
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 if nesting < MAX_NESTING => {
                let (kind, count) = (self.u32()?, self.count("values in an array")?);
                Value::Array((0..count).map(|_| self.value(kind, nesting + 1)).collect::<Result<_>>()?)
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(invalid!("{DAMAGED}: a metadata value has type {kind}; download it again")),
        })
    }

    fn entry(&mut self) -> Result<Entry<'a>> {
        let (name, axes) = (self.string()?, self.u32()?);
        ensure!(axes <= MAX_AXES, "{DAMAGED}: tensor {name} has {axes} axes; download it again");
        let shape = (0..axes).map(|_| self.size()).collect::<Result<_>>()?;
        let id = self.u32()?;
        let format = Format::from_id(id).ok_or_else(|| {
            invalid!("tensor {name} has storage type {id}, which is not supported; use another quantisation")
        })?;
        Ok(Entry { name, shape, format, offset: self.size()? })
    }
}
