//! Others' files that tests run on, which are fetched and never kept in the project.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::cargo;

/// In the name of the ignored test that [`test_templates`] runs.
pub const TEMPLATES: &str = "real_templates";
/// The file of real weights that the GPU's tests read. It lies beside their archive, which has no room for it.
pub const SMOLLM2_CUT: &str = "smollm2-cut.gguf";

/// Has transformers render the chat templates of the package `trl` and of `folders`, and compares ours with that.
pub fn test_templates(sh: &Shell, folders: &[PathBuf]) -> Result<()> {
    let (tools, cases) = ("target/templates-venv", sh.current_dir().join("target/template-cases.json"));
    cmd!(sh, "python3 -m venv {tools}").run()?;
    cmd!(sh, "{tools}/bin/python -m pip install --quiet transformers==5.27.1 jinja2==3.1.6").run()?;
    // Only its templates are read, and its dependencies take gigabytes.
    cmd!(sh, "{tools}/bin/python -m pip install --quiet --no-deps trl==1.21.0").run()?;
    cmd!(sh, "{tools}/bin/python tests/templates/render.py {cases} {folders...}").run()?;
    let test = cmd!(sh, "cargo test --workspace --test text -- --ignored --nocapture {TEMPLATES}");
    Ok(test.env("STRATA_TEMPLATE_CASES", cases).run()?)
}

/// Downloads SmolLM2 to where the tests keep it, and writes a cut of it into `folder`.
pub fn cut_smollm2(sh: &Shell, folder: &Path) -> Result<()> {
    const WRITER: &str = "smollm2-cut";
    let (cache, cut) = (sh.create_dir("target/tmp")?, sh.create_dir(folder)?.join(SMOLLM2_CUT));
    let programs = cargo::build(sh, &["build", "--workspace", "--bin", WRITER])?;
    let writer = &programs.iter().find(|program| program.path.ends_with(WRITER)).context("cargo built no writer")?.path;
    // It reads a fixture, as the tests do.
    let _inside = sh.push_dir("tests");
    Ok(cmd!(sh, "{writer} {cache} {cut}").run()?)
}
