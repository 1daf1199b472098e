//! Whatever happens between a chunk's layers, and to the model's file, a cache gives the right bits or an error.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::time::SystemTime;

use fastrand::Rng;
use positioned_io::WriteAt;
use strata_kernels::Format;
use strata_model::layers::{Ffn, Routed};
use strata_model::{Model, Pixels};
use strata_tests::{Checkpoint, MINI_NEXT, MINI_NEXT_DRAFT, fixture, seeing_mini_next};

use crate::runner::error::Result;
use crate::runner::{DeviceChoice, Misses, Passage, Run, Runner, RunnerError, RunnerOptions, Sampling, Sequence};

const CONTEXT: usize = 2048;

/// Mini-next with a vision tower, and with experts of four sizes. The first and third layers share a pool.
fn unequal_model(folder: &Path) -> Model {
    let mut checkpoint = Checkpoint::read(&fixture(MINI_NEXT));
    for (name, format) in [("blk.1.ffn_up_exps.weight", Format::Q4_K), ("blk.3.ffn_down_exps.weight", Format::IQ4_NL)] {
        let weights = checkpoint.tensors.get_mut(name).unwrap();
        (weights.format, weights.bytes) = (format, format.random(weights.shape.iter().product(), 0.05, 1));
    }
    checkpoint.write(&folder.join("unequal.gguf"));
    seeing_mini_next(folder);
    let model = Model::open(folder.join("unequal.gguf")).unwrap().with_draft(fixture(MINI_NEXT_DRAFT)).unwrap();
    model.with_vision(folder.join("tower.gguf")).unwrap()
}

fn resident(device: DeviceChoice) -> RunnerOptions {
    let (max_context, max_chunk) = (Some(CONTEXT), Some(160));
    RunnerOptions { device, threads: 2, max_context, max_chunk, ..Default::default() }
}

/// So little memory that sequences overwrite slots, and RAM for so many quarters of the experts.
fn cramped(model: &Model, options: RunnerOptions, quarters: usize) -> RunnerOptions {
    let options = RunnerOptions { expert_slots: Some(16), ram: Some(1 << 40), vram: Some(0), ..options };
    let Err(RunnerError::TooLittleMemory { needed, .. }) = Runner::new(model, &options) else { panic!("it fits") };
    let options = RunnerOptions { vram: Some(needed), ..options };
    let whole = Runner::new(model, &options).unwrap().info().clone();
    let enough = (1 << 40) - whole.spare_ram.unwrap() + (1536 << 20);
    RunnerOptions { ram: Some(enough - (4 - quarters) * whole.expert_bytes / 4), ..options }
}

fn window(runner: &mut Runner, sequence: &mut Sequence, tokens: &[u32], depth: usize) -> Result<Vec<u32>> {
    let (sampling, mut logits) = (&Sampling::default(), Vec::new());
    runner.generate(&mut [Run { sequence, tokens, sampling, masks: &[], keep_all: true }], depth, Some(&mut logits))?;
    Ok(logits.into_iter().map(f32::to_bits).collect())
}

fn contents(runner: &mut Runner, sequence: &Sequence) -> Vec<u8> {
    runner.park(sequence).unwrap().contents().flatten().copied().collect()
}

/// Does random things to a runner that has a cache, and checks each against one that has none.
struct Trial {
    runners: [Runner; 2],
    /// Each text's sequence on both.
    texts: Vec<[Sequence; 2]>,
    random: Rng,
    checks: usize,
}

impl Trial {
    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.u32(..self.runners[0].info().vocabulary as u32)).collect()
    }

    /// Takes a text out of the list, or forks one, or starts one.
    fn text(&mut self) -> Option<[Sequence; 2]> {
        let [cached, plain] = &mut self.runners;
        match self.random.usize(..2 * self.texts.len() + 1).checked_sub(1) {
            Some(choice) if choice % 2 == 0 => Some(self.texts.swap_remove(choice / 2)),
            Some(choice) => {
                let [first, second] = &self.texts[choice / 2];
                Some([cached.fork(first).unwrap()?, plain.fork(second).unwrap()?])
            }
            None => Some([cached.open().unwrap()?, plain.open().unwrap()?]),
        }
    }

    /// What may happen at any time, even inside a chunk.
    fn interrupt(&mut self) {
        let Some([mut first, mut second]) = self.text() else { return self.texts.clear() };
        let count = self.random.usize(1..=8);
        let (tokens, depth, [cached, plain]) = (self.tokens(count), self.random.usize(..3), &mut self.runners);
        if !cached.reserve(&mut first, second.len() + 16).unwrap() {
            return;
        }
        match self.random.usize(..4) {
            // A sequence takes all that it can, and is gone before any window.
            0 => drop((1..=CONTEXT / 256).rfind(|pages| cached.reserve(&mut first, 256 * pages).unwrap())),
            // A window is left when its layers have run.
            1 => {
                let sampling = &Sampling::default();
                let runs = &mut [Run { sequence: &mut first, tokens: &tokens, sampling, masks: &[], keep_all: true }];
                let generate = || cached.generate_masked(runs, depth, &mut || resume_unwind(Box::new(())));
                assert!(catch_unwind(AssertUnwindSafe(generate)).is_err());
            }
            _ => {
                let expected = window(plain, &mut second, &tokens, depth).unwrap();
                assert!(window(cached, &mut first, &tokens, depth).unwrap() == expected, "a window's logits");
                self.texts.truncate(2);
                self.texts.push([first, second]);
                self.checks += 1;
            }
        }
    }

    fn prompt(&mut self) {
        let count = [3, 30, 160][self.random.usize(..3)];
        let (tokens, [cached, plain]) = (&self.tokens(count), &mut self.runners);
        let (Some(mut first), Some(mut second)) = (cached.open().unwrap(), plain.open().unwrap()) else { return };
        let passage = Passage { sequence: &mut first, tokens, end: count, pictures: &[] };
        let mut chunk = match cached.begin_chunk(vec![passage], false) {
            Err(RunnerError::NoSequenceMemory) => return self.texts.clear(),
            chunk => chunk.unwrap(),
        };
        while chunk.layers_left() > 0 {
            (0..self.random.usize(..3)).for_each(|_| self.interrupt());
            self.runners[0].run_layers(&mut chunk, 1).unwrap();
            if self.random.usize(..16) == 0 {
                return;
            }
        }
        let [cached, plain] = &mut self.runners;
        cached.finish_chunk(chunk, &mut |_| {}).unwrap();
        plain.read(&mut second, tokens, first.len(), &[]).unwrap();
        assert!(contents(cached, &first) == contents(plain, &second), "a chunk of {} rows", first.len());
        self.texts.push([first, second]);
        self.checks += 1;
    }
}

fn anything_may_follow_anything(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let model = unequal_model(folder.path());
    let pixels = Pixels::decode(&std::fs::read(fixture("conformance/vision.png")).unwrap(), Pixels::USUAL).unwrap();
    let ways =
        [(4, Misses::Fetch, None), (3, Misses::Fetch, None), (2, Misses::Shared, None), (1, Misses::Host, Some(0))];
    for (seed, (quarters, misses, pinned_memory)) in (0..).zip(ways) {
        let options = cramped(&model, RunnerOptions { misses, pinned_memory, ..resident(device) }, quarters);
        let runners = [options, resident(device)].map(|options| Runner::new(&model, &options).unwrap());
        assert_eq!(runners[0].info().mapped_bytes > 0, quarters < 4);
        assert_eq!(runners[0].split.shards[0].experts.cache().unwrap().policy.directory.pools.len(), 4);
        let mut trial = Trial { runners, texts: Vec::new(), random: Rng::with_seed(seed), checks: 0 };
        for step in 0..60 {
            if step % 30 == 15 {
                let [actual, expected] = trial.runners.each_mut().map(|runner| runner.encode(&pixels).unwrap());
                assert!(actual == expected, "a picture");
            }
            if trial.random.usize(..3) == 0 { trial.prompt() } else { trial.interrupt() }
        }
        assert!(trial.checks >= 30, "memory was too short for all but {} checks", trial.checks);
    }
}

#[test]
fn chunks_windows_forks_and_pictures_mix_on_unequal_layers() {
    anything_may_follow_anything(DeviceChoice::LimitedCpu(1 << 30));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_chunks_windows_forks_and_pictures_mix_on_unequal_layers() {
    anything_may_follow_anything(DeviceChoice::Cuda(None));
}

/// Writes over a file, and gives it this date.
fn rewrite(path: &Path, offset: usize, bytes: &[u8], date: SystemTime) {
    let mut file = File::options().write(true).open(path).unwrap();
    file.write_all_at(offset as u64, bytes).unwrap();
    file.set_modified(date).unwrap();
}

#[test]
fn a_failed_read_fails_the_chunk_or_window_that_needed_it_and_no_other() {
    let (folder, device) = (tempfile::tempdir().unwrap(), DeviceChoice::LimitedCpu(1 << 30));
    let path = folder.path().join("pack.gguf");
    Model::open(fixture(MINI_NEXT)).unwrap().write_pack(&path, &|_, _| {}).unwrap();
    let (model, date) = (Model::open(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let Ffn::Moe(moe) = &model.layers[1].ffn else { panic!("no experts") };
    let Routed::Packed(blobs) = &moe.experts else { panic!("no pack") };
    let blobs = blobs.as_ref().to_vec();
    let offset = std::fs::read(&path).unwrap().windows(256).position(|bytes| bytes == &blobs[..256]).unwrap();
    // As a failing disk would, this leaves the file's date alone.
    let set_damage = |is_damaged: bool| {
        rewrite(&path, offset, &blobs.iter().map(|byte| byte ^ u8::from(is_damaged)).collect::<Vec<_>>(), date);
    };

    let tokens: &Vec<_> = &(5..45).collect();
    let answer = |runner: &mut Runner| {
        let mut sequence = runner.open().unwrap().unwrap();
        window(runner, &mut sequence, &tokens[..8], 0)
    };
    let expected = answer(&mut Runner::new(&model, &resident(device)).unwrap()).unwrap();
    let options = RunnerOptions { expert_slots: Some(2), ..cramped(&model, resident(device), 1) };
    let runner = &mut Runner::new(&model, &options).unwrap();
    let mut sequence = runner.open().unwrap().unwrap();
    let passage = Passage { sequence: &mut sequence, tokens, end: tokens.len(), pictures: &[] };
    let mut chunk = runner.begin_chunk(vec![passage], false).unwrap();
    set_damage(true);
    // The chunk must not leave its error to a window that runs between its layers.
    let error = runner.run_layers(&mut chunk, 3).unwrap_err();
    drop(chunk);
    for error in [error, answer(runner).unwrap_err()] {
        assert!(matches!(&error, RunnerError::Model(strata_model::Error::BadPack(_))), "{error}");
    }
    set_damage(false);
    assert!(answer(runner).unwrap() == expected);
}

#[test]
fn a_file_that_is_rewritten_or_cut_while_experts_are_read_from_it_gives_no_token() {
    let overwrite: fn(&Path) = |path| rewrite(path, 1 << 20, &vec![0x11; 8 << 20], SystemTime::now());
    for change in [overwrite, |path| File::options().write(true).open(path).unwrap().set_len(100).unwrap()] {
        let (folder, tokens) = (tempfile::tempdir().unwrap(), Vec::from_iter(5..45));
        let path = folder.path().join("model.gguf");
        std::fs::copy(fixture(MINI_NEXT), &path).unwrap();
        rewrite(&path, 0, &[], SystemTime::UNIX_EPOCH);
        let model = Model::open(&path).unwrap();
        let runner =
            &mut Runner::new(&model, &cramped(&model, resident(DeviceChoice::LimitedCpu(1 << 30)), 0)).unwrap();
        let [mut prompt, mut reply] = [(); 2].map(|()| runner.open().unwrap().unwrap());
        change(&path);
        let read = runner.read(&mut prompt, &tokens, 39, &[]);
        let continued = read.and_then(|()| window(runner, &mut prompt, &tokens[39..], 0));
        for error in [continued.unwrap_err(), window(runner, &mut reply, &tokens[..8], 0).unwrap_err()] {
            assert!(matches!(&error, RunnerError::Model(strata_model::Error::Changed { .. })), "{error}");
        }
    }
}
