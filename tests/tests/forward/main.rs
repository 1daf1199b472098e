//! The forward pass, from model files to logits and tokens, on each device.

/// Makes a CPU test and a GPU test of each function, which takes the device.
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

mod blocks;
mod conformance;
mod drafts;
mod exactness;
mod files;
mod kit;
mod limits;
mod mini_next;
mod packs;
mod random;
mod smollm2;
mod tiers;
mod twin;
mod vision;
