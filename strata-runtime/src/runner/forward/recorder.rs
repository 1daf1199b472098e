//! The forward pass, written once: as a list of operations for a window of any kind, on any device.
//!
//! The recorder only computes addresses. Its temporaries are stacked in the workspace, and each block starts again
//! from the bottom.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::{null, null_mut};

use strata_kernels::Op;
use strata_kernels::ops::{self, Activation, Part, Residual, Row, RowKind, Sink, Window};
use strata_model::Tensor;
use strata_model::layers::{Attention, DraftLayer, Ffn, Gdn, Layer, Mixer, Moe, Ple, Read, Swiglu, Vector};

use super::chunk::Span;
use super::op_list::OpList;
use super::program::{Addresses, ExpertSource, Program};
use super::workspace::{Frame, Results, TABLE_SAMPLING};
use crate::runner::sequences::layout::Offsets;
use crate::runner::weights::dense::{DenseWeights, logit_width};
use crate::runner::weights::experts::LayerExperts;

/// The strips of the head that a draft reads in full. A token is missed only if another whose estimate is higher falls
/// in its group, so the `r`th likeliest is missed about `r` times in this many.
const REFINED_STRIPS: u32 = 256;

pub(crate) struct Recorder<'a> {
    program: &'a Program,
    addresses: &'a Addresses,
    weights: DenseWeights<'a>,
    window: Window,
    /// A chunk's rows, by sequence. Empty for generated rows.
    spans: &'a [Span],
    /// The residual: one row of floats for each stream of each row.
    streams: *mut f32,
    ngrams: *const Activation,
    temporaries: *mut u8,
    top: usize,
    /// The most bytes of temporaries that have been in use.
    pub peak: usize,
    list: OpList,
}

/// A block's input, and where its output is added.
#[derive(Clone, Copy)]
struct Block {
    input: *const Activation,
    residual: Residual,
}

impl<'a> Recorder<'a> {
    /// Records for the first `rows` rows of the workspace's table, whose [`Frame`] is at `memory`.
    ///
    /// `depth` exceeds every row's index.
    pub fn new(
        program: &'a Program,
        addresses: &'a Addresses,
        (memory, frame): (*mut u8, Frame),
        kind: RowKind,
        rows: usize,
        depth: usize,
    ) -> Self {
        let table = addresses.in_workspace(program.workspace.table);
        Self {
            program,
            addresses,
            weights: DenseWeights { layout: &program.weights, base: addresses.weights, embedding: addresses.embedding },
            window: Window { rows: table, count: rows as u32, kind, depth: depth as u32 },
            spans: &[],
            streams: memory.wrapping_add(frame.streams).cast(),
            ngrams: memory.wrapping_add(frame.ngrams).cast(),
            temporaries: memory.wrapping_add(frame.temporaries),
            top: 0,
            peak: 0,
            list: OpList::default(),
        }
    }

    /// Makes the rows those of a chunk's own table, in which each span is one sequence's.
    pub fn for_spans(self, table: *const Row, spans: &'a [Span]) -> Self {
        Self { window: Window { rows: table, ..self.window }, spans, ..self }
    }

    /// Hands over the operations recorded so far.
    pub fn take(&mut self) -> OpList {
        std::mem::take(&mut self.list)
    }

    /// The embedding and the layers that need no n-gram rows, which the host gathers while these run.
    ///
    /// A later part of a model finds the residual in its streams, as the part before it left that.
    pub fn opening(&mut self) {
        if self.program.model.is_first_part() {
            self.embed(null(), self.streams, self.stream_count());
        }
        self.layers(0..self.opening_layers());
    }

    /// The remaining layers.
    pub fn body(&mut self) {
        self.layers(self.opening_layers()..self.program.model.layers.len());
    }

    /// The head's input for every row. It stays valid until another block is recorded.
    pub fn head_input(&mut self) -> *const Activation {
        self.final_input(&self.program.model.head_read)
    }

    /// The logits of some of the rows, at the start of the workspace's.
    pub fn head(&mut self, input: *const Activation, rows: Range<usize>) {
        let Program { model, activation_bytes, .. } = self.program;
        let input = input.wrapping_byte_add(rows.start * model.width * activation_bytes);
        let part = Part { weights: self.weights.head(model), sink: Sink::Floats, output: self.logits().cast() };
        self.multiply("head", rows.len() as u32, input, &[part], Residual::default());
    }

    /// Chooses each row's token from its logits, and tells the host.
    pub fn sample(&mut self) {
        let (host_tokens, logprobs) =
            (self.result(offset_of!(Results, samples)), self.result(offset_of!(Results, logprobs)));
        self.push("sample", ops::Sample { host_tokens, logprobs, ..self.sampler() });
    }

    /// Starts a chain of drafts for each of `runs`, from its last kept row. It must come before [`Self::draft_cache`],
    /// which overwrites the streams.
    pub fn pick(&mut self, runs: usize) {
        let (Program { model, workspace, .. }, sampler) = (self.program, self.sampler());
        let op = ops::Pick {
            window: self.window,
            sampling: sampler.sampling,
            samples: sampler.tokens,
            streams: self.streams,
            width: self.stream_count() * model.width as u32,
            count: runs as u32,
            chain_rows: self.addresses.in_workspace(workspace.chain_rows),
            chain_sampling: self.addresses.in_workspace(workspace.chain_sampling),
            chain_streams: self.addresses.in_workspace(workspace.chain_streams),
        };
        self.push("pick", op);
    }

    /// Drafts one more token for each chain. The window's rows are the chains' from here on.
    pub fn draft_step(&mut self, draft: &DraftLayer) {
        let (workspace, addresses) = (&self.program.workspace, self.addresses);
        let (rows, sampling) =
            (addresses.in_workspace(workspace.chain_rows), addresses.in_workspace(workspace.chain_sampling));
        (self.window.rows, self.streams) = (rows, addresses.in_workspace(workspace.chain_streams));
        self.draft_input(draft, null());
        self.layer(&draft.layer, self.program.model.layers.len());
        let input = self.final_input(&draft.head_read);
        self.draft_head(input);
        let (sampler, drafts) = (self.sampler(), self.result(offset_of!(Results, drafts)));
        let (samples, count, logprobs) =
            (sampler.tokens, sampler.rows, addresses.in_workspace(workspace.chain_logprobs));
        let draft_logprobs = self.result(offset_of!(Results, draft_logprobs));
        self.push("sample", ops::Sample { sampling, logprobs, ..sampler });
        self.push("advance", ops::Advance { rows, sampling, samples, count, drafts, logprobs, draft_logprobs });
    }

    /// Logits that are exact for the likely tokens and rule out the rest, which is enough for a draft.
    fn draft_head(&mut self, input: *const Activation) {
        let (model, weights, rows, logits) = (&self.program.model, self.weights, self.window.count, self.logits());
        let Some(sketch) = weights.head_sketch(model) else { return self.head(input, 0..rows as usize) };
        let part = Part { weights: sketch, sink: Sink::Floats, output: logits.cast() };
        self.multiply("draft.head", rows, input, &[part], Residual::default());
        let groups = sketch.outputs.div_ceil(4 * ops::STRIP_ROWS).min(REFINED_STRIPS);
        self.push("refine", ops::Refine { input, weights: weights.head(model), logits, rows, groups });
    }

    /// Whether [`Self::draft_cache`] needs [`Self::head_input`] to have run.
    pub fn draft_follows_final_norm(&self) -> bool {
        self.program.model.draft.is_some() && matches!(self.program.model.head_read, Read::Norm(_))
    }

    /// Fills the draft layer's cache from the main model's streams and each row's next token.
    pub fn draft_cache(&mut self, next_tokens: *const u32) {
        let Program { model, layout, .. } = self.program;
        let Some(draft) = &model.draft else { return };
        self.draft_input(draft, next_tokens);
        if let Mixer::Attention(attention) = &draft.layer.mixer {
            let block = self.block_input(&draft.layer.mixer_read);
            self.attention(attention, block, layout.layers[model.layers.len()], false);
        }
    }

    fn opening_layers(&self) -> usize {
        // Even with nothing to gather, a short first graph gets the GPU going while the long one is launched.
        self.program.model.layers.iter().position(|layer| layer.ple.is_some()).unwrap_or(1)
    }

    fn layers(&mut self, range: Range<usize>) {
        for index in range {
            let layer = &self.program.model.layers[index];
            if let Some(ple) = &layer.ple {
                self.ple(ple, self.program.layout.layers[index]);
            }
            self.layer(layer, index);
        }
    }

    fn layer(&mut self, layer: &Layer, index: usize) {
        let offsets = self.program.layout.layers[index];
        let block = self.block_input(&layer.mixer_read);
        match &layer.mixer {
            Mixer::Gdn(gdn) => self.gdn(gdn, block, offsets),
            Mixer::Attention(attention) => self.attention(attention, block, offsets, true),
        }
        let block = self.block_input(&layer.ffn_read);
        match &layer.ffn {
            Ffn::Dense(ffn) => self.dense(ffn, block),
            Ffn::Moe(moe) => self.moe(moe, block, index),
        }
    }

    /// Starts a block, by making its input from the residual.
    fn block_input(&mut self, read: &Read) -> Block {
        let normalised = self.norm_in_last_update(read);
        self.top = 0;
        let (width, mut residual) = (self.program.model.width, self.residual());
        let hyper = match read {
            Read::Norm(norm) => return Block { input: self.norm(self.streams, norm, null_mut()), residual },
            Read::Hyper(hyper) => hyper,
        };
        let (output, gates) = (self.activations(width), self.floats(self.stream_count() as usize));
        residual.gates = gates;
        let mix = ops::Mix {
            kind: self.window.kind,
            rows: self.window.count,
            streams: self.streams,
            norm: self.vector(&hyper.norm),
            down: self.matrix(&hyper.down),
            inject: hyper.inject.as_ref().map(|inject| self.matrix(inject)).unwrap_or_default(),
            up: self.matrix(&hyper.up),
            output,
            gates,
            epsilon: self.program.model.epsilon,
            normalised,
        };
        self.push("mix", mix);
        Block { input: output, residual }
    }

    /// Hands a mixer's norm to the residual update just before it, if there is one, which spares a prompt a pass over its
    /// residual. The result lies above that block's temporaries, and so above the mixer's.
    fn norm_in_last_update(&mut self, read: &Read) -> *const Activation {
        let (Read::Hyper(hyper), RowKind::Prompt) = (read, self.window.kind) else { return null() };
        let (output, weight) = (self.activations(hyper.norm.len()), self.vector(&hyper.norm));
        match self.list.ops.last_mut() {
            Some(Op::Project(ops::Project { residual, .. }) | Op::Experts(ops::Experts { residual, .. }))
                if residual.streams == self.streams =>
            {
                residual.next_norm = ops::StreamNorm { weight, output, epsilon: self.program.model.epsilon };
                output
            }
            _ => null(),
        }
    }

    /// A draft layer takes the streams from before a final mixer, but from after a final norm.
    fn final_input(&mut self, read: &Read) -> *const Activation {
        match read {
            Read::Norm(norm) if self.program.model.draft.is_some() => {
                self.top = 0;
                self.norm(self.streams, norm, self.streams)
            }
            _ => self.block_input(read).input,
        }
    }

    fn ple(&mut self, ple: &Ple, offsets: Offsets) {
        self.top = 0;
        let [key, value] = self.project("ple.in", self.ngrams, [Some(&ple.key), Some(&ple.value)]);
        let op = ops::Ple {
            window: self.window,
            key,
            value,
            key_norm: self.vector(&ple.key_norm),
            query_norm: self.vector(&ple.query_norm),
            conv_norm: self.vector(&ple.conv_norm),
            conv: self.vector(&ple.conv),
            width: self.program.model.width as u32,
            dilation: ple.dilation as u32,
            epsilon: self.program.model.epsilon,
            state_offset: offsets.ple_state,
            streams: self.streams,
        };
        for (window, first) in self.sequence_windows() {
            let (key, value) = (self.skip(key, first, ple.key.outputs()), self.skip(value, first, ple.value.outputs()));
            let streams = op.streams.wrapping_add(first * (self.stream_count() * op.width) as usize);
            self.push("ple", ops::Ple { window, key, value, streams, ..op });
        }
    }

    fn gdn(&mut self, gdn: &Gdn, block: Block, offsets: Offsets) {
        let matrices = [&gdn.qkv, &gdn.gate, &gdn.alpha, &gdn.beta].map(Some);
        let [qkv, gate, alpha, beta] = self.project("gdn.in", block.input, matrices);
        let output = self.activations(gdn.output.inputs());
        let op = ops::Gdn {
            window: self.window,
            qkv,
            gate,
            alpha,
            beta,
            conv: self.vector(&gdn.conv),
            decay: self.vector(&gdn.decay),
            decay_bias: self.vector(&gdn.decay_bias),
            norm: self.vector(&gdn.norm),
            key_heads: gdn.key_heads as u32,
            value_heads: gdn.value_heads as u32,
            silu_gate: gdn.silu_gate.into(),
            epsilon: self.program.model.epsilon,
            state_offset: offsets.mixer_state,
            output,
        };
        for (window, first) in self.sequence_windows() {
            let op = ops::Gdn {
                window,
                qkv: self.skip(qkv, first, gdn.qkv.outputs()),
                gate: self.skip(gate, first, gdn.gate.outputs()),
                alpha: self.skip(alpha, first, gdn.alpha.outputs()),
                beta: self.skip(beta, first, gdn.beta.outputs()),
                output: self.skip(output, first, gdn.output.inputs()),
                ..op
            };
            self.push("gdn", op);
        }
        self.add_product("gdn.out", output, &gdn.output, block.residual);
    }

    /// Appends to the cache and, if `attends`, reads it.
    fn attention(&mut self, attention: &Attention, block: Block, offsets: Offsets, attends: bool) {
        let (model, weights) = (&self.program.model, self.weights);
        let indexer = attention.indexer.as_ref();
        let matrices = [
            attends.then_some(&attention.query),
            Some(&attention.key),
            Some(&attention.value),
            indexer.filter(|_| attends).map(|indexer| &indexer.query),
            indexer.map(|indexer| &indexer.key),
        ];
        let [query, key, value, indexer_query, indexer_key] = self.project("attention.in", block.input, matrices);
        let output = if attends { self.activations(attention.output.inputs()) } else { null_mut() };
        let indexer = indexer.map(|indexer| ops::Indexer {
            heads: indexer.heads as u32,
            budget_blocks: indexer.budget_blocks as u32,
            query: indexer_query,
            key: indexer_key,
            query_norm: self.vector(&indexer.query_norm),
            key_norm: self.vector(&indexer.key_norm),
            state_offset: offsets.mixer_state,
            page_offset: offsets.pooled_keys,
        });
        let op = ops::Attention {
            cache: self.program.layout.cache,
            window: self.window,
            query,
            key,
            value,
            query_norm: attention.query_norm.as_ref().map_or(null(), |norm| self.vector(norm)),
            key_norm: attention.key_norm.as_ref().map_or(null(), |norm| self.vector(norm)),
            heads: attention.heads as u32,
            kv_heads: attention.kv_heads as u32,
            head_width: attention.head_width as u32,
            gated: attention.gated.into(),
            epsilon: model.epsilon,
            rope: ops::Rope {
                frequencies: weights.rope_frequencies(),
                pairs: model.rope.pairs as u32,
                gain: model.rope.gain(),
            },
            indexer: indexer.unwrap_or_default(),
            page_offset: offsets.keys_values,
            output,
        };
        for (window, first) in self.sequence_windows() {
            let inputs = [query, key, value, indexer_query, indexer_key];
            let [query, key, value, indexer_query, indexer_key] = std::array::from_fn(|index| {
                self.skip(inputs[index], first, matrices[index].map_or(0, Tensor::outputs)).cast_const()
            });
            let indexer = ops::Indexer { query: indexer_query, key: indexer_key, ..op.indexer };
            let output = self.skip(output, first, if attends { attention.output.inputs() } else { 0 });
            self.push("attention", ops::Attention { window, query, key, value, indexer, output, ..op });
        }
        if attends {
            self.add_product("attention.out", output, &attention.output, block.residual);
        }
    }

    /// The windows for an operation on sequences' state, each with the place of its first row among all. The kernels
    /// for generated rows take any number of sequences, and those for a prompt take one.
    fn sequence_windows(&self) -> Vec<(Window, usize)> {
        if self.spans.is_empty() {
            return vec![(self.window, 0)];
        }
        let mut next = 0;
        let window = |&Span { rows: count, end }| {
            let (first, rows) = (next, self.window.rows.wrapping_add(next));
            next += count;
            (Window { rows, count: count as u32, depth: end as u32, ..self.window }, first)
        };
        self.spans.iter().map(window).collect()
    }

    /// The activations that follow so many rows of this width.
    fn skip(&self, activations: *const Activation, rows: usize, width: usize) -> *mut Activation {
        activations.wrapping_byte_add(rows * width * self.program.activation_bytes).cast_mut()
    }

    fn dense(&mut self, ffn: &Swiglu, block: Block) {
        let [gate, up] = self.project("ffn.in", block.input, [Some(&ffn.gate), Some(&ffn.up)]);
        let (output, count) = (self.activations(ffn.up.outputs()), self.window.count as usize * ffn.up.outputs());
        self.push("swiglu", ops::Swiglu { gate, up, output, count });
        self.add_product("ffn.out", output, &ffn.down, block.residual);
    }

    fn moe(&mut self, moe: &Moe, block: Block, index: usize) {
        let (logits, shared_logit) = (self.floats(moe.count), self.floats(1));
        let parts =
            [self.part(&moe.router, Sink::Floats, logits), self.part(&moe.shared_router, Sink::Floats, shared_logit)];
        self.multiply("router", self.window.count, block.input, &parts, Residual::default());
        let mut op = ops::Experts {
            kind: self.window.kind,
            rows: self.window.count,
            input: block.input,
            logits,
            count: moe.count as u32,
            active: moe.active as u32,
            width: self.program.model.width as u32,
            hidden: moe.hidden as u32,
            shared_logit,
            shared_gate: self.matrix(&moe.shared.gate),
            shared_up: self.matrix(&moe.shared.up),
            shared_down: self.matrix(&moe.shared.down),
            residual: block.residual,
            ..Default::default()
        };
        let LayerExperts { shape, first, .. } = self.program.experts.layers[index];
        (op.gate, op.up, op.down) = (shape.gate, shape.up, shape.down);
        match &self.addresses.experts {
            ExpertSource::Table(table) => op.blobs = table.wrapping_add(first),
            ExpertSource::Cache(places) => self.place(places[index], &mut op),
        }
        self.push("experts", op);
    }

    /// Has the expert cache decide who computes each of the experts that `op` will need.
    fn place(&mut self, mut place: ops::Place, op: &mut ops::Experts) {
        place.tiers.defers_fetches = (op.rows <= ops::ROW_TILE).into();
        op.blobs = place.tiers.plan.wrapping_byte_add(offset_of!(ops::TierPlan, blobs)).cast();
        op.tiers = place.tiers;
        self.push("place", ops::Place { rows: op.rows, input: op.input, logits: op.logits, ..place });
    }

    /// Replaces the streams by the draft layer's input. Null `tokens` stand for the rows' own.
    fn draft_input(&mut self, draft: &DraftLayer, tokens: *const u32) {
        self.top = 0;
        let embedding = self.floats(self.program.model.width);
        self.embed(tokens, embedding, 1);
        let embedding = self.norm(embedding, &draft.embedding_norm, null_mut());
        let hidden = self.norm(self.streams, &draft.hidden_norm, null_mut());
        let part = self.part(&draft.hidden_projection, Sink::Floats, self.streams);
        self.multiply("draft.in", self.window.count * self.stream_count(), hidden, &[part], Residual::default());
        self.add_product("draft.in", embedding, &draft.embedding_projection, self.residual());
    }

    fn embed(&mut self, tokens: *const u32, streams: *mut f32, stream_count: u32) {
        let table = self.weights.embedding(&self.program.model);
        self.push("embed", ops::Embed { window: self.window, table, tokens, streams, stream_count });
    }

    fn norm(&mut self, input: *const f32, weight: &Vector, floats: *mut f32) -> *const Activation {
        let (output, width, weight) = (self.activations(weight.len()), weight.len() as u32, self.vector(weight));
        let (rows, epsilon) = (self.window.count, self.program.model.epsilon);
        self.push("norm", ops::Norm { input, weight, output, floats, rows, width, epsilon });
        output
    }

    /// The products of `input` with the matrices that are present, in one operation.
    fn project<const N: usize>(
        &mut self,
        label: &'static str,
        input: *const Activation,
        matrices: [Option<&Tensor>; N],
    ) -> [*const Activation; N] {
        let mut parts = Vec::new();
        let outputs = matrices.map(|matrix| {
            let Some(matrix) = matrix else { return null() };
            let output = self.activations(matrix.outputs());
            parts.push(self.part(matrix, Sink::Activations, output));
            output.cast_const()
        });
        self.multiply(label, self.window.count, input, &parts, Residual::default());
        outputs
    }

    /// Adds a product to the residual.
    fn add_product(&mut self, label: &'static str, input: *const Activation, matrix: &Tensor, residual: Residual) {
        let part = self.part(matrix, Sink::Residual, null_mut::<f32>());
        self.multiply(label, self.window.count, input, &[part], residual);
    }

    fn multiply(
        &mut self,
        label: &'static str,
        rows: u32,
        input: *const Activation,
        parts: &[Part],
        residual: Residual,
    ) {
        self.list.project(label, self.window.kind, rows, input, parts, residual);
    }

    fn push(&mut self, label: &'static str, op: impl Into<Op>) {
        self.list.push(label, op);
    }

    /// Samples the workspace's logits as the table says, and tells the host nothing.
    fn sampler(&self) -> ops::Sample {
        let Program { model, workspace, .. } = self.program;
        ops::Sample {
            logits: self.logits(),
            sampling: self.addresses.in_workspace(workspace.table + TABLE_SAMPLING),
            rows: self.window.count,
            width: logit_width(model) as u32,
            vocabulary: model.sampled_vocabulary as u32,
            tokens: self.addresses.in_workspace(workspace.samples),
            ..ops::Sample::default()
        }
    }

    fn logits(&self) -> *mut f32 {
        self.addresses.in_workspace(self.program.workspace.logits)
    }

    fn result<T>(&self, offset: usize) -> *mut T {
        self.addresses.results.wrapping_byte_add(offset).cast()
    }

    fn part<T>(&self, matrix: &Tensor, sink: Sink, output: *mut T) -> Part {
        Part { weights: self.matrix(matrix), sink, output: output.cast() }
    }

    fn matrix(&self, matrix: &Tensor) -> ops::Matrix {
        self.weights.matrix(matrix)
    }

    fn vector(&self, vector: &Vector) -> *const f32 {
        self.weights.vector(vector)
    }

    fn stream_count(&self) -> u32 {
        self.program.model.architecture.streams() as u32
    }

    fn residual(&self) -> Residual {
        Residual { streams: self.streams, stream_count: self.stream_count(), ..Residual::default() }
    }

    fn activations(&mut self, width: usize) -> *mut Activation {
        self.temporary(width * self.program.activation_bytes).cast()
    }

    fn floats(&mut self, width: usize) -> *mut f32 {
        self.temporary(width * size_of::<f32>()).cast()
    }

    fn temporary(&mut self, row_bytes: usize) -> *mut u8 {
        let start = self.temporaries.wrapping_add(self.top);
        self.top += (self.window.count as usize * row_bytes).next_multiple_of(256);
        self.peak = self.peak.max(self.top);
        start
    }
}
