//! The twin's tensors: their names, shapes and storage types, and what fills them.

use std::iter;

use strata_kernels::Format::{self, *};

use crate::walk::{self, RESIDUAL, VOCABULARY, WIDTH, Walk};

pub const EXPERTS: usize = 512;
/// The residual's four streams together.
const WIDE: usize = 4 * WIDTH;

/// How many of the published Q2_0 file's dense projections, and its shared experts' second halves, have each type.
const DENSE_MIX: [(Format, usize); 6] = [(Q3_K, 90), (Q2_0, 41), (IQ4_XS, 56), (Q4_K, 38), (Q5_K, 15), (Q6_K, 12)];
const SHARED_DOWN_MIX: [(Format, usize); 5] = [(Q4_0, 16), (Q2_0, 16), (Q5_0, 7), (IQ4_NL, 7), (Q8_0, 2)];
/// Deals those types so that the bytes add up to nearly the published file's.
pub const MIX_SEED: u64 = 1610;

pub struct Tensor {
    pub name: String,
    pub format: Format,
    /// The contiguous axis first.
    pub shape: Vec<usize>,
    content: Content,
}

enum Content {
    Noise { rms: f32 },
    NearOne,
    Decay,
    Router,
    Embedding,
    Head,
    DraftInput,
}

impl Tensor {
    /// Fills `out` with whole rows, from `first` on.
    pub fn fill(&self, walk: &Walk, seed: u64, first: usize, out: &mut [u8]) {
        let mut rng = walk::rng(seed, &self.name, first);
        let floats = |out: &mut [u8], next: &mut dyn FnMut() -> f32| {
            out.chunks_mut(4).for_each(|out| out.copy_from_slice(&next().to_le_bytes()));
        };
        let rows = out.chunks_mut(self.format.row_bytes(self.shape[0])).zip(first..);
        match self.content {
            Content::Noise { rms } => self.format.fill_random(rms, rng.u64(..), out),
            Content::NearOne => floats(out, &mut || 1.0 + 0.02 * walk::normal(&mut rng)),
            Content::Decay => floats(out, &mut || -(7.0 * rng.f32() - 6.0).exp()),
            Content::Router => rows.for_each(|(out, _)| walk::router(&mut rng, out)),
            Content::Embedding => rows.for_each(|(out, row)| walk.embedding(row, out)),
            Content::Head => rows.for_each(|(out, row)| walk.head(row, out)),
            Content::DraftInput => rows.for_each(|(out, row)| walk::draft_input(&mut rng, row, out)),
        }
    }
}

/// Collects tensors under a common prefix.
#[derive(Default)]
struct List {
    prefix: String,
    tensors: Vec<Tensor>,
}

/// The storage types that layers take in turn.
struct Formats<D> {
    dense: D,
    shared_down: D,
    experts: Format,
    experts_down: Format,
}

impl List {
    fn add(&mut self, name: &str, format: Format, shape: &[usize], content: Content) {
        self.tensors.push(Tensor { name: format!("{}{name}", self.prefix), format, shape: shape.to_vec(), content });
    }

    /// Noise that makes outputs `gain` times as large as inputs.
    fn matrix(&mut self, name: &str, format: Format, shape: &[usize], gain: f32) {
        self.add(&format!("{name}.weight"), format, shape, Content::Noise { rms: gain / (shape[0] as f32).sqrt() });
    }

    fn norm(&mut self, name: &str, width: usize) {
        self.add(&format!("{name}.weight"), F32, &[width], Content::NearOne);
    }

    fn bias(&mut self, name: &str, width: usize, rms: f32) {
        self.add(&format!("{name}.bias"), F32, &[width], Content::Noise { rms });
    }

    fn mixer(&mut self, name: &str) {
        self.norm(&format!("{name}_norm"), WIDE);
        self.matrix(&format!("{name}_down"), BF16, &[WIDE, 320], 4.0);
        self.matrix(&format!("{name}_up"), BF16, &[320, WIDE], 0.5);
    }

    fn layer(&mut self, index: u32, attends: bool, formats: &mut Formats<impl Iterator<Item = Format>>) {
        self.prefix = format!("blk.{index}.");
        let mut dense = || formats.dense.next().expect("the mix has a type for each projection");
        for name in ["hc_attn", "hc_ffn"] {
            self.mixer(name);
            self.matrix(&format!("{name}_inject"), BF16, &[WIDE, 4], 2.0);
        }
        if attends {
            for (name, outputs) in [("attn_q", 12288), ("attn_k", 512), ("attn_v", 512)] {
                self.matrix(name, dense(), &[WIDTH, outputs], 2.0);
            }
            self.matrix("attn_output", dense(), &[6144, WIDTH], 0.08 * RESIDUAL);
            for (part, outputs) in [("q", 512), ("k", 128)] {
                self.matrix(&format!("indexer.{part}_proj"), BF16, &[WIDTH, outputs], 2.0);
                self.norm(&format!("indexer.{part}_norm"), 128);
                self.norm(&format!("attn_{part}_norm"), 256);
            }
        } else {
            self.matrix("attn_qkv", dense(), &[WIDTH, 10240], 2.0);
            self.matrix("attn_gate", dense(), &[WIDTH, 6144], 2.0);
            self.matrix("ssm_out", dense(), &[6144, WIDTH], 0.04 * RESIDUAL);
            self.matrix("ssm_alpha", BF16, &[WIDTH, 48], 2.0);
            self.matrix("ssm_beta", BF16, &[WIDTH, 48], 2.0);
            self.matrix("ssm_conv1d", F32, &[4, 10240], 1.0);
            self.norm("ssm_norm", 128);
            self.add("ssm_a", F32, &[48], Content::Decay);
            self.bias("ssm_dt", 48, 0.5);
        }
        if index == 1 {
            self.matrix("ple_key", Q2_0, &[WIDTH, WIDE], 2.0);
            self.matrix("ple_value", BF16, &[WIDTH, WIDTH], 0.05 * RESIDUAL);
            self.matrix("ple_conv1d", F16, &[4, WIDE], 0.5);
            ["ple_norm_key", "ple_norm_query", "ple_norm_conv"].iter().for_each(|name| self.norm(name, WIDE));
        }
        self.add("ffn_gate_inp.weight", BF16, &[WIDTH, EXPERTS], Content::Router);
        self.matrix("ffn_gate_inp_shexp", BF16, &[WIDTH], 2.0);
        for half in ["gate", "up"] {
            self.matrix(&format!("ffn_{half}_shexp"), dense(), &[WIDTH, 640], 2.0);
            self.matrix(&format!("ffn_{half}_exps"), formats.experts, &[WIDTH, 640, EXPERTS], 2.0);
        }
        let shared_down = formats.shared_down.next().expect("the mix has a type for each layer");
        self.matrix("ffn_down_shexp", shared_down, &[640, WIDTH], 0.04 * RESIDUAL);
        self.matrix("ffn_down_exps", formats.experts_down, &[640, WIDTH, EXPERTS], 0.08 * RESIDUAL);
    }
}

/// Everything of the main model but its n-gram table.
pub fn body(layers: u32, experts: Format, mix_seed: u64) -> Vec<Tensor> {
    let deal = |mix: &[(Format, usize)]| {
        let mut formats: Vec<_> = mix.iter().flat_map(|&(format, count)| iter::repeat_n(format, count)).collect();
        fastrand::Rng::with_seed(mix_seed).shuffle(&mut formats);
        formats.into_iter()
    };
    let (dense, shared_down) = (deal(&DENSE_MIX), deal(&SHARED_DOWN_MIX));
    let mut formats = Formats { dense, shared_down, experts, experts_down: Q2_0 };
    let mut list = List::default();
    list.add("token_embd.weight", Q3_K, &[WIDTH, VOCABULARY], Content::Embedding);
    list.add("output.weight", Q5_K, &[WIDTH, VOCABULARY], Content::Head);
    list.mixer("output_hc");
    (0..layers).for_each(|index| list.layer(index, index % 4 == 3, &mut formats));
    list.tensors
}

pub fn table(rows: u64) -> Tensor {
    let (name, shape) = ("per_layer_token_embd.weight".to_owned(), vec![160, rows.next_multiple_of(128) as usize]);
    Tensor { name, format: IQ4_NL, shape, content: Content::Noise { rms: 1.0 } }
}

/// The draft layer that follows `layers` others.
pub fn draft(layers: u32) -> Vec<Tensor> {
    let (mut list, all) = (List::default(), iter::repeat(Q8_0));
    list.layer(layers, true, &mut Formats { dense: all.clone(), shared_down: all, experts: Q8_0, experts_down: Q8_0 });
    list.add("nextn.eh_proj.weight", Q8_0, &[2 * WIDTH, WIDTH], Content::DraftInput);
    list.norm("nextn.enorm", WIDTH);
    list.norm("nextn.hnorm", WIDE);
    list.mixer("nextn.hc_head");
    list.tensors
}

/// The vision tower.
pub fn tower() -> Vec<Tensor> {
    const TOWER_WIDTH: usize = 1152;
    let linear = |list: &mut List, name, inputs, outputs| {
        list.matrix(name, BF16, &[inputs, outputs], 1.0);
        list.bias(name, outputs, 0.02);
    };
    let layer_norm = |list: &mut List, name| {
        list.norm(name, TOWER_WIDTH);
        list.bias(name, TOWER_WIDTH, 0.02);
    };
    let mut list = List::default();
    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
        list.add(name, F32, &[16, 16, 3, TOWER_WIDTH], Content::Noise { rms: 0.03 });
    }
    list.bias("v.patch_embd", TOWER_WIDTH, 0.02);
    list.matrix("v.position_embd", F32, &[TOWER_WIDTH, 2304], 4.0);
    layer_norm(&mut list, "v.post_ln");
    linear(&mut list, "mm.0", 4 * TOWER_WIDTH, 4 * TOWER_WIDTH);
    linear(&mut list, "mm.2", 4 * TOWER_WIDTH, WIDTH);
    for index in 0..27 {
        list.prefix = format!("v.blk.{index}.");
        layer_norm(&mut list, "ln1");
        layer_norm(&mut list, "ln2");
        linear(&mut list, "attn_qkv", TOWER_WIDTH, 3 * TOWER_WIDTH);
        linear(&mut list, "attn_out", TOWER_WIDTH, TOWER_WIDTH);
        linear(&mut list, "ffn_up", TOWER_WIDTH, 4304);
        linear(&mut list, "ffn_down", 4304, TOWER_WIDTH);
    }
    list.tensors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_those_of_the_published_files() {
        let bytes = |tensor: &Tensor| tensor.format.row_bytes(tensor.shape.iter().product());
        let body = body(48, Q2_0, MIX_SEED);
        assert_eq!((body.len(), tower().len()), (1223, 334));
        // The published shard's header takes about 11 MB.
        let file = body.iter().map(bytes).sum::<usize>() + 11_000_000;
        assert!(file.abs_diff(37_623_740_192) < 1_000_000, "{file}");
        assert_eq!(bytes(&table(crate::metadata::table_heads(20_000_000).iter().sum())) + 192, 28_800_138_432);
    }
}
