//! Each format's name, sizes and kind of codes.

use std::fmt;
use std::str::FromStr;

use super::codebook;
use crate::Format;

/// Evaluates `$body` with `$id` as a constant: the id of a quantised format.
macro_rules! with_id {
    ($format:expr, $id:ident => $body:expr) => {
        with_id!($format, $id => $body; Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS
            IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ1_M MXFP4 NVFP4 NVFP4_SCALED)
    };
    ($format:expr, $id:ident => $body:expr; $($name:ident)*) => {
        match $format {
            $(Format::$name => {
                const $id: u32 = Format::$name as u32;
                $body
            })*
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("floats are not quantised"),
        }
    };
}
pub(crate) use with_id;

/// What a format's stored codes stand for, before scaling.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// There are none: the weights are floats.
    Float,
    /// The integer `code - zero`.
    Linear { bits: u32, zero: u32 },
    /// Four bits that choose one of these.
    Levels(&'static [i8; 16]),
    /// An index that chooses several weights at once.
    Vectors(&'static codebook::Codebook),
}

/// The facts about one format.
#[derive(Clone, Copy)]
pub(crate) struct Facts {
    name: &'static str,
    block_weights: usize,
    block_bytes: usize,
    pub(crate) codes: Codes,
    /// How many consecutive weights share a scale.
    pub(crate) group: usize,
    /// Whether a group also has a value that is added to its weights.
    pub(crate) has_offset: bool,
}

impl Format {
    /// Every format that a GGUF file may have.
    pub const ALL: [Format; 25] = {
        use Format::*;
        [
            F32, F16, BF16, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ2_XXS,
            IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ1_S, IQ1_M, MXFP4, NVFP4,
        ]
    };

    pub(crate) const fn facts(self) -> Facts {
        use Codes::*;
        use Format::*;
        let (name, block_weights, block_bytes, group, codes) = match self {
            F32 => ("F32", 1, 4, 1, Float),
            F16 => ("F16", 1, 2, 1, Float),
            BF16 => ("BF16", 1, 2, 1, Float),
            Q2_0 => ("Q2_0", 64, 18, 64, Linear { bits: 2, zero: 1 }),
            Q4_0 => ("Q4_0", 32, 18, 32, Linear { bits: 4, zero: 8 }),
            Q4_1 => ("Q4_1", 32, 20, 32, Linear { bits: 4, zero: 0 }),
            Q5_0 => ("Q5_0", 32, 22, 32, Linear { bits: 5, zero: 16 }),
            Q5_1 => ("Q5_1", 32, 24, 32, Linear { bits: 5, zero: 0 }),
            Q8_0 => ("Q8_0", 32, 34, 32, Linear { bits: 8, zero: 128 }),
            Q2_K => ("Q2_K", 256, 84, 16, Linear { bits: 2, zero: 0 }),
            Q3_K => ("Q3_K", 256, 110, 16, Linear { bits: 3, zero: 4 }),
            Q4_K => ("Q4_K", 256, 144, 32, Linear { bits: 4, zero: 0 }),
            Q5_K => ("Q5_K", 256, 176, 32, Linear { bits: 5, zero: 0 }),
            Q6_K => ("Q6_K", 256, 210, 16, Linear { bits: 6, zero: 32 }),
            IQ4_NL => ("IQ4_NL", 32, 18, 32, Levels(&codebook::IQ4_LEVELS)),
            IQ4_XS => ("IQ4_XS", 256, 136, 32, Levels(&codebook::IQ4_LEVELS)),
            IQ2_XXS => ("IQ2_XXS", 256, 66, 32, Vectors(&codebook::IQ2_XXS)),
            IQ2_XS => ("IQ2_XS", 256, 74, 16, Vectors(&codebook::IQ2_XS)),
            IQ2_S => ("IQ2_S", 256, 82, 16, Vectors(&codebook::IQ2_S)),
            IQ3_XXS => ("IQ3_XXS", 256, 98, 32, Vectors(&codebook::IQ3_XXS)),
            IQ3_S => ("IQ3_S", 256, 110, 32, Vectors(&codebook::IQ3_S)),
            IQ1_S => ("IQ1_S", 256, 50, 32, Vectors(&codebook::IQ1)),
            IQ1_M => ("IQ1_M", 256, 56, 16, Vectors(&codebook::IQ1)),
            MXFP4 => ("MXFP4", 32, 17, 32, Levels(&codebook::FP4_LEVELS)),
            NVFP4 => ("NVFP4", 64, 36, 16, Levels(&codebook::FP4_LEVELS)),
            NVFP4_SCALED => ("NVFP4_SCALED", 64, 36, 16, Levels(&codebook::FP4_LEVELS)),
        };
        let has_offset = matches!(codes, Linear { zero: 0, .. });
        Facts { name, block_weights, block_bytes, codes, group, has_offset }
    }

    /// The format with this ggml type id, if it is supported.
    pub const fn from_id(id: u32) -> Option<Format> {
        let mut place = 0;
        while place < Self::ALL.len() {
            if Self::ALL[place] as u32 == id {
                return Some(Self::ALL[place]);
            }
            place += 1;
        }
        None
    }

    /// As [`Self::from_id`], but also knows the formats that exist only in packs.
    pub const fn from_pack_id(id: u32) -> Option<Format> {
        if id == Format::NVFP4_SCALED as u32 { Some(Format::NVFP4_SCALED) } else { Format::from_id(id) }
    }

    /// The format that packs the same GGUF blocks with a [factor](crate::pack::set_factors) for each output, if there
    /// is one.
    pub const fn scaled(self) -> Option<Format> {
        if matches!(self.unscaled(), Format::NVFP4) { Some(Format::NVFP4_SCALED) } else { None }
    }

    /// The format of the GGUF blocks that this one is packed from.
    pub const fn unscaled(self) -> Format {
        if matches!(self, Format::NVFP4_SCALED) { Format::NVFP4 } else { self }
    }

    /// The usual name, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.facts().name
    }

    /// Weights in one GGUF block.
    pub const fn block_weights(self) -> usize {
        self.facts().block_weights
    }

    /// Bytes in one GGUF block.
    pub const fn block_bytes(self) -> usize {
        self.facts().block_bytes
    }

    /// Whether these weights meet activations in blocks of 32, each half a tile. Other quantised weights meet blocks
    /// of 64: their scales share a factor across a tile or more, and their own error is the larger by far.
    pub const fn has_half_blocks(self) -> bool {
        self.block_weights() == 32 || matches!(self.unscaled(), Format::NVFP4)
    }

    /// Whether this is F32, F16 or BF16.
    pub const fn is_float(self) -> bool {
        matches!(self.facts().codes, Codes::Float)
    }

    /// The GGUF bytes of a row of `weights` values.
    ///
    /// # Panics
    /// If the row is not a whole number of blocks.
    pub const fn row_bytes(self, weights: usize) -> usize {
        assert!(weights.is_multiple_of(self.block_weights()), "a row must be a whole number of blocks");
        weights / self.block_weights() * self.block_bytes()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A name that belongs to no [`Format`].
#[derive(Debug, thiserror::Error)]
#[error("unknown storage type {:?}; the known ones are {}", .0, Format::ALL.map(Format::name).join(", "))]
pub struct UnknownFormat(String);

impl FromStr for Format {
    type Err = UnknownFormat;

    /// Ignores case.
    fn from_str(name: &str) -> Result<Format, UnknownFormat> {
        let found = Format::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| UnknownFormat(name.to_owned()))
    }
}
