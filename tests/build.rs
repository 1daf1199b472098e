//! Tells the tests whether the kernels were built with CUDA code, without which some cannot run.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_cuda)");
    if std::env::var_os("DEP_STRATA_CUDA_ARCHS").is_some() {
        println!("cargo::rustc-cfg=has_cuda");
    }
}
