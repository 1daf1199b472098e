//! Attention layers and sequences of random inputs on a rig, for tests and benchmarks.

#![allow(dead_code, reason = "tests and benchmarks each use a part")]

use std::ops::Range;
use std::ptr::{null, null_mut};

use strata_kernels::ops::{
    Attention, CacheFormat, INDEXER_WIDTH, Indexer, PAGE_TOKENS, Page, Rope, Row, RowKind, Window,
};

use crate::kit::Rig;

pub const INDEXER: usize = INDEXER_WIDTH as usize;
pub const EPSILON: f32 = 1e-6;
pub const ROPE_GAIN: f32 = 1.07;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub rope_pairs: usize,
    /// Whether heads are normalised and gated, as Qwen's are.
    pub gated: bool,
    pub indexer_heads: usize,
    pub budget: usize,
    pub cache: CacheFormat,
}

pub const FLASH_NEXT: Sizes = Sizes {
    heads: 24,
    kv_heads: 2,
    width: 256,
    rope_pairs: 32,
    gated: true,
    indexer_heads: 4,
    budget: 512,
    cache: CacheFormat::F16,
};

/// The projections of one token.
pub struct Token {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
    pub value: Vec<f32>,
    pub indexer_query: Vec<f32>,
    pub indexer_key: Vec<f32>,
}

/// One sequence's inputs and memory, which starts as NaN.
pub struct Sequence {
    /// Repeated for as long as the sequence lasts.
    pub tokens: Vec<Token>,
    pub length: usize,
    pub state: *mut u8,
    pub table: *const Page,
    pub pages: Vec<Page>,
}

impl Sequence {
    pub fn token(&self, index: usize) -> &Token {
        &self.tokens[index % self.tokens.len()]
    }
}

/// Three axes that differ from each other and from the index, as they do in and after a picture.
pub fn position(index: usize) -> [u32; 3] {
    [index + 5, index / 3, index % 7 + index / 2].map(|at| at as u32)
}

/// Consecutive rows of a sequence, or of padding.
pub type Run<'a> = (Option<&'a Sequence>, Range<usize>);

/// Layers that share their weights and inputs.
pub struct Scene<'a> {
    pub rig: &'a Rig,
    pub sizes: Sizes,
    pub layers: usize,
    pub frequencies: Vec<f32>,
    /// For attention's query and key, and then the indexer's.
    pub norms: [Vec<f32>; 4],
    /// Random values, of which inputs are slices.
    pool: Vec<f32>,
    template: Attention,
}

impl<'a> Scene<'a> {
    pub fn new(rig: &'a Rig, sizes: Sizes, layers: usize) -> Self {
        let pairs = sizes.rope_pairs;
        let frequencies: Vec<_> = (0..pairs).map(|pair| 1e7_f32.powf(-(pair as f32) / pairs as f32)).collect();
        let norms = [sizes.width, sizes.width, INDEXER, INDEXER]
            .map(|width| rig.random(width, 0.2).iter().map(|weight| 1.0 + weight).collect::<Vec<_>>());
        let head_norm = |norm: &[f32]| if sizes.gated { rig.upload(norm).cast_const() } else { null() };
        let template = Attention {
            query_norm: head_norm(&norms[0]),
            key_norm: head_norm(&norms[1]),
            heads: sizes.heads as u32,
            kv_heads: sizes.kv_heads as u32,
            head_width: sizes.width as u32,
            gated: sizes.gated.into(),
            epsilon: EPSILON,
            cache: sizes.cache,
            rope: Rope { frequencies: rig.upload(&frequencies), pairs: pairs as u32, gain: ROPE_GAIN },
            indexer: Indexer {
                heads: sizes.indexer_heads as u32,
                budget_blocks: sizes.budget as u32,
                query_norm: rig.upload(&norms[2]),
                key_norm: rig.upload(&norms[3]),
                ..Indexer::default()
            },
            ..Attention::default()
        };
        Self { rig, sizes, layers, frequencies, norms, pool: rig.random(1 << 18, 1.0), template }
    }

    pub fn page_bytes(&self) -> usize {
        Attention::page_bytes(self.template.kv_heads, self.template.head_width, self.sizes.cache)
    }

    pub fn row_values(&self) -> usize {
        self.sizes.heads * self.sizes.width
    }

    /// Every eleventh token has an indexer query of zeros, which ties all blocks.
    pub fn tokens(&self, count: usize, seed: u64) -> Vec<Token> {
        let mut tokens = self.untied_tokens(count, seed);
        tokens.iter_mut().skip(10).step_by(11).for_each(|token| token.indexer_query.fill(0.0));
        tokens
    }

    pub fn untied_tokens(&self, count: usize, seed: u64) -> Vec<Token> {
        let Sizes { kv_heads, width, gated, indexer_heads, .. } = self.sizes;
        let (pool, mut random) = (&self.pool, fastrand::Rng::with_seed(seed));
        let mut draw = |count: usize| pool[random.usize(..pool.len() - count)..][..count].to_vec();
        let token = |_| Token {
            query: draw(self.row_values() << usize::from(gated)),
            key: draw(kv_heads * width),
            value: draw(kv_heads * width),
            indexer_query: draw(indexer_heads * INDEXER),
            indexer_key: draw(INDEXER),
        };
        (0..count).map(token).collect()
    }

    /// A sequence with room for `length` tokens, whose pages lie in memory backwards.
    pub fn sequence(&self, tokens: Vec<Token>, length: usize) -> Sequence {
        let count = length.div_ceil(PAGE_TOKENS as usize);
        let (cache, pooled) = (self.layers * self.page_bytes(), self.layers * Indexer::PAGE_BYTES);
        let bytes = count * (cache + pooled);
        let memory: *mut u8 = if bytes < 1 << 26 { self.rig.poisoned(bytes) } else { self.rig.zeroed(bytes) };
        let starts = (0..count).rev().map(|page| memory.wrapping_add(page * (cache + pooled)));
        let pages: Vec<_> =
            starts.map(|start| Page { keys_values: start, pooled_keys: start.wrapping_add(cache) }).collect();
        let state = self.rig.poisoned(self.layers * Indexer::STATE_BYTES);
        Sequence { tokens, length, state, table: self.rig.upload(&pages), pages }
    }

    fn rows(&self, kind: RowKind, runs: &[Run]) -> Window {
        let mut rows = Vec::new();
        let mut depth = 0;
        for (sequence, range) in runs {
            let Some(sequence) = sequence else {
                rows.extend(range.clone().map(|_| Row::default()));
                continue;
            };
            depth = depth.max(if kind == RowKind::Prompt { range.end } else { sequence.length });
            rows.extend(range.clone().map(|index| Row {
                state: sequence.state,
                pages: sequence.table,
                index: index as u32,
                position: position(index),
                run_offset: (index - range.start) as u32,
                run_length: range.len() as u32,
                ..Row::default()
            }));
        }
        Window { rows: self.rig.upload(&rows), count: rows.len() as u32, kind, depth: depth as u32 }
    }

    /// The operation of each layer on a window. Without `attend` they only fill the cache.
    pub fn window(&self, kind: RowKind, runs: &[Run], attend: bool) -> Vec<Attention> {
        let any = runs.iter().find_map(|run| run.0).expect("a run that is not padding");
        let tokens =
            runs.iter().flat_map(|(sequence, range)| range.clone().map(|index| sequence.unwrap_or(any).token(index)));
        let input =
            |part: fn(&Token) -> &[f32]| self.rig.activations(&tokens.clone().map(part).collect::<Vec<_>>().concat());
        let mut op = Attention { window: self.rows(kind, runs), output: null_mut(), ..self.template };
        (op.key, op.value) = (input(|token| &token.key), input(|token| &token.value));
        op.indexer.key = input(|token| &token.indexer_key);
        if attend {
            (op.query, op.indexer.query) = (input(|token| &token.query), input(|token| &token.indexer_query));
            op.output = self.rig.poisoned_activations(op.window.count as usize * self.row_values());
        }
        let layer = |layer: usize| {
            let (state_offset, page_offset) = (layer * Indexer::STATE_BYTES, layer * Indexer::PAGE_BYTES);
            let indexer = Indexer { state_offset, page_offset, ..op.indexer };
            Attention { indexer, page_offset: layer * self.page_bytes(), ..op }
        };
        (0..self.layers).map(layer).collect()
    }

    pub fn run(&self, ops: &[Attention]) {
        self.rig.run(&ops.iter().map(|&op| op.into()).collect::<Vec<_>>());
    }

    /// Runs a window, and gives the last layer's output.
    pub fn attend(&self, kind: RowKind, runs: &[Run]) -> Vec<f32> {
        let ops = self.window(kind, runs, true);
        self.run(&ops);
        self.rig.read_activations(ops[0].output, ops[0].window.count as usize * self.row_values())
    }

    /// Appends a sequence's first tokens, uploading the inputs that repeat only once.
    pub fn fill(&self, sequence: &Sequence, end: usize) {
        let period = sequence.tokens.len().min(end);
        let mut ops = self.window(RowKind::Prompt, &[(Some(sequence), 0..period)], false);
        for start in (0..end).step_by(period) {
            let window = self.rows(RowKind::Prompt, &[(Some(sequence), start..end.min(start + period))]);
            ops.iter_mut().for_each(|op| op.window = window);
            self.run(&ops);
        }
    }

    /// All of a sequence's state and pages.
    pub fn memory(&self, sequence: &Sequence) -> Vec<u8> {
        let page_bytes = self.layers * (self.page_bytes() + Indexer::PAGE_BYTES);
        let pages = sequence.pages.iter().flat_map(|page| self.rig.read(page.keys_values, page_bytes));
        self.rig.read(sequence.state, self.layers * Indexer::STATE_BYTES).into_iter().chain(pages).collect()
    }
}
