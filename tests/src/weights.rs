//! A model held in memory, so that a test can make or alter one and write it out.

use std::collections::BTreeMap;
use std::path::Path;

use strata_kernels::Format;
use strata_model::gguf::{Gguf, Metadata, Writer};

/// One tensor's bytes.
#[derive(Clone)]
pub struct Weights {
    /// How they are stored.
    pub format: Format,
    /// The contiguous axis first.
    pub shape: Vec<usize>,
    /// Row after row.
    pub bytes: Vec<u8>,
}

impl Weights {
    /// Stores values as they are.
    pub fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self { format: Format::F32, shape: shape.to_vec(), bytes }
    }

    /// Decodes them.
    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.format.decode(&self.bytes, &mut values);
        values
    }

    /// These rows and then another's, in each matrix of a stack.
    pub fn join(&self, second: &Self) -> Self {
        assert_eq!(self.format, second.format);
        let count = self.shape.get(2).copied().unwrap_or(1);
        let pairs = self.bytes.chunks(self.bytes.len() / count).zip(second.bytes.chunks(second.bytes.len() / count));
        let mut shape = self.shape.clone();
        shape[1] += second.shape[1];
        Self { format: self.format, shape, bytes: pairs.flat_map(|(first, second)| [first, second].concat()).collect() }
    }

    /// Each row's bytes.
    pub fn rows(&self) -> std::slice::Chunks<'_, u8> {
        self.bytes.chunks(self.format.row_bytes(self.shape[0]))
    }
}

/// A GGUF file's contents.
#[derive(Clone, Default)]
pub struct Checkpoint {
    /// Its keys.
    pub metadata: Metadata,
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, Weights>,
}

impl Checkpoint {
    /// Reads a file.
    pub fn read(path: &Path) -> Self {
        let gguf = Gguf::open(path).unwrap();
        let tensors = gguf.tensors.iter().map(|tensor| {
            let mut bytes = vec![0; tensor.bytes()];
            for (index, bytes) in bytes.chunks_mut(tensor.row_bytes() * tensor.outputs()).enumerate() {
                tensor.matrix(index).read_rows(0..tensor.outputs(), bytes).unwrap();
            }
            (tensor.name().to_owned(), Weights { format: tensor.format(), shape: tensor.shape().to_vec(), bytes })
        });
        Self { tensors: tensors.collect(), metadata: gguf.metadata }
    }

    /// Writes a file.
    pub fn write(&self, path: &Path) {
        let mut writer = Writer::new(self.metadata.clone());
        for (name, Weights { format, shape, bytes }) in &self.tensors {
            writer.tensor(name, *format, shape, |row, output| {
                output.copy_from_slice(&bytes[row * format.row_bytes(shape[0])..][..output.len()]);
            });
        }
        writer.write(path).unwrap();
    }
}
