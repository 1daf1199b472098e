//! Parses one GGUF file's header.

use super::{Header, MAGIC, Metadata, TensorInfo, VERSION, Value, alignment};
use crate::error::{Result, ensure, invalid, support};

/// A damaged count can fit in a file of many gigabytes, so counts are also held to these.
const MAX_HEADER_BYTES: usize = 256 << 20;
const MAX_VALUES: usize = 8 << 20;
const MAX_AXES: u32 = 4;
const MAX_NESTING: usize = 4;
const DAMAGED: &str = "the file is truncated or damaged";

/// The header of a whole file.
pub(super) fn parse(file: &[u8]) -> Result<Header> {
    Parser::new(file).header()
}

/// The header at the start of a file, or none if more bytes could complete it.
pub(super) fn parse_start(start: &[u8]) -> Result<Option<Header>> {
    let mut parser = Parser::new(start);
    match parser.header() {
        Err(_) if parser.wants_more => Ok(None),
        result => result.map(Some),
    }
}

struct Parser<'a> {
    rest: &'a [u8],
    position: usize,
    values_left: usize,
    /// Whether the bytes ran out at a place that a header may reach.
    wants_more: bool,
}

impl<'a> Parser<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let rest = &bytes[..bytes.len().min(MAX_HEADER_BYTES)];
        Self { rest, position: 0, values_left: MAX_VALUES, wants_more: false }
    }

    fn header(&mut self) -> Result<Header> {
        let is_gguf = self.rest.iter().zip(MAGIC).all(|(byte, magic)| byte == magic);
        ensure!(is_gguf, "not a GGUF file; give a .gguf file, or a folder of safetensors");
        self.take(MAGIC.len())?;
        let version = self.u32()?;
        support!(
            (2..=VERSION).contains(&version),
            "GGUF version {version} is not supported; use a little-endian file of version 2 or 3"
        );
        let (tensor_count, key_count) = (self.count("tensors")?, self.count("keys")?);

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let (key, kind) = (self.string()?, self.u32()?);
            ensure!(
                metadata.get::<&Value>(key)?.is_none(),
                "metadata key {key} appears twice; convert the model again"
            );
            metadata.set(key, self.value(kind, 0)?);
        }
        let mut tensors = (0..tensor_count).map(|_| self.tensor()).collect::<Result<Vec<_>>>()?;
        let data = self.position.next_multiple_of(alignment(&metadata)?);
        tensors.iter_mut().for_each(|tensor| tensor.offset = data.saturating_add(tensor.offset));
        Ok(Header { metadata, tensors })
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some(bytes) = self.rest.split_off(..length) else {
            self.wants_more = length <= MAX_HEADER_BYTES - self.position;
            return Err(invalid!("{DAMAGED}: its header is cut short; download it again"));
        };
        self.position += length;
        Ok(bytes)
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
        ensure!(count <= self.values_left, "{DAMAGED}: it claims {count} {what}; download it again");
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

    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, axes) = (self.string()?, self.u32()?);
        ensure!(axes <= MAX_AXES, "{DAMAGED}: tensor {name} has {axes} axes; download it again");
        let shape = (0..axes).map(|_| self.size()).collect::<Result<_>>()?;
        Ok(TensorInfo { name: name.to_owned(), shape, type_id: self.u32()?, offset: self.size()? })
    }
}
