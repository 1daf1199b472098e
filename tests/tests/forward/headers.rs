//! Headers alone tell what a file is, and whether it can be run.

use std::path::Path;

use strata_model::gguf::{Contents, Header};
use strata_model::{Architecture, Outline};
use strata_tests::fixture;

use crate::files::write_shards;
use crate::kit::*;
use crate::layouts::write_without_table;

/// Reads ever more of a file's start, as range requests would.
fn fetch(path: &Path) -> Header {
    let bytes = std::fs::read(path).unwrap();
    (10..20).find_map(|power| Header::parse(&bytes[..bytes.len().min(1 << power)]).unwrap()).unwrap()
}

#[test]
fn a_model_and_its_companions_are_told_apart_and_checked() {
    let [mini, draft, random, tower] =
        [MINI_NEXT, MINI_NEXT_DRAFT, QWEN4EXP, "conformance/qwen4exp-mmproj.gguf"].map(|name| [fetch(&fixture(name))]);
    let contents = [&mini, &draft, &tower].map(|[header]| header.contents());
    assert_eq!(contents, [Contents::Model, Contents::Draft, Contents::Tower]);
    let (mini, random) = (Outline::check(&mini).unwrap(), Outline::check(&random).unwrap());
    assert!(mini.architecture() == Architecture::Qwen4Exp && !mini.has_draft() && !mini.needs_ngram_table());
    assert!(mini.check_draft(&draft).is_ok() && random.check_draft(&draft).is_err());
    assert!(random.check_tower(&tower[0]).is_ok() && mini.check_tower(&tower[0]).is_err());
    assert!(Outline::check(&draft).unwrap_err().to_string().contains("only a draft layer"));
}

#[test]
fn shards_are_checked_together() {
    let folder = tempfile::tempdir().unwrap();
    let shards = write_shards(folder.path()).map(|path| fetch(&path));
    assert_eq!(shards.each_ref().map(Header::contents), [Contents::Model, Contents::LaterShard, Contents::LaterShard]);
    Outline::check_first(&shards[0]).unwrap();
    Outline::check(&shards).unwrap();
    assert!(Outline::check(&shards[..2]).unwrap_err().to_string().contains("hold 1 tensors, not 164"));
}

#[test]
fn a_table_of_its_own_is_asked_for_and_checked() {
    let folder = tempfile::tempdir().unwrap();
    let (model, table) = write_without_table(folder.path());
    table.write(&folder.path().join("table.gguf"));
    let (outline, mut table) = (Outline::check(&[fetch(&model)]).unwrap(), fetch(&folder.path().join("table.gguf")));
    assert!(outline.needs_ngram_table() && table.contents() == Contents::NgramTable);
    outline.check_ngram_table(&table).unwrap();
    table.tensors[0].shape[1] /= 2;
    assert!(outline.check_ngram_table(&table).unwrap_err().to_string().contains("do not fit the table"));
}

#[test]
fn what_cannot_be_run_is_named() {
    let sound = fetch(&fixture(QWEN4EXP));
    let with_key = |key: &str, value: &str| {
        let mut header = sound.clone();
        header.metadata.set(key, value);
        header
    };
    let mut eight_bit = sound.clone();
    eight_bit.tensors[5].type_id = 43;
    for (header, words) in [
        (with_key("general.architecture", "gemma4"), "`gemma4`"),
        (with_key("general.type", "imatrix"), "an importance matrix"),
        (with_key("tokenizer.ggml.model", "llama"), "byte-level BPE"),
        (with_key("prism.hadamard.axis", "input"), "prism.hadamard.axis"),
        (eight_bit, "F8_E4M3"),
    ] {
        for error in [Outline::check_first(&header).unwrap_err(), Outline::check(&[header]).unwrap_err()] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
    assert!(Header::parse(b"<!DOCTYPE html>").is_err());
}
