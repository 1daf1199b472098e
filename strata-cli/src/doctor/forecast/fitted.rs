//! Every constant of the forecast. They are fitted to the set-ups in `tests.rs`, so fit them again when those change.

/// A window with drafts has four rows, of which the twin keeps so many. Real prose keeps about 2.3, and edits of code 3.8.
pub const KEPT_TOKENS: f64 = 2.7;
/// Its rows choose so many times one row's experts.
pub const EXPERT_SPREAD: f64 = 2.56;
/// Its draft steps read this much beside the dense weights, as a share of them.
pub const DRAFT_BYTES: f64 = 0.25;

/// The share of a GPU's nominal bandwidth that a long read reaches.
pub const BANDWIDTH_SHARE: f64 = 0.9;
/// The same for its tensor cores.
pub const TENSOR_SHARE: f64 = 0.85;
/// The cycles that a layer's kernels spend in starting and waiting for each other, without and with dependent launch.
pub const LAYER_CYCLES: [f64; 2] = [1.0e5, 0.72e5];
/// A multiprocessor's cycles for each byte of weights in a window.
pub const WINDOW_CYCLES: f64 = 0.07;
/// Its cycles for each weight that a prompt's token meets, with the portable kernels and with Hopper's.
pub const PROMPT_CYCLES: [f64; 2] = [1.8e-3, 1.47e-3];
/// Experts in the IQ types take a multiprocessor so many times as long for each byte or weight.
pub const GPU_CODEBOOK_COST: f64 = 1.7;

/// The share of the experts that a cache holds, and the share of a window's experts that it then lacks.
pub const MISSES: [(f64, f64); 7] =
    [(0.0, 1.0), (0.08, 0.37), (0.2, 0.19), (0.33, 0.11), (0.58, 0.05), (0.8, 0.015), (1.0, 0.0)];
/// Bytes of experts that a core computes in a second, with AVX2 or AVX-VNNI, and with AVX-512.
pub const CORE_RATES: [f64; 2] = [5.5e9, 8e9];
/// The IQ types take it so many times as long for each byte.
pub const CORE_CODEBOOK_COST: f64 = 2.0;
/// The share of their rates that the link and the cores reach together on the few misses of one layer.
pub const MISS_SHARE: f64 = 0.85;

/// Without a GPU, the share of the RAM's rate that decode reaches.
pub const CPU_DECODE_SHARE: f64 = 0.7;
/// The share of the CPU's 8-bit peak that prefill reaches.
pub const CPU_PREFILL_SHARE: f64 = 0.32;
