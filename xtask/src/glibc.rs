//! Builds a binary that runs on older Linux systems, with conda-forge's compiler and its copy of an old glibc.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

const PREFIX: &str = "target/old-glibc";
const PACKAGES: [&str; 3] = ["gxx_impl_linux-64=12", "sysroot_linux-64=2.28", "patchelf"];
/// The newest versions of symbols that RHEL 8 and Debian 10 have.
const NEWEST: [(&str, &[u32]); 4] =
    [("GLIBC", &[2, 28]), ("GLIBCXX", &[3, 4, 25]), ("CXXABI", &[1, 3, 11]), ("GCC", &[7, 0, 0])];

/// Makes this shell's later builds compile their C and C++ against that glibc, and link to it.
pub fn use_old_toolchain(sh: &Shell) -> Result<()> {
    let prefix = sh.current_dir().join(PREFIX);
    let tool = |name: &str| prefix.join(format!("bin/x86_64-conda-linux-gnu-{name}"));
    if !tool("g++").exists() {
        let advice = "the archive is built with a compiler from conda-forge: install micromamba, which fetches it";
        ensure!(crate::works(cmd!(sh, "micromamba --version")), advice);
        cmd!(sh, "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge {PACKAGES...}").run()?;
    }
    sh.set_var("CC", tool("gcc"));
    sh.set_var("CXX", tool("g++"));
    sh.set_var("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", tool("gcc"));
    Ok(())
}

/// Stops a binary from looking for libraries in the compiler's folder, and fails if it needs newer ones than it should.
pub fn finish(sh: &Shell, binary: &Path) -> Result<()> {
    cmd!(sh, "{PREFIX}/bin/patchelf --remove-rpath {binary}").run()?;
    let headers = cmd!(sh, "{PREFIX}/bin/x86_64-conda-linux-gnu-objdump --private-headers {binary}").read()?;
    let needed = too_new(&headers);
    ensure!(needed.is_empty(), "the binary needs {needed:?}, which a system with glibc 2.28 lacks");
    Ok(())
}

fn too_new(headers: &str) -> Vec<&str> {
    let is_too_new = |word: &&str| {
        let Some((library, version)) = word.split_once('_') else { return false };
        // A version that is no number, such as ABI_DT_RELR, is a recent one.
        let version: Vec<u32> = version.split('.').map(|number| number.parse().unwrap_or(u32::MAX)).collect();
        NEWEST.iter().any(|&(name, newest)| name == library && version.as_slice() > newest)
    };
    headers.split_whitespace().filter(is_too_new).collect()
}

#[test]
fn versions_are_compared_by_their_numbers() {
    let headers =
        "GNU_RELRO GLIBC_2.3.4 GLIBC_2.28 GLIBC_2.34 GLIBC_ABI_DT_RELR GLIBCXX_3.4.11 GLIBCXX_3.4.30 GCC_4.2.0";
    assert_eq!(too_new(headers), ["GLIBC_2.34", "GLIBC_ABI_DT_RELR", "GLIBCXX_3.4.30"]);
}
