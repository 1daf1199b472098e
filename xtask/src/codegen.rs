//! Writes the Rust bindings of the kernels' C header. They are committed, so that users need no libclang.

use anyhow::{Result, ensure};
use bindgen::callbacks::{EnumVariantValue, ParseCallbacks};
use heck::{ToShoutySnakeCase, ToUpperCamelCase};
use xshell::{Shell, cmd};

const HEADER: &str = "strata-kernels/cuda/strata.h";
const BINDINGS: &str = "strata-kernels/src/ops/bindings.rs";

pub fn run(sh: &Shell, check: bool) -> Result<()> {
    let bindings = bindgen::builder()
        .header(sh.current_dir().join(HEADER).to_string_lossy())
        .clang_arg("-Wno-gnu-folding-constant")
        .allowlist_file(r".*strata\.h")
        .default_enum_style(bindgen::EnumVariation::Rust { non_exhaustive: false })
        .rustified_non_exhaustive_enum("Format|CacheFormat")
        .derive_default(true)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .parse_callbacks(Box::new(RustNames))
        .generate()?;
    let text = cmd!(sh, "rustfmt --edition 2024").stdin(bindings.to_string()).read()? + "\n";
    // An untouched file spares a rebuild.
    if sh.read_file(BINDINGS).ok().as_ref() != Some(&text) {
        ensure!(!check, "{BINDINGS} is stale; run `cargo xtask codegen`");
        sh.write_file(BINDINGS, text)?;
    }
    Ok(())
}

/// Turns `ROW_KIND_PROMPT` into `RowKind::Prompt`. Formats keep ggml's spelling, as in `Format::Q4_K`.
#[derive(Debug)]
struct RustNames;

impl ParseCallbacks for RustNames {
    fn enum_variant_name(&self, name: Option<&str>, variant: &str, _: EnumVariantValue) -> Option<String> {
        let name = name?.trim_start_matches("enum ");
        let prefix = name.to_shouty_snake_case() + "_";
        let own = variant.strip_prefix(&prefix).or_else(|| Some(variant.split_once('_')?.1))?;
        Some(if name == "Format" { own.to_owned() } else { own.to_upper_camel_case() })
    }
}
