//! What the end-to-end tests share: their fixtures, a measure of error, and models made on the spot.

mod cases;
#[path = "../../strata-kernels/tests/ops/small_pc.rs"]
pub mod small_pc;
pub mod smollm2;
mod weights;

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use strata_model::Model;
use strata_model::gguf::Gguf;

pub use cases::{Case, Cases};
pub use weights::{Checkpoint, Weights};

/// The fixture of a tiny trained model of the real architecture.
pub const MINI_NEXT: &str = "mini-next/mini-next-q8_0.gguf";
/// Its draft layer.
pub const MINI_NEXT_DRAFT: &str = "mini-next/mtp-mini-next-q8_0.gguf";
/// The fixture of a random model of that architecture, whose logits are known.
pub const QWEN4EXP: &str = "conformance/qwen4exp.gguf";

/// Makes a CPU test and a GPU test of each function, which takes the device.
#[macro_export]
macro_rules! on_each_device {
    ($($test:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $test() {
                super::$test(strata_runtime::runner::DeviceChoice::Cpu);
            })+
        }

        mod cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(strata_runtime::runner::DeviceChoice::Cuda(None));
            })+
        }
    };
}

/// The default options for a device, held to what [`small_pc`] asks for.
#[macro_export]
macro_rules! options_for {
    ($device:expr) => {{
        use strata_runtime::runner::{DeviceChoice, RunnerOptions};
        let device = $device;
        RunnerOptions {
            multiprocessors: $crate::small_pc::multiprocessors().filter(|_| matches!(device, DeviceChoice::Cuda(_))),
            instruction_set: $crate::small_pc::instruction_set(),
            device,
            ..RunnerOptions::default()
        }
    }};
}

/// A split that names one device so many times.
#[macro_export]
macro_rules! split_of {
    ($device:expr, $parts:expr) => {{
        use strata_runtime::runner::DeviceChoice;
        let device = if $device == DeviceChoice::Cuda(None) { DeviceChoice::Cuda(Some(0)) } else { $device };
        DeviceChoice::split(&std::iter::repeat_n(device, $parts).collect::<Vec<_>>()).unwrap()
    }};
}

/// The path of a file under `fixtures`. Tests run in their crate's folder.
pub fn fixture(name: &str) -> PathBuf {
    Path::new("../tests/fixtures").join(name)
}

/// Writes the conformance model and its tower into `folder`, and returns the model's path. The fixture has no chat
/// template, so this copy borrows mini-next's.
pub fn write_seeing_model(folder: &Path) -> PathBuf {
    let lender = Gguf::open(fixture(MINI_NEXT)).unwrap().metadata;
    let mut model = Checkpoint::read(&fixture(QWEN4EXP));
    model.metadata.set("tokenizer.chat_template", lender.require::<&str>("tokenizer.chat_template").unwrap());
    let path = folder.join("model.gguf");
    model.write(&path);
    std::fs::copy(fixture("conformance/qwen4exp-mmproj.gguf"), folder.join("mmproj.gguf")).unwrap();
    path
}

/// Mini-next, which has a draft layer, and the conformance tower with its outputs repeated to that model's width.
pub fn seeing_mini_next(folder: &Path) -> Model {
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    let mut tower = Checkpoint::read(&fixture("conformance/qwen4exp-mmproj.gguf"));
    tower.metadata.set("clip.vision.projection_dim", model.width as u32);
    for name in ["mm.2.weight", "mm.2.bias"] {
        let weights = tower.tensors.get_mut(name).unwrap();
        let outputs = std::mem::replace(weights.shape.last_mut().unwrap(), model.width);
        let bytes = weights.bytes.len() / outputs * model.width;
        weights.bytes = weights.bytes.iter().copied().cycle().take(bytes).collect();
    }
    tower.write(&folder.join("tower.gguf"));
    model.with_vision(folder.join("tower.gguf")).unwrap()
}

/// Parses a JSON fixture.
pub fn read_json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

/// The values of a `.npy` file of little-endian f32.
pub fn read_npy(path: &Path) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    let data = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    assert!(String::from_utf8_lossy(&bytes[..data]).contains("'<f4'"), "{} does not hold f32", path.display());
    bytemuck::pod_collect_to_vec(&bytes[data..])
}

/// Bounds on the relative error of rows.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// For the median row.
    pub median: f32,
    /// For the 90th percentile.
    pub p90: f32,
    /// For every row.
    pub worst: f32,
}

impl Tolerance {
    /// Activations, or only a cache, in f16.
    pub const F16: Self = Self { median: 0.002, p90: 0.003, worst: 0.005 };
    /// Activations in blocks of 8-bit integers.
    pub const INT8: Self = Self { median: 0.04, p90: 0.06, worst: 0.1 };

    /// For a model that selects experts or blocks, on an input that was not chosen to avoid near-ties among them.
    /// Rounding can then flip a selection, and leave a few rows far off.
    pub const fn excusing_near_ties(self) -> Self {
        Self { worst: f32::INFINITY, ..self }
    }

    /// Panics unless the rows of `actual` are this close to those of `expected`.
    pub fn check(self, what: &str, actual: &[f32], expected: &[f32], width: usize) {
        assert_eq!(actual.len(), expected.len(), "{what}");
        let error = |(actual, expected): (&[f32], &[f32])| {
            let difference: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
            (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
        };
        let mut errors: Vec<_> = actual.chunks(width).zip(expected.chunks(width)).map(error).collect();
        assert!(errors.iter().all(|error| error.is_finite()), "{what}: errors by row: {errors:?}");
        errors.sort_by(f32::total_cmp);
        let [median, p90, worst] = [errors.len() / 2, errors.len() * 9 / 10, errors.len() - 1].map(|at| errors[at]);
        let found = format!("{what}: median {median:.6}, p90 {p90:.6}, worst {worst:.6}");
        println!("{found}");
        assert!(median <= self.median && p90 <= self.p90 && worst <= self.worst, "{found}, beyond {self:?}");
    }
}
