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
    let (dense_bytes, draft_bytes) = (3_600 * MB, 2_800 * MB);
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

    pub fn download_bytes(&self) -> u64 {
        self.dense_bytes + self.expert_bytes + self.other_bytes
    }
}
