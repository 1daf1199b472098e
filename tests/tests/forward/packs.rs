//! Pack files give the bytes of the model that they were made from, loaded or mapped, and damage is found.

use std::path::{Path, PathBuf};

use strata_model::{Draft, Error, Model};
use strata_runtime::runner::{DeviceChoice, Runner, RunnerOptions, Sampling};
use strata_tests::{Checkpoint, fixture};

use crate::kit::*;

on_each_device!(a_pack_gives_the_same_bytes_loaded_or_mapped);

fn write_pack(source: &Path, folder: &Path) -> PathBuf {
    let path = folder.join("packed.gguf");
    Model::open(source).unwrap().write_pack(&path, &|_, _| {}).unwrap();
    path
}

/// Too little RAM for any experts, and on a GPU too few slots.
fn starved(device: DeviceChoice) -> RunnerOptions {
    RunnerOptions { ram: Some(0), expert_slots: Some(6), ..options(device) }
}

fn a_pack_gives_the_same_bytes_loaded_or_mapped(device: DeviceChoice) {
    let (folder, case) = (tempfile::tempdir().unwrap(), Cases::named("hello"));
    let pack = Model::open_with(write_pack(&fixture(MINI_NEXT), folder.path()), Draft::File(fixture(MINI_NEXT_DRAFT)))
        .unwrap();
    let results = |runner: &mut Runner| {
        let logits = chunk_logits(runner, &random_tokens(290, pack.vocabulary), 270);
        (logits, first_tokens(&speculate(runner, &case.prompt_ids, &Sampling::default(), 1, 20), 20))
    };
    let expected = results(&mut load(MINI_NEXT, device));
    let cached = RunnerOptions { ram: None, ..starved(with_own_memory(device)) };
    let mut ways = vec![(options(device), false), (cached, false), (starved(with_own_memory(device)), true)];
    ways.extend((device == DeviceChoice::Cpu).then(|| (starved(device), true)));
    for (options, is_mapped) in ways {
        let mut runner = load_model(&pack, &options);
        assert_eq!(runner.info().mapped_bytes > 0, is_mapped);
        let has_cache = options.expert_slots.is_some() && options.device != DeviceChoice::Cpu;
        let is_unpinned = runner.info().cache.as_ref().map(|cache| cache.unpinned_bytes > 0);
        assert_eq!(is_unpinned, has_cache.then_some(false));
        let (logits, tokens) = results(&mut runner);
        assert_same_bits(&format!("{options:?}"), &logits, &expected.0, pack.vocabulary);
        assert_eq!(tokens, expected.1);
    }
}

#[test]
fn a_draft_layer_in_the_model_is_packed_with_it() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Checkpoint::read(&fixture(MINI_NEXT_DRAFT)));
    model.tensors.extend(Checkpoint::read(&fixture(MINI_NEXT)).tensors);
    let source = folder.path().join("model.gguf");
    model.write(&source);
    let prompt = Cases::named("hello").prompt_ids;
    let windows = |path: &Path| speculate(&mut load_path(path, DeviceChoice::Cpu), &prompt, &Sampling::default(), 3, 6);
    assert_eq!(windows(&write_pack(&source, folder.path())), windows(&source));
}

#[test]
fn too_little_ram_calls_for_a_pack() {
    let refusal = Runner::load(&Model::open(fixture(MINI_NEXT)).unwrap(), &starved(DeviceChoice::Cpu), &|_, _| {});
    assert!(refusal.err().unwrap().to_string().contains("Only a pack can run from disk"));
}

#[test]
fn damage_and_other_versions_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = write_pack(&fixture(QWEN4EXP), folder.path());
    let sound = std::fs::read(&path).unwrap();
    let after = |text: &[u8]| sound.windows(text.len()).position(|bytes| bytes == text).unwrap() + text.len();
    let head = Model::open(&path).unwrap().head.row(7).to_vec();
    for (offset, words) in [
        (sound.len() - 9000, "expert 6 of blk.5.ffn_packed_exps.weight fails its checksum"),
        (after(&head), "packed.gguf fails its checksum"),
        (after(b"rope.freq_base") + 4, "packed.gguf fails its checksum"),
        (after(b"strata.pack.version") + 4, "the pack has version 3"),
    ] {
        let mut bytes = sound.clone();
        bytes[offset] ^= 2;
        std::fs::write(&path, bytes).unwrap();
        for options in [options(DeviceChoice::Cpu), starved(DeviceChoice::Cpu)] {
            let loaded =
                Model::open(&path).map_err(Into::into).and_then(|pack| Runner::load(&pack, &options, &|_, _| {}));
            let message = loaded.err().unwrap().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}

#[test]
fn damage_to_the_ngram_table_is_found_when_a_row_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (write_pack(&fixture(QWEN4EXP), folder.path()), Model::open(fixture(QWEN4EXP)).unwrap());
    let row = model.ple().unwrap().hash.rows(&[5, 6, 7]).last().unwrap();
    let table = model.tensors().iter().find(|tensor| tensor.name() == "per_layer_token_embd.weight").unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    let offset = bytes.windows(table.row_bytes()).position(|bytes| bytes == table.row(row)).unwrap();
    bytes[offset] ^= 2;
    std::fs::write(&path, bytes).unwrap();

    let mut runner = load_path(&path, DeviceChoice::Cpu);
    let mut sequence = open(&mut runner);
    let message = runner.read(&mut sequence, &[5, 6, 7], 3, &[]).unwrap_err().to_string();
    assert!(message.contains(&format!("row {row} of {} fails its checksum", table.name())), "{message}");
    assert!(runner.fork(&sequence).is_err_and(|error| error.to_string().contains("a window that failed")));
}

#[test]
fn a_pack_appears_only_when_it_is_whole() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Model::open(fixture(QWEN4EXP)).unwrap());
    let (path, files) = (folder.path().join("packed.gguf"), || folder.path().read_dir().unwrap().count());
    // A process killed at any of these moments would leave nothing.
    model.write_pack(&path, &|_, _| assert_eq!(files(), 0)).unwrap();
    assert!(path.exists() && files() == 1);

    std::fs::remove_file(&path).unwrap();
    std::fs::create_dir(&path).unwrap();
    assert!(model.write_pack(&path, &|_, _| {}).is_err() && files() == 1);
}

#[test]
fn a_pack_replaces_only_an_older_pack_of_its_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for (name, source) in [("model.gguf", MINI_NEXT), ("mtp-model.gguf", MINI_NEXT_DRAFT), ("other.gguf", QWEN4EXP)] {
        std::fs::copy(fixture(source), path(name)).unwrap();
    }
    std::fs::write(path("notes.txt"), "mine").unwrap();
    write_pack(&path("other.gguf"), folder.path());
    let model = Model::open(path("model.gguf")).unwrap();
    for name in ["model.gguf", "./model.gguf", "mtp-model.gguf", "other.gguf", "packed.gguf", "notes.txt"] {
        let before = std::fs::read(path(name)).unwrap();
        assert!(matches!(model.write_pack(&path(name), &|_, _| {}), Err(Error::WouldReplace { .. })), "{name}");
        assert!(std::fs::read(path(name)).unwrap() == before, "{name}");
    }
    std::fs::write(path("own.gguf"), "").unwrap();
    for _ in 0..2 {
        model.write_pack(&path("own.gguf"), &|_, _| {}).unwrap();
    }
}
