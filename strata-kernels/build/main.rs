//! Compiles the CUDA kernels if nvcc can be found. Without it the crate is CPU-only.
//!
//! `NVCC` names the compiler. `STRATA_CUDA_ARCHS` lists targets, such as `86,90a,75-ptx`, or is `all` or `none`;
//! by default the target is the local GPU.

mod targets;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_cuda)");
    println!("cargo::rerun-if-changed=cuda");
    let asked = setting("STRATA_CUDA_ARCHS");
    if asked.as_deref() == Some("none") || cfg!(not(feature = "devices")) {
        return;
    }
    let Some(nvcc) = find_nvcc() else {
        assert!(asked.is_none(), "STRATA_CUDA_ARCHS is set but nvcc was not found. Run `cargo xtask setup`");
        return;
    };
    let architectures = match asked.as_deref() {
        Some("all") => targets::ALL.to_owned(),
        Some(list) => list.to_owned(),
        None => local_targets(),
    };
    assert!(
        !targets::is_miscompiled(&architectures, &version_of(&nvcc)),
        "{} is of CUDA 13.2.0 or 13.2.1, which compile wrong code for sm_120. Run `cargo xtask setup` for nvcc 13.0, \
         or set NVCC to another release",
        nvcc.display()
    );
    compile(&nvcc, &architectures);
    println!("cargo::rustc-cfg=has_cuda");
    // Tells dependent crates' build scripts, as DEP_STRATA_CUDA_ARCHS.
    println!("cargo::metadata=archs={architectures}");
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn find_nvcc() -> Option<PathBuf> {
    if let Some(named) = setting("NVCC") {
        return Some(named.into());
    }
    // `cargo xtask setup` installs into `cuda` here. Watching the folder makes the next build notice.
    let tools = env::home_dir().unwrap_or_default().join(".cache/strata/tools");
    if std::fs::create_dir_all(&tools).is_ok() {
        println!("cargo::rerun-if-changed={}", tools.display());
    }
    let toolkits = [Some(tools.join("cuda")), setting("CUDA_PATH").map(PathBuf::from), Some("/usr/local/cuda".into())];
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = toolkits.into_iter().flatten().map(|toolkit| toolkit.join("bin")).chain(env::split_paths(&path));
    folders.map(|folder| folder.join("nvcc").with_extension(env::consts::EXE_EXTENSION)).find(|nvcc| is_cuda_13(nvcc))
}

/// Distributions ship older toolkits, which cannot build the kernels and must not break a CPU build.
fn is_cuda_13(nvcc: &Path) -> bool {
    version_of(nvcc).contains("release 13.")
}

fn version_of(nvcc: &Path) -> String {
    output_of(Command::new(nvcc).arg("--version")).unwrap_or_default()
}

fn local_targets() -> String {
    // Cargo can only watch files, and none names the card. But a new card takes a restart, which makes this one anew.
    if cfg!(target_os = "linux") {
        println!("cargo::rerun-if-changed=/dev/null");
    }
    let listed = output_of(Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]));
    targets::of_cards(&listed.unwrap_or_default())
}

fn output_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

fn compile(nvcc: &Path, architectures: &str) {
    let toolkit = nvcc.ancestors().nth(2).unwrap_or(Path::new("."));
    // SAFETY: the script has one thread. `cc` takes the CUDA compiler from this variable alone.
    unsafe { env::set_var("NVCC", nvcc) };
    let mut build = cc::Build::new();
    build.cuda(true).cudart("none").debug(false).opt_level(3).warnings(false).include("cuda");
    // Contraction would let the compiler round one formula differently in two kernels.
    build.flag("-std=c++20").flag("--fmad=false").flag("--compress-mode=size");
    for target in architectures.split(',').map(str::trim) {
        build.flag(match target.strip_suffix("-ptx") {
            Some(number) => format!("-gencode=arch=compute_{number},code=compute_{number}"),
            None => format!("-gencode=arch=compute_{target},code=sm_{target}"),
        });
    }
    let entries = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let files = entries("cuda".into()).flat_map(entries);
    let mut sources: Vec<_> = files.filter(|path| path.extension().is_some_and(|ending| ending == "cu")).collect();
    sources.sort();
    // One build a file: given several, `cc` makes relocatable device code, which is slower and needs linking.
    let objects: Vec<_> =
        sources.par_iter().with_max_len(1).flat_map(|file| build.clone().file(file).compile_intermediates()).collect();
    cc::Build::new().cpp(true).objects(objects).compile("strata_cuda");

    for folder in ["lib", "lib64", "lib/x64", "targets/x86_64-linux/lib"] {
        println!("cargo::rustc-link-search=native={}", toolkit.join(folder).display());
    }
    println!("cargo::rustc-link-lib=static=cudart_static");
}
