//! Installs nvcc 13.0 under the user's home, where the build script of strata-kernels looks.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::works;

/// NVIDIA's own wheels. The first three must be of one release.
const WHEELS: [&str; 5] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
];
const SANITIZER_WHEEL: &str = "nvidia-cuda-sanitizer-api==13.0.85";
const CONDA_PACKAGES: [&str; 4] =
    ["cuda-nvcc-tools=13.0", "cuda-nvcc-impl=13.0", "cuda-cudart-dev=13.0", "cuda-cudart-static=13.0"];

pub fn run(sh: &Shell) -> Result<()> {
    ensure!(works(cmd!(sh, "c++ --version")), "nvcc needs a C++ compiler; on Debian or Ubuntu: sudo apt install g++");

    let tools = env::home_dir().context("there is no home folder to install into")?.join(".cache/strata/tools");
    let toolkit = tools.join("cuda");
    let nvcc = toolkit.join("bin/nvcc");
    if !works(cmd!(sh, "{nvcc} --version")) {
        sh.remove_path(&toolkit)?;
        if works(cmd!(sh, "python3 -m pip --version")) {
            let staging = tools.join("wheels");
            sh.remove_path(&staging)?;
            cmd!(sh, "python3 -m pip install --no-deps --only-binary :all: --target {staging} {WHEELS...}").run()?;
            std::fs::rename(staging.join("nvidia/cu13"), &toolkit).context("the wheels hold no CUDA 13 toolkit")?;
            sh.remove_path(staging)?;
        } else if works(cmd!(sh, "micromamba --version")) {
            cmd!(sh, "micromamba create --yes --prefix {toolkit} --channel conda-forge {CONDA_PACKAGES...}").run()?;
        } else {
            bail!(
                "nvcc is fetched with pip or micromamba, and neither is here. On Debian or Ubuntu: \
                 sudo apt install python3-pip. A CUDA 13 toolkit in /usr/local/cuda or on PATH serves as well"
            );
        }
    }
    let version = cmd!(sh, "{nvcc} --version").read()?;
    let release = version.lines().find(|line| line.contains("release")).unwrap_or("nvcc");
    println!("{release} is in {}. The next build compiles the CUDA kernels.", toolkit.display());
    Ok(())
}

/// Fetches NVIDIA's compute-sanitizer, and gives the folder whose `bin` holds it.
pub fn sanitizer(sh: &Shell) -> Result<PathBuf> {
    let target = PathBuf::from("target/sanitizer");
    let folder = target.join("nvidia/cu13");
    if !sh.path_exists(&folder) {
        cmd!(sh, "python3 -m pip install --no-deps --only-binary :all: --target {target} {SANITIZER_WHEEL}").run()?;
        // The program looks for these beside itself.
        cmd!(sh, "cp -r {folder}/lib/. {folder}/bin").run()?;
        sh.remove_path(folder.join("lib"))?;
    }
    Ok(folder)
}
