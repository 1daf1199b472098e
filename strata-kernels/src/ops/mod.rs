//! The operations of a forward pass. Their arguments are stated in `cuda/strata.h`, and serve both devices.

mod attention;
#[allow(missing_docs, non_camel_case_types, dead_code, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod state;

pub use bindings::*;

/// Lists each operation once: its arguments, its CPU module and its CUDA launcher.
macro_rules! operations {
    ($($op:ident: $module:ident, $launcher:ident;)*) => {
        /// One step of a forward pass.
        #[derive(Clone, Copy, Debug)]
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
                    $(Self::$op(_) => stringify!($module),)*
                }
            }

            /// # Safety
            /// The operation's pointers must be valid in host memory, for the sizes that it states.
            pub(crate) unsafe fn run_on_cpu(&self) {
                match self {
                    // SAFETY: passed on from the caller.
                    $(Self::$op(op) => unsafe { crate::cpu::$module::run(op) },)*
                }
            }

            /// # Safety
            /// Unless this is a dry run, the pointers of both must be valid on the current GPU until the work ends.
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
    Advance: advance, strata_advance;
    Attention: attention, strata_attention;
    Embed: embed, strata_embed;
    Experts: experts, strata_experts;
    Gdn: gdn, strata_gdn;
    Gelu: gelu, strata_gelu;
    LayerNorm: layer_norm, strata_layer_norm;
    Mix: mix, strata_mix;
    Norm: norm, strata_norm;
    PatchAttention: patch_attention, strata_patch_attention;
    Patches: patches, strata_patches;
    Pick: pick, strata_pick;
    Place: place, strata_place;
    Ple: ple, strata_ple;
    Project: project, strata_project;
    Refine: refine, strata_refine;
    Sample: sample, strata_sample;
    Swiglu: swiglu, strata_swiglu;
}

// SAFETY: an operation only names memory. Whoever runs it vouches for that memory, on whichever thread.
unsafe impl Send for Op {}
// SAFETY: as above.
unsafe impl Sync for Op {}

impl Op {
    /// How many kernels the operation launches on a GPU of the given compute capability, such as 90. This needs
    /// no GPU, but a build without CUDA code launches nothing.
    pub fn launches(&self, architecture: u32) -> u32 {
        self.dry_run(Launch { architecture, multiprocessors: 128, ..Launch::default() }).launches
    }

    pub(crate) fn dry_run(&self, launch: Launch) -> Launch {
        let mut launch = Launch { dry_run: 1, ..launch };
        // SAFETY: a dry run reads only the two structures.
        unsafe { self.launch(&mut launch) };
        launch
    }
}
