//! Writes the cut of SmolLM2 that the GPU's tests run: `smollm2-cut DOWNLOAD_FOLDER FILE`, from this crate's folder.

use std::path::PathBuf;

use strata_tests::smollm2::Reference;

fn main() -> Result<(), &'static str> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [cache, cut] = &arguments[..] else { return Err("usage: smollm2-cut DOWNLOAD_FOLDER FILE") };
    Reference::read().write_cut(cache, cut);
    Ok(())
}
