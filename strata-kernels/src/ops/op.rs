//! [`Op`], which leads from any operation to its CPU code and its CUDA launcher.

use super::bindings::*;
use super::check::{Check, InvalidSize};

/// An operation that the kernels cannot run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot run `{op}`: {reason}")]
pub struct InvalidOp {
    /// The operation's [name](Op::name).
    pub op: &'static str,
    /// The size at fault.
    pub reason: InvalidSize,
}

/// Lists each operation once: its arguments, its name, its CPU module and its CUDA launcher.
macro_rules! operations {
    ($($op:ident: $name:literal, $folder:ident::$module:ident, $launcher:ident;)*) => {
        /// One step of a forward pass.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($op), "`].")] $op($op),)*
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self {
                Self::$op(op)
            }
        })*

        impl Op {
            /// The operation's name in profiles.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$op(_) => $name,)*
                }
            }

            /// Whether the kernels can take the operation's sizes. A device refuses one that fails this.
            pub fn check(&self) -> Result<(), InvalidOp> {
                match self {
                    $(Self::$op(op) => op.check().map_err(|reason| InvalidOp { op: $name, reason }),)*
                }
            }

            /// # Safety
            /// The operation must pass [`Self::check`], and its pointers must be valid in host memory, for the sizes that it states.
            pub(crate) unsafe fn run_on_cpu(&self) {
                match self {
                    // SAFETY: passed on from the caller.
                    $(Self::$op(op) => unsafe { crate::cpu::$folder::$module::run(op) },)*
                }
            }

            /// # Safety
            /// The operation must pass [`Self::check`]. Unless this is a dry run, the pointers of both must be valid on
            /// the current GPU until the work ends.
            #[cfg(has_cuda)]
            pub(crate) unsafe fn launch(&self, launch: &mut Launch) {
                match self {
                    // SAFETY: passed on from the caller.
                    $(Self::$op(op) => unsafe { $launcher(op, launch) },)*
                }
            }

            #[cfg(not(has_cuda))]
            pub(crate) unsafe fn launch(&self, _: &mut Launch) {}
        }
    };
}

operations! {
    Advance: "advance", sampling::advance, strata_advance;
    Attention: "attention", attention::attend, strata_attention;
    Embed: "embed", residual::embed, strata_embed;
    Experts: "experts", experts::mixture, strata_experts;
    Gdn: "gdn", recurrence::gdn, strata_gdn;
    Gelu: "gelu", vision::gelu, strata_gelu;
    LayerNorm: "layer_norm", vision::layer_norm, strata_layer_norm;
    Mix: "mix", residual::mix, strata_mix;
    Norm: "norm", residual::norm, strata_norm;
    PatchAttention: "patch_attention", vision::patch_attention, strata_patch_attention;
    Patches: "patches", vision::patches, strata_patches;
    Pick: "pick", sampling::pick, strata_pick;
    Place: "place", experts::place, strata_place;
    Ple: "ple", recurrence::ple, strata_ple;
    Project: "project", matmul::project, strata_project;
    Refine: "refine", sampling::refine, strata_refine;
    Route: "route", experts::routing, strata_route;
    Sample: "sample", sampling::sample, strata_sample;
    Swiglu: "swiglu", matmul::swiglu, strata_swiglu;
}

// SAFETY: an operation only names memory. Whoever runs it vouches for that memory, on whichever thread.
unsafe impl Send for Op {}
// SAFETY: as above.
unsafe impl Sync for Op {}

impl Op {
    /// How many kernels the operation launches on a GPU of the given compute capability, such as 90. This needs
    /// no GPU. A build without CUDA code launches nothing, and nor does an operation that fails [`Self::check`].
    pub fn launches(&self, architecture: u32) -> u32 {
        self.dry_run(Launch { architecture, multiprocessors: 128, ..Launch::default() }).launches
    }

    /// The most shared memory that one of its launches counts on having in a multiprocessor, on a GPU of that compute
    /// capability with so many of them. Like [`Self::launches`], this needs no GPU.
    pub fn shared_bytes(&self, architecture: u32, multiprocessors: u32) -> usize {
        self.dry_run(Launch { architecture, multiprocessors, ..Launch::default() }).shared_bytes as usize
    }

    pub(crate) fn dry_run(&self, launch: Launch) -> Launch {
        let mut launch = Launch { dry_run: 1, ..launch };
        if self.check().is_ok() {
            // SAFETY: the operation is checked, and a dry run reads only the two structures.
            unsafe { self.launch(&mut launch) };
        }
        launch
    }
}
