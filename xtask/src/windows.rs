//! Checks from any system that the workspace compiles for Windows, without CUDA. Nothing is linked or run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const TARGET: &str = "x86_64-pc-windows-msvc";

pub fn check(sh: &Shell) -> Result<()> {
    let sysroot = sysroot(sh).with_context(|| format!("cannot get Rust's {TARGET} library; add it with rustup"))?;
    let sysroot = serde_json::to_string(&sysroot)?;
    // The TLS library's build script would compile C against the Windows SDK. A check needs only what that script
    // tells cargo, which a setting under the library's `links` name can say in its place.
    let package = cmd!(sh, "cargo pkgid aws-lc-sys").read()?;
    let links = format!("aws_lc_{}", package.rsplit('@').next().unwrap_or_default().replace('.', "_"));
    let settings = [
        format!("rustflags = ['--sysroot', {sysroot}]"),
        format!("{links}.rustc-cfg = ['universal', 'aws_lc_has_native_private_seed']"),
        format!("{links}.include = ''"),
    ];
    let settings = settings.map(|setting| format!("--config=target.{TARGET}.{setting}"));
    let clippy = cmd!(sh, "cargo clippy --locked --workspace --target {TARGET} {settings...} -- --deny warnings");
    Ok(clippy.env("STRATA_CUDA_ARCHS", "none").run()?)
}

/// A folder with the target's standard library: the toolchain's own, or one fetched for its release.
fn sysroot(sh: &Shell) -> Result<PathBuf> {
    let version = cmd!(sh, "rustc --version").read()?;
    let release = version.split(' ').nth(1).context("rustc gives no version")?;
    let own = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let fetched = sh.current_dir().join(format!("target/rust-std-{release}"));
    if let Some(root) = [&own, &fetched].into_iter().find(|root| root.join("lib/rustlib").join(TARGET).exists()) {
        return Ok(root.clone());
    }
    if crate::works(cmd!(sh, "micromamba --version")) {
        let package = format!("rust-std-{TARGET}={release}");
        cmd!(sh, "micromamba create --yes --quiet --no-deps --prefix {fetched} --channel conda-forge {package}")
            .run()?;
        return Ok(fetched);
    }
    cmd!(sh, "rustup target add {TARGET}").run()?;
    Ok(own)
}
