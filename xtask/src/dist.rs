//! The release archive: one binary for every supported GPU, shell completions, service files, documents and a checksum.

use std::env::consts::{ARCH, OS};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{cargo, glibc, setup};

const COMPLETIONS: [(&str, &str); 3] = [("bash", "strata.bash"), ("fish", "strata.fish"), ("zsh", "_strata")];

pub fn run(sh: &Shell) -> Result<()> {
    setup::run(sh)?;
    sh.set_var("STRATA_CUDA_ARCHS", "all");
    glibc::use_old_toolchain(sh)?;
    let strata = cargo::strata(sh, "release")?;
    let folder = empty_folder(sh, &format!("strata-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION")))?;
    cmd!(sh, "cp -r {strata} README.md CHANGELOG.md LICENSE docs {folder}").run()?;
    glibc::finish(sh, &folder.join("strata"))?;
    cmd!(sh, "cp packaging/strata.service packaging/Dockerfile {folder}").run()?;
    // The binary embeds these libraries, so their licences travel with it.
    cmd!(sh, "cp -r strata-server/web/vendor {folder}/web-libraries").run()?;
    for (shell, file) in COMPLETIONS {
        sh.write_file(
            folder.join("completions").join(file),
            cmd!(sh, "{folder}/strata completions {shell}").read()? + "\n",
        )?;
    }
    archive(sh, &folder)
}

/// Makes `dist/NAME` anew.
pub fn empty_folder(sh: &Shell, name: &str) -> Result<PathBuf> {
    let folder = Path::new("dist").join(name);
    sh.remove_path(&folder)?;
    Ok(sh.create_dir(folder)?)
}

/// Replaces a folder of `dist` with an archive and its checksum.
pub fn archive(sh: &Shell, folder: &Path) -> Result<()> {
    let name = folder.file_name().context("the folder has no name")?.to_string_lossy().into_owned();
    let _inside = sh.push_dir("dist");
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --file {name}.tar.gz {name}").run()?;
    sh.write_file(format!("{name}.tar.gz.sha256"), cmd!(sh, "sha256sum {name}.tar.gz").read()? + "\n")?;
    sh.remove_path(folder)?;
    println!("Wrote dist/{name}.tar.gz");
    Ok(())
}
