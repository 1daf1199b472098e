//! The models that have short names: where they are published, and the sizes that say which machine they fit.

/// One published file of a named model.
pub struct Entry {
    /// The name without a quantisation.
    pub family: &'static str,
    pub quant: &'static str,
    /// What it is for, in a few words.
    pub summary: &'static str,
    pub repo: &'static str,
    pub commit: &'static str,
    /// The draft layer that goes with it, unless its repository's own is taken.
    pub draft: Option<PinnedFile>,
    /// The weights that every token reads, the draft layer's included.
    pub dense_bytes: u64,
    /// The routed experts, the draft layer's included.
    pub expert_bytes: u64,
    /// What is downloaded besides: the vision tower, and any n-gram table.
    pub other_bytes: u64,
    pub shape: Shape,
}

/// What a forecast of a model's speed needs, beside its bytes. The weights do not count the draft layer or the LM head.
#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: f64,
    /// The weights that a prompt's token is multiplied by: those that all tokens share, and its routed experts'.
    pub dense_weights: f64,
    pub routed_weights: f64,
    /// The share of the routed experts that a token chooses.
    pub chosen_share: f64,
    /// The part of the entry's expert bytes that is the draft layer's.
    pub draft_expert_bytes: u64,
}

const FLASH_NEXT_SHAPE: Shape = Shape {
    layers: 48.0,
    dense_weights: 3.68e9,
    routed_weights: 2.36e9,
    chosen_share: 10.0 / 512.0,
    draft_expert_bytes: 2_800 * MB,
};

const fn dense(layers: f64, dense_weights: f64) -> Shape {
    Shape { layers, dense_weights, routed_weights: 0.0, chosen_share: 0.0, draft_expert_bytes: 0 }
}

/// A file whose bytes cannot change under us.
#[derive(Clone, Copy)]
pub struct PinnedFile {
    pub repo: &'static str,
    pub commit: &'static str,
    pub path: &'static str,
}

pub const FLASH_NEXT: &str = "flash-next";
/// A model that runs anywhere, for trying Strata.
pub const SMOLLM2: &str = "smollm2";
pub const SMOLLM2_REPO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const MB: u64 = 1_000_000;
const TOWER_BYTES: u64 = 900 * MB;
const DENSE_27B_REPO: &str = "ggml-org/Qwen3.8-27B-GGUF";
const DENSE_27B_COMMIT: &str = "0669b98607d47046c7c2b3f801011d54a08cfccf";

/// `first_shard` holds all the weights but the n-gram table and the draft layer.
const fn flash_next(quant: &'static str, first_shard: u64, summary: &'static str) -> Entry {
    let (dense_bytes, draft_bytes) = (3_600 * MB, FLASH_NEXT_SHAPE.draft_expert_bytes);
    Entry {
        family: FLASH_NEXT,
        quant,
        summary,
        repo: "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF",
        commit: "ed59f92082b1e93c0e96d60a8b11aab089b52f09",
        draft: Some(PinnedFile {
            repo: "unsloth/Qwen3.8-Flash-Next-GGUF",
            commit: "38bb39ee97821de2c9009abb7e93950eec396e66",
            path: "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf",
        }),
        dense_bytes,
        expert_bytes: first_shard - dense_bytes + draft_bytes,
        other_bytes: 28_800 * MB + TOWER_BYTES,
        shape: FLASH_NEXT_SHAPE,
    }
}

/// The most capable family comes first, and within a family the fastest file, which its bare name stands for.
pub static CATALOG: [Entry; 8] = [
    flash_next("q2_0", 37_600 * MB, "125B, fastest"),
    flash_next("iq2_xs", 39_200 * MB, "125B"),
    flash_next("iq3_xxs", 47_000 * MB, "125B"),
    flash_next("iq3_s", 54_800 * MB, "125B, most precise"),
    Entry {
        family: "flash-next-coder",
        repo: "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-Coder-GGUF",
        commit: "5348543e0147355ac9cbcb031184a3546350988e",
        shape: Shape { chosen_share: 10.0 / 256.0, ..FLASH_NEXT_SHAPE },
        ..flash_next("iq1_m", 29_600 * MB, "pruned for code")
    },
    Entry {
        family: "qwen3.6-35b",
        quant: "ud-q4_k_m",
        summary: "35B mixture",
        repo: "unsloth/Qwen3.6-35B-A3B-MTP-GGUF",
        commit: "5bc3e238d916f48a861bac2f8a1990a0e9b7e98d",
        draft: None,
        dense_bytes: 2_660 * MB,
        expert_bytes: 20_000 * MB,
        other_bytes: TOWER_BYTES,
        shape: Shape {
            routed_weights: 1e9,
            chosen_share: 8.0 / 256.0,
            draft_expert_bytes: 500 * MB,
            ..dense(40.0, 1.4e9)
        },
    },
    Entry {
        family: "qwen3.8-27b",
        quant: "q4_k_m",
        summary: "27B dense",
        repo: DENSE_27B_REPO,
        commit: DENSE_27B_COMMIT,
        draft: Some(PinnedFile { repo: DENSE_27B_REPO, commit: DENSE_27B_COMMIT, path: "mtp-Qwen3.8-27B-Q4_0.gguf" }),
        dense_bytes: (18_970 + 1_680) * MB,
        expert_bytes: 0,
        other_bytes: TOWER_BYTES,
        shape: dense(64.0, 24.4e9),
    },
    Entry {
        family: "qwen3.5-4b",
        quant: "q4_k_m",
        summary: "4B dense",
        repo: "unsloth/Qwen3.5-4B-MTP-GGUF",
        commit: "86835bf9949e4d14d6860f7910b1340ad4f271a9",
        draft: None,
        dense_bytes: 2_830 * MB,
        expert_bytes: 0,
        other_bytes: 700 * MB,
        shape: dense(32.0, 3.6e9),
    },
];

/// The files of a family.
pub fn family(name: &str) -> impl Iterator<Item = &'static Entry> {
    CATALOG.iter().filter(move |entry| entry.family == name)
}

/// Every short name.
pub fn names() -> impl Iterator<Item = String> {
    CATALOG.iter().map(Entry::name).chain([SMOLLM2.to_owned()])
}

impl Entry {
    /// Its short name, with the quantisation if its family has several.
    pub fn name(&self) -> String {
        match family(self.family).count() {
            1 => self.family.to_owned(),
            _ => format!("{}:{}", self.family, self.quant),
        }
    }

    /// The routed experts without the draft layer's.
    pub fn main_expert_bytes(&self) -> f64 {
        (self.expert_bytes - self.shape.draft_expert_bytes) as f64
    }

    /// Those of them that one token reads.
    pub fn token_expert_bytes(&self) -> f64 {
        self.shape.chosen_share * self.main_expert_bytes()
    }

    pub fn download_bytes(&self) -> u64 {
        self.dense_bytes + self.expert_bytes + self.other_bytes
    }
}
