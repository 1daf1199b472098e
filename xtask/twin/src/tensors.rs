//! The tensors of a model of any shape: their names and sizes, and the noise that fills them.

use std::path::Path;

use strata_kernels::Format::{self, F16, F32};
use strata_model::gguf::{Metadata, Writer};

use crate::shape::{NARROW_HEAD, Shape};
use crate::walk::{self, RESIDUAL};

/// The kinds of matrix that published files store in different types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The tokens' embeddings.
    Embedding,
    /// What makes the logits.
    Head,
    /// A large projection that every token meets.
    Dense,
    /// The second half of a dense feed-forward or a shared expert.
    Down,
    /// The first half of the routed experts.
    Experts,
    /// Their second half.
    ExpertsDown,
    /// Routers, gates and hyper-connections, which are usually left as floats.
    Sensitive,
    /// The n-gram table.
    Table,
    /// What makes keys of its rows.
    TableKey,
}

/// Chooses the storage type of a matrix from its role and its inputs.
pub type Formats<'a> = dyn FnMut(Role, usize) -> Format + 'a;

pub struct Tensor {
    pub name: String,
    pub format: Format,
    /// The contiguous axis first.
    pub shape: Vec<usize>,
    content: Content,
}

pub enum Content {
    Noise {
        rms: f32,
    },
    NearOne,
    Decay,
    /// The rows of one matrix and then those of another.
    Joined(Box<[Tensor; 2]>),
}

impl Tensor {
    /// Fills `out` with whole rows, from `first` on.
    pub fn fill(&self, seed: u64, first: usize, out: &mut [u8]) {
        let mut rng = walk::rng(seed, &self.name, first);
        let floats = |out: &mut [u8], next: &mut dyn FnMut() -> f32| {
            out.chunks_mut(4).for_each(|out| out.copy_from_slice(&next().to_le_bytes()));
        };
        match self.content {
            Content::Noise { rms } => self.format.fill_random(rms, rng.u64(..), out),
            Content::NearOne => floats(out, &mut || 1.0 + 0.02 * walk::normal(&mut rng)),
            Content::Decay => floats(out, &mut || -(7.0 * rng.f32() - 6.0).exp()),
            Content::Joined(ref parts) => {
                let (rows, row_bytes) = (parts[0].shape[1], self.format.row_bytes(self.shape[0]));
                let (upper, lower) = out.split_at_mut(out.len().min(rows.saturating_sub(first) * row_bytes));
                parts[0].fill(seed, first, upper);
                parts[1].fill(seed, first.saturating_sub(rows), lower);
            }
        }
    }
}

/// The matrices that llama.cpp's converter joins: the name of the whole, and those of its parts in order.
const JOINS: [(&str, [&str; 2]); 4] = [
    ("hc_attn_down_inject", ["hc_attn_down", "hc_attn_inject"]),
    ("hc_ffn_down_inject", ["hc_ffn_down", "hc_ffn_inject"]),
    ("attn_qkv_gate", ["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
];

/// Joins matrices as that converter does. The second of a pair takes the storage type of the first.
pub fn join(mut tensors: Vec<Tensor>) -> Vec<Tensor> {
    for (joined, [upper, lower]) in JOINS {
        while let Some(place) = tensors.iter().position(|tensor| tensor.name.ends_with(&format!(".{lower}.weight"))) {
            let second = tensors.remove(place);
            let partner = second.name.replace(lower, upper);
            let place = tensors.iter().position(|tensor| tensor.name == partner).expect("a layer has both or neither");
            let first = tensors.remove(place);
            let (name, format) = (partner.replace(upper, joined), first.format);
            let shape = vec![first.shape[0], first.shape[1] + second.shape[1]];
            let content = Content::Joined(Box::new([first, Tensor { format, ..second }]));
            tensors.insert(place, Tensor { name, format, shape, content });
        }
    }
    tensors
}

/// Writes a GGUF file. `fill` is given a tensor, and what [`Tensor::fill`] takes.
pub fn write(
    path: &Path,
    metadata: Metadata,
    tensors: &[Tensor],
    fill: impl Fn(&Tensor, usize, &mut [u8]) + Copy + Sync,
) -> strata_model::Result<()> {
    let mut writer = Writer::new(metadata);
    for tensor in tensors {
        writer.tensor(&tensor.name, tensor.format, &tensor.shape, move |row, out| fill(tensor, row, out));
    }
    writer.write(path)
}

/// Collects tensors under a common prefix.
#[derive(Default)]
pub struct List {
    pub prefix: String,
    pub tensors: Vec<Tensor>,
}

impl List {
    pub fn add(&mut self, name: &str, format: Format, shape: &[usize], content: Content) {
        self.tensors.push(Tensor { name: format!("{}{name}", self.prefix), format, shape: shape.to_vec(), content });
    }

    /// Noise that makes outputs `gain` times as large as inputs.
    pub fn matrix(&mut self, name: &str, format: Format, shape: &[usize], gain: f32) {
        self.add(&format!("{name}.weight"), format, shape, Content::Noise { rms: gain / (shape[0] as f32).sqrt() });
    }

    pub fn norm(&mut self, name: &str, width: usize) {
        self.add(&format!("{name}.weight"), F32, &[width], Content::NearOne);
    }

    pub fn bias(&mut self, name: &str, width: usize, rms: f32) {
        self.add(&format!("{name}.bias"), F32, &[width], Content::Noise { rms });
    }
}

/// Lists the parts of a model.
struct Parts<'a, 'b> {
    list: List,
    shape: &'a Shape,
    formats: &'a mut Formats<'b>,
}

impl Parts<'_, '_> {
    fn matrix(&mut self, name: &str, role: Role, shape: &[usize], gain: f32) {
        self.list.matrix(name, (self.formats)(role, shape[0]), shape, gain);
    }

    /// What comes before a block: a hyper-connection, or else a norm.
    fn read(&mut self, hyper: &str, plain: &str, writes: bool) {
        let (wide, rank) = (4 * self.shape.width, self.shape.rank);
        if !self.shape.is_flash_next() {
            return self.list.norm(plain, self.shape.width);
        }
        self.list.norm(&format!("{hyper}_norm"), wide);
        self.matrix(&format!("{hyper}_down"), Role::Sensitive, &[wide, rank], 4.0);
        self.matrix(&format!("{hyper}_up"), Role::Sensitive, &[rank, wide], 0.5);
        if writes {
            self.matrix(&format!("{hyper}_inject"), Role::Sensitive, &[wide, 4], 2.0);
        }
    }

    fn layer(&mut self, index: usize) {
        self.list.prefix = format!("blk.{index}.");
        self.read("hc_attn", "attn_norm", true);
        self.read("hc_ffn", if self.shape.is_llama() { "ffn_norm" } else { "post_attention_norm" }, true);
        if self.shape.attends(index) {
            self.attention();
        } else {
            self.gdn();
        }
        if self.shape.is_flash_next() && index == self.shape.table.layer {
            self.ngrams();
        }
        self.feed_forward();
    }

    fn attention(&mut self) {
        let Shape { width, heads: (heads, kv_heads), head_width, .. } = *self.shape;
        // Only a llama has no gate, and no norm to keep its scores small.
        let (queries, gain) = if self.shape.is_llama() { (heads, 1.0) } else { (2 * heads, 2.0) };
        for (name, heads) in [("attn_q", queries), ("attn_k", kv_heads), ("attn_v", kv_heads)] {
            self.matrix(name, Role::Dense, &[width, heads * head_width], gain);
        }
        self.matrix("attn_output", Role::Dense, &[heads * head_width, width], 0.08 * RESIDUAL);
        for (part, heads) in [("q", self.shape.indexer.0), ("k", 1)] {
            if self.shape.is_flash_next() {
                self.matrix(&format!("indexer.{part}_proj"), Role::Sensitive, &[width, heads * NARROW_HEAD], 2.0);
                self.list.norm(&format!("indexer.{part}_norm"), NARROW_HEAD);
            }
            if !self.shape.is_llama() {
                self.list.norm(&format!("attn_{part}_norm"), head_width);
            }
        }
    }

    fn gdn(&mut self) {
        let Shape { width, gdn_heads: (key_heads, heads), .. } = *self.shape;
        let (channels, values) = ((2 * key_heads + heads) * NARROW_HEAD, heads * NARROW_HEAD);
        self.matrix("attn_qkv", Role::Dense, &[width, channels], 2.0);
        self.matrix("attn_gate", Role::Dense, &[width, values], 2.0);
        self.matrix("ssm_out", Role::Dense, &[values, width], 0.04 * RESIDUAL);
        self.matrix("ssm_alpha", Role::Sensitive, &[width, heads], 2.0);
        self.matrix("ssm_beta", Role::Sensitive, &[width, heads], 2.0);
        self.list.matrix("ssm_conv1d", F32, &[4, channels], 1.0);
        self.list.norm("ssm_norm", NARROW_HEAD);
        self.list.add("ssm_a", F32, &[heads], Content::Decay);
        self.list.bias("ssm_dt", heads, 0.5);
    }

    fn ngrams(&mut self) {
        let Shape { width, table, .. } = *self.shape;
        self.matrix("ple_key", Role::TableKey, &[table.heads * table.width, 4 * width], 2.0);
        self.matrix("ple_value", Role::Sensitive, &[table.heads * table.width, width], 0.05 * RESIDUAL);
        self.list.matrix("ple_conv1d", F16, &[4, 4 * width], 0.5);
        ["ple_norm_key", "ple_norm_query", "ple_norm_conv"].iter().for_each(|name| self.list.norm(name, 4 * width));
    }

    fn feed_forward(&mut self) {
        let Shape { width, hidden, experts, .. } = *self.shape;
        let suffix = if self.shape.has_experts() { "_shexp" } else { "" };
        for half in ["gate", "up"] {
            self.matrix(&format!("ffn_{half}{suffix}"), Role::Dense, &[width, hidden], 2.0);
        }
        self.matrix(&format!("ffn_down{suffix}"), Role::Down, &[hidden, width], 0.04 * RESIDUAL);
        if self.shape.has_experts() {
            self.matrix("ffn_gate_inp", Role::Sensitive, &[width, experts.count], 1.0);
            self.matrix("ffn_gate_inp_shexp", Role::Sensitive, &[width], 2.0);
            for half in ["gate", "up"] {
                self.matrix(&format!("ffn_{half}_exps"), Role::Experts, &[width, experts.hidden, experts.count], 2.0);
            }
            self.matrix("ffn_down_exps", Role::ExpertsDown, &[experts.hidden, width, experts.count], 0.08 * RESIDUAL);
        }
    }
}

/// Everything of a model but its n-gram table, from the embedding and the head on.
pub fn body(shape: &Shape, embedding_rms: f32, formats: &mut Formats) -> Vec<Tensor> {
    let (mut parts, sizes) = (Parts { list: List::default(), shape, formats }, [shape.width, shape.vocabulary]);
    parts.matrix("token_embd", Role::Embedding, &sizes, embedding_rms * (shape.width as f32).sqrt());
    parts.matrix("output", Role::Head, &sizes, 1.0);
    parts.read("output_hc", "output_norm", false);
    (0..shape.layers).for_each(|index| parts.layer(index));
    parts.list.tensors
}

pub fn table(shape: &Shape, format: Format) -> Tensor {
    let rows = shape.table.head_rows().iter().sum::<u64>().next_multiple_of(128) as usize;
    let (name, shape) = ("per_layer_token_embd.weight".to_owned(), vec![shape.table.width, rows]);
    Tensor { name, format, shape, content: Content::Noise { rms: 1.0 } }
}

/// The draft layer of a `qwen4exp`.
pub fn draft(shape: &Shape, formats: &mut Formats) -> Vec<Tensor> {
    let mut parts = Parts { list: List::default(), shape, formats };
    parts.layer(shape.layers);
    parts.matrix("nextn.eh_proj", Role::Dense, &[2 * shape.width, shape.width], 1.0);
    parts.list.norm("nextn.enorm", shape.width);
    parts.list.norm("nextn.hnorm", 4 * shape.width);
    parts.read("nextn.hc_head", "", false);
    parts.list.tensors
}
