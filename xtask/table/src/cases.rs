//! What the table measures. No size here is one that a kernel was tuned to.

use std::path::Path;

use strata_kernels::Format::{self, *};
use strata_model::Architecture;
use strata_twin::{Experts, Role, Shape, Table};

/// A model for one storage type has the layers that come nearest these sizes, which are well beyond any cache.
const DENSE_BYTES: usize = 300 << 20;
const EXPERT_BYTES: usize = 450 << 20;

/// The sizes that the architectures have in common.
const BASE: Shape = Shape {
    architecture: Architecture::Qwen35,
    layers: 12,
    width: 2304,
    vocabulary: 50_021,
    attention_interval: 4,
    heads: (15, 3),
    head_width: 256,
    gdn_heads: (10, 30),
    hidden: 768,
    experts: Experts { count: 61, active: 7, hidden: 512 },
    rank: 288,
    indexer: (3, 1200),
    table: Table { layer: 2, heads: 12, rows: 50_000, width: 128 },
};

/// What differs between a case and its neighbours.
#[derive(Clone, Copy, PartialEq)]
pub enum Case {
    Architecture(Architecture),
    /// The storage type of all matrices of a `llama`.
    Dense(Format),
    /// That of the routed experts of a `qwen35moe` with little else in it.
    Experts(Format),
    /// A request through the library, the command line and HTTP.
    Interfaces,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Self> {
        use Architecture::*;
        let architectures = [Qwen4Exp, Qwen35Moe, Qwen35, Llama].map(Self::Architecture);
        let formats = Format::ALL.map(Self::Dense).into_iter().chain(Format::ALL.map(Self::Experts));
        architectures.into_iter().chain([Self::Interfaces]).chain(formats)
    }

    pub fn name(self) -> String {
        match self {
            Self::Architecture(architecture) => format!("architecture {architecture}"),
            Self::Dense(format) => format!("dense {format}"),
            Self::Experts(format) => format!("experts {format}"),
            Self::Interfaces => "interface".into(),
        }
    }

    /// The small and the large size: the length of a prompt, and the depth at which decoding starts.
    pub fn sizes(self, is_gpu: bool) -> [usize; 2] {
        match (self, is_gpu) {
            (Self::Architecture(_), false) => [23, 1511],
            (Self::Architecture(_), true) => [83, 21_011],
            (_, false) => [23, 211],
            (_, true) => [83, 5003],
        }
    }

    fn shape(self) -> Shape {
        let layers = |bytes: usize, layer_bytes: usize| ((bytes + layer_bytes / 2) / layer_bytes).max(1);
        let narrow = Shape { vocabulary: 4099, attention_interval: 1, head_width: 128, ..BASE };
        match self {
            Self::Architecture(architecture @ Architecture::Llama) => {
                Shape { architecture, heads: (18, 6), head_width: 128, hidden: 6400, ..BASE }
            }
            Self::Architecture(Architecture::Qwen35) | Self::Interfaces => Shape { hidden: 5376, ..BASE },
            Self::Architecture(architecture) => Shape { architecture, layers: 8, ..BASE },
            Self::Dense(format) => {
                let (architecture, width, heads, hidden) = (Architecture::Llama, 3328, (14, 2), 11_008);
                let weights = width * (3 * hidden + 2 * (heads.0 + heads.1) * narrow.head_width);
                let layers = layers(DENSE_BYTES, format.row_bytes(weights));
                Shape { architecture, layers, width, heads, hidden, ..narrow }
            }
            Self::Experts(format) => {
                let (architecture, experts) = (Architecture::Qwen35Moe, Experts { count: 43, active: 9, hidden: 1280 });
                let layers = layers(EXPERT_BYTES, format.row_bytes(3 * narrow.width * experts.hidden * experts.count));
                Shape { architecture, layers, heads: (2, 1), hidden: 256, experts, ..narrow }
            }
        }
    }

    pub fn write_model(self, path: &Path) -> strata_model::Result<()> {
        self.shape().write_random(path, |role, _| match (self, role) {
            (Self::Dense(format), _) | (Self::Experts(format), Role::Experts | Role::ExpertsDown) => format,
            (_, Role::Sensitive) => BF16,
            (_, Role::Table) => IQ4_NL,
            (_, Role::Head | Role::Down) => Q6_K,
            _ => Q4_K,
        })
    }
}
