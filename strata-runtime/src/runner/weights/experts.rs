//! How the routed experts lie in memory: one blob each, layer after layer.

use std::ops::Range;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::matmul::ExpertShape;
use strata_kernels::{Buffer, Device};
use strata_model::layers::{Ffn, Moe, Routed};
use strata_model::{Blobs, Model};

use super::blueprint::{Advance, Blueprint, Recoding};
use crate::runner::error::Result;

/// Layers start on pages of their own, so that each can be pinned alone.
const LAYER_ALIGNMENT: usize = 64 << 10;

/// What holds the experts of a pack file in RAM. Those of any other file are always copied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Backing {
    /// They are read into memory of their own.
    #[default]
    Copied,
    /// The file's pages are locked in RAM, where the GPU can read them.
    PinnedPack,
    /// The system keeps those in use, and reads others from disk. It is for the CPU device, which has no expert cache.
    PagedPack,
}

/// The routed experts of every layer.
#[derive(Default)]
pub(crate) struct ExpertLayout {
    /// A model has experts in every layer or in none. The draft layer's come last.
    pub layers: Vec<LayerExperts>,
    pub backing: Backing,
    /// Whether the draft layer's experts are held in two bits, which changes drafts and so no output.
    pub sketches_draft: bool,
    /// The blobs that are copied.
    pub blueprint: Blueprint,
}

#[derive(Clone)]
pub(crate) struct LayerExperts {
    pub shape: ExpertShape,
    pub count: usize,
    pub active: usize,
    pub blob_bytes: usize,
    /// The experts of the layers before it.
    pub first: usize,
    /// Its blobs in the blueprint, unless they are left in a pack file's mapping.
    pub copied: Range<usize>,
    pub mapped: Option<Blobs>,
    /// How many an expert cache has room for in RAM.
    pub kept: usize,
}

impl LayerExperts {
    pub fn bytes(&self) -> usize {
        self.count * self.blob_bytes
    }

    /// A copied expert's part of the blueprint.
    pub fn range_of(&self, expert: usize) -> Range<usize> {
        let start = self.copied.start + expert * self.blob_bytes;
        start..start + self.blob_bytes
    }

    /// Its blobs, given the buffer that the blueprint is loaded into.
    pub fn blobs(&self, device: &Device, memory: &Buffer) -> Buffer {
        match &self.mapped {
            Some(blobs) => device.view(blobs.clone()),
            None => memory.slice(self.copied.clone()),
        }
    }
}

impl ExpertLayout {
    pub fn plan(model: &Model, backing: Backing, sketches_draft: bool) -> Self {
        let mut experts = Self { backing, sketches_draft, ..Self::default() };
        for (index, layer) in model.all_layers().enumerate() {
            if let Ffn::Moe(moe) = &layer.ffn {
                experts.add_layer(moe, sketches_draft && index >= model.layers.len());
            }
        }
        experts
    }

    fn add_layer(&mut self, moe: &Moe, sketches: bool) {
        let recodings = match &moe.experts {
            Routed::Stacks(stacks) if sketches => [&stacks.gate, &stacks.up, &stacks.down].map(Recoding::sketch_of),
            _ => [None; 3],
        };
        let formats = std::array::from_fn(|index| recodings[index].map_or(moe.formats[index], |to| to.format));
        let (blueprint, (shape, blob_bytes), mut mapped) = (&mut self.blueprint, moe.blob_layout_in(formats), None);
        let start = blueprint.bytes().next_multiple_of(LAYER_ALIGNMENT);
        blueprint.skip_to(start);
        match &moe.experts {
            Routed::Packed(blobs) if self.backing != Backing::Copied => mapped = Some(blobs.clone()),
            Routed::Packed(blobs) => (0..moe.count).for_each(|expert| blueprint.add_blob(blobs, expert)),
            Routed::Stacks(stacks) => {
                for (expert, blob) in (start..).step_by(blob_bytes).take(moe.count).enumerate() {
                    let places = [(&stacks.gate, shape.gate), (&stacks.up, shape.up), (&stacks.down, shape.down)];
                    for ((stack, place), recoding) in places.into_iter().zip(recodings) {
                        blueprint.skip_to(blob + place.offset as usize);
                        blueprint.add_recoded(&stack.matrix(expert), 1, recoding);
                    }
                }
                blueprint.skip_to(start + moe.count * blob_bytes);
            }
        }
        let (first, copied) = (self.count(), start..self.blueprint.bytes());
        self.layers.push(LayerExperts {
            shape,
            count: moe.count,
            active: moe.active,
            blob_bytes,
            first,
            copied,
            mapped,
            kept: moe.count,
        });
    }

    /// Has an expert cache keep the same share of each layer in RAM, so that they take at most `bytes`.
    pub fn keep_within(&mut self, bytes: usize) {
        let share = bytes as f64 / self.layers.iter().map(LayerExperts::bytes).sum::<usize>() as f64;
        self.layers.iter_mut().for_each(|layer| layer.kept = (share.min(1.0) * layer.count as f64) as usize);
    }

    pub fn is_whole(&self) -> bool {
        self.layers.iter().all(|layer| layer.kept == layer.count)
    }

    /// The memory that they hold, which leaves out any that are paged.
    pub fn bytes(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.copied.end) + self.mapped_bytes() - self.paged_bytes()
    }

    /// The experts of all layers.
    pub fn count(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.first + layer.count)
    }

    /// Those that RAM has no room for.
    pub fn paged_bytes(&self) -> usize {
        let left_out: usize = self.layers.iter().map(|layer| (layer.count - layer.kept) * layer.blob_bytes).sum();
        left_out + if self.backing == Backing::PagedPack { self.mapped_bytes() } else { 0 }
    }

    fn mapped_bytes(&self) -> usize {
        self.layers.iter().filter(|layer| layer.mapped.is_some()).map(LayerExperts::bytes).sum()
    }

    /// Reads the mapped experts once, to check them.
    pub fn check_mapped(&self, threads: &ThreadPool, progress: Advance) -> Result<()> {
        for (layer, blobs) in self.layers.iter().filter_map(|layer| Some((layer, layer.mapped.as_ref()?))) {
            let check = |expert| blobs.check(expert, blobs.mapped(expert)).map(|()| progress(layer.blob_bytes));
            threads.install(|| (0..layer.count).into_par_iter().try_for_each(check))?;
        }
        Ok(())
    }
}
