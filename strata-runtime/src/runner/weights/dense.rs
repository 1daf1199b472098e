//! The weights that every token reads, packed on the device and found by their description.

use std::collections::HashMap;

use rayon::ThreadPool;
use strata_kernels::ops::{Matrix, STREAMS};
use strata_kernels::{Buffer, Device, Format, pack};
use strata_model::layers::{Ffn, Layer, Mixer, Read, Swiglu, Vector};
use strata_model::{Model, Tensor};

use super::blueprint::{Advance, Blueprint, Recoding};
use crate::runner::error::Result;
use crate::runner::options::HyperFormat;

/// Where each weight lies in one buffer, which holds all but the routed experts and the n-gram table.
#[derive(Default)]
pub(crate) struct DenseLayout {
    pub blueprint: Blueprint,
    /// The embedding, if it is not in that buffer but in RAM, where a GPU reads the few rows that it needs.
    pub embedding_in_ram: Option<Blueprint>,
    matrices: HashMap<Tensor, (usize, Format)>,
    /// A GPU multiplies float weights as f16, so they are rounded once, here.
    narrows: bool,
    hyper: HyperFormat,
    /// By the address of the description's copy.
    vectors: HashMap<usize, usize>,
    rope_frequencies: usize,
    head_sketch: Option<usize>,
}

/// Finds weights in a buffer that starts at `base`.
#[derive(Clone, Copy)]
pub(crate) struct DenseWeights<'a> {
    pub layout: &'a DenseLayout,
    pub base: *const u8,
    /// Where [`DenseLayout::embedding_in_ram`] is, if there is one.
    pub embedding: *const u8,
}

/// The floats in a row of logits, which kernels want in whole groups of eight.
pub(crate) fn logit_width(model: &Model) -> usize {
    model.vocabulary.next_multiple_of(8)
}

impl DenseLayout {
    pub fn plan(model: &Model, device: &Device, hyper: HyperFormat, embedding_in_ram: bool) -> Self {
        let mut weights = Self { hyper, ..Self::default() };
        // The embedding is looked up and not multiplied, so it stays as it is.
        let embeds = model.is_first_part() || model.draft.is_some();
        if embeds && embedding_in_ram {
            weights.embedding_in_ram.insert(Blueprint::default()).add_matrix(&model.embedding, 1);
        } else if embeds || model.is_last_part() && model.embedding == model.head {
            weights.add_matrices([&model.embedding]);
        }
        weights.narrows = device.gpu().is_some();
        if model.is_last_part() {
            weights.add_matrices([&model.head]);
            weights.add_read(&model.head_read);
        }
        model.layers.iter().for_each(|layer| weights.add_layer(layer));
        if let Some(draft) = &model.draft {
            weights.add_vectors([&draft.embedding_norm, &draft.hidden_norm]);
            weights.add_matrices([&draft.embedding_projection, &draft.hidden_projection]);
            weights.add_layer(&draft.layer);
            weights.add_read(&draft.head_read);
            // The head is most of what a draft reads.
            let is_worthwhile = |to: &Recoding| 3 * to.format.row_bytes(model.width) < 2 * model.head.row_bytes();
            let sketch = Recoding::sketch_of(&model.head).filter(is_worthwhile);
            weights.head_sketch = sketch.map(|sketch| weights.blueprint.add_recoded(&model.head, 1, Some(sketch)));
        }
        weights.rope_frequencies = weights.blueprint.add_floats(&model.rope.frequencies().into());
        weights
    }

    pub fn bytes(&self) -> usize {
        self.blueprint.bytes()
    }

    /// The bytes that are in RAM although the device has memory of its own.
    pub fn ram_bytes(&self) -> usize {
        self.embedding_in_ram.as_ref().map_or(0, Blueprint::bytes)
    }

    /// Loads and pins [`Self::embedding_in_ram`], if there is one.
    pub fn load_embedding(&self, device: &Device, threads: &ThreadPool, progress: Advance) -> Result<Option<Buffer>> {
        let Some(blueprint) = &self.embedding_in_ram else { return Ok(None) };
        let table = device.allocate_ram(blueprint.bytes())?;
        threads.install(|| blueprint.fill_ram(&table, progress))?;
        Ok(Some(device.pin(&table)?))
    }

    fn add_layer(&mut self, layer: &Layer) {
        if let Some(ple) = &layer.ple {
            self.add_matrices([&ple.key, &ple.value]);
            self.add_vectors([&ple.key_norm, &ple.query_norm, &ple.conv_norm, &ple.conv]);
        }
        self.add_read(&layer.mixer_read);
        match &layer.mixer {
            Mixer::Gdn(gdn) => {
                self.add_matrices([&gdn.qkv, &gdn.gate, &gdn.alpha, &gdn.beta, &gdn.output]);
                self.add_vectors([&gdn.conv, &gdn.decay, &gdn.decay_bias, &gdn.norm]);
            }
            Mixer::Attention(attention) => {
                self.add_matrices([&attention.query, &attention.key, &attention.value, &attention.output]);
                self.add_vectors(attention.query_norm.iter().chain(&attention.key_norm));
                if let Some(indexer) = &attention.indexer {
                    self.add_matrices([&indexer.query, &indexer.key]);
                    self.add_vectors([&indexer.query_norm, &indexer.key_norm]);
                }
            }
        }
        self.add_read(&layer.ffn_read);
        let Swiglu { gate, up, down } = match &layer.ffn {
            Ffn::Dense(ffn) => &**ffn,
            Ffn::Moe(moe) => {
                self.add_matrices([&moe.router, &moe.shared_router]);
                &moe.shared
            }
        };
        self.add_matrices([gate, up, down]);
    }

    fn add_read(&mut self, read: &Read) {
        match read {
            Read::Norm(norm) => self.add_vectors([norm]),
            Read::Hyper(hyper) => {
                self.add_vectors([&hyper.norm]);
                self.add_matrix(&hyper.down, 1, self.hyper_recoding(&hyper.down));
                hyper.inject.iter().for_each(|inject| self.add_matrix(inject, 1, self.as_halves(inject)));
                self.add_matrix(&hyper.up, STREAMS as usize, self.hyper_recoding(&hyper.up));
            }
        }
    }

    /// A GPU reads a hyper-connection's two large matrices as Q8_0 or as F16.
    fn hyper_recoding(&self, matrix: &Tensor) -> Option<Recoding> {
        let is_wider = self.narrows || matrix.format().is_float();
        let has_whole_blocks = matrix.inputs().is_multiple_of(Format::Q8_0.block_weights());
        match (matrix.format(), self.hyper) {
            (Format::Q8_0, _) => None,
            (_, HyperFormat::Int8) if is_wider && has_whole_blocks => Some(Recoding::BYTES),
            _ => self.as_halves(matrix),
        }
    }

    fn as_halves(&self, matrix: &Tensor) -> Option<Recoding> {
        (self.narrows && matrix.format() != Format::F16).then_some(Recoding::HALVES)
    }

    fn add_matrices<'a>(&mut self, matrices: impl IntoIterator<Item = &'a Tensor>) {
        for matrix in matrices {
            self.add_matrix(matrix, 1, self.as_halves(matrix).filter(|_| matrix.format().is_float()));
        }
    }

    fn add_matrix(&mut self, matrix: &Tensor, interleave: usize, recoding: Option<Recoding>) {
        let format = recoding.map_or(matrix.format(), |recoding| recoding.format);
        self.matrices
            .entry(matrix.clone())
            .or_insert_with(|| (self.blueprint.add_recoded(matrix, interleave, recoding), format));
    }

    fn add_vectors<'a>(&mut self, vectors: impl IntoIterator<Item = &'a Vector>) {
        for vector in vectors {
            self.vectors.insert(vector.as_ptr().addr(), self.blueprint.add_floats(vector));
        }
    }
}

impl DenseWeights<'_> {
    pub fn matrix(&self, matrix: &Tensor) -> Matrix {
        let (offset, format) = self.layout.matrices[matrix];
        let strip_bytes = pack::strip_bytes(format, matrix.inputs()) as u32;
        Matrix { format, strip_bytes, ..packed_matrix(matrix, self.address(offset)) }
    }

    pub fn embedding(&self, model: &Model) -> Matrix {
        match self.layout.embedding_in_ram {
            Some(_) => packed_matrix(&model.embedding, self.embedding),
            None => self.matrix(&model.embedding),
        }
    }

    /// The head, with outputs of zero added up to [`logit_width`].
    pub fn head(&self, model: &Model) -> Matrix {
        Matrix { outputs: logit_width(model) as u32, ..self.matrix(&model.head) }
    }

    /// A rough copy of the head for drafts, if that is much smaller.
    pub fn head_sketch(&self, model: &Model) -> Option<Matrix> {
        let (data, format) = (self.address(self.layout.head_sketch?), Format::Q2_0);
        Some(Matrix { data, format, strip_bytes: pack::strip_bytes(format, model.width) as u32, ..self.head(model) })
    }

    pub fn vector(&self, vector: &Vector) -> *const f32 {
        self.address(self.layout.vectors[&vector.as_ptr().addr()])
    }

    pub fn rope_frequencies(&self) -> *const f32 {
        self.address(self.layout.rope_frequencies)
    }

    fn address<T>(&self, offset: usize) -> *const T {
        self.base.wrapping_add(offset).cast()
    }
}

/// A matrix whose pack is at `data`.
pub(crate) fn packed_matrix(matrix: &Tensor, data: *const u8) -> Matrix {
    Matrix {
        data,
        format: matrix.format(),
        inputs: matrix.inputs() as u32,
        outputs: matrix.outputs() as u32,
        strip_bytes: pack::strip_bytes(matrix.format(), matrix.inputs()) as u32,
    }
}
