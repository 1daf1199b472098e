//! A model's file that is rewritten while it is in use gives an error, never other answers.

use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

use positioned_io::WriteAt;
use strata_model::{Error, Model};
use strata_runtime::runner::{DeviceChoice, Runner, RunnerError, Sampling};
use strata_tests::fixture;

use crate::kit::*;

const NAMES: [&str; 2] = ["model.gguf", "mtp-model.gguf"];

/// Copies mini-next into a folder, dated so far back that any write shows on a coarse clock too.
fn open_copy(folder: &Path) -> Model {
    for (source, name) in [MINI_NEXT, MINI_NEXT_DRAFT].into_iter().zip(NAMES) {
        std::fs::copy(fixture(source), folder.join(name)).unwrap();
        File::options().write(true).open(folder.join(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    Model::open(folder).unwrap()
}

#[test]
fn writing_to_a_file_or_cutting_it_is_noticed() {
    let overwrite: fn(File) = |mut file| file.write_all_at(1 << 20, &[0; 4096]).unwrap();
    for (name, change) in [(NAMES[0], overwrite), (NAMES[1], overwrite), (NAMES[0], |file| file.set_len(100).unwrap())]
    {
        let folder = tempfile::tempdir().unwrap();
        let model = open_copy(folder.path());
        let (mut runner, greedy) = (load_model(&model, &options(DeviceChoice::Cpu)), Sampling::default());
        let (mut decoding, mut scoring) = (prompted(&mut runner, &[5, 6, 7]), open(&mut runner));
        change(File::options().write(true).open(folder.path().join(name)).unwrap());
        for error in [
            runner.generate(&mut [run(&mut decoding, &[7], &greedy)], 0, None).unwrap_err(),
            runner.read_logits(&mut scoring, &[5, 6], 2, &[], |_| {}).unwrap_err(),
            Runner::load(&model, &options(DeviceChoice::Cpu), &|_, _| {}).err().unwrap(),
            model.write_pack(&folder.path().join("packed.gguf"), &|_, _| {}).unwrap_err().into(),
        ] {
            assert!(matches!(&error, RunnerError::Model(Error::Changed { path }) if path.ends_with(name)), "{error}");
        }
    }
}

#[test]
fn a_file_that_only_loses_its_name_is_still_served() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), random_tokens(9, 3000));
    let mut runner = load_model(&open_copy(folder.path()), &options(DeviceChoice::Cpu));
    let expected = window_logits(&mut runner, &tokens, 3);
    std::fs::rename(folder.path().join(NAMES[1]), folder.path().join(NAMES[0])).unwrap();
    assert!(window_logits(&mut runner, &tokens, 3) == expected);
}
