//! A card that another program fills. This needs the card to itself, and a process in which no kernel has run yet.

use std::sync::{Mutex, Once};

use clap::Parser;
use strata_kernels::{Buffer, Device};
use strata_model::{Model, Pixels};
use strata_runtime::runner::{DeviceChoice, Picture, Run, Runner, RunnerOptions, Sampling};
use strata_tests::fixture;
use strata_twin::Twin;

/// Too little for the experts of a twin of four layers.
const CARD_BYTES: usize = 5 << 30;

/// A CUDA context of its own, which to the driver's allocator is as another process is.
struct OtherProgram {
    device: Device,
    held: Mutex<Vec<Buffer>>,
}

impl OtherProgram {
    /// Takes all that it can get. That is 600 MiB and more where a desktop is allowed for.
    fn fill_the_card(&self) {
        for bytes in (20..=30).rev().map(|power| 1 << power) {
            self.held.lock().unwrap().extend(std::iter::from_fn(|| self.device.allocate(bytes).ok()));
        }
        assert!(self.device.free_memory().unwrap().unwrap() < 16 << 20);
    }
}

/// Reads a picture and a prompt, and then runs windows of sizes that loading has not recorded. Gives their logits.
fn answer(runner: &mut Runner, pixels: &Pixels) -> Vec<f32> {
    let embeddings = runner.encode(pixels).unwrap();
    let picture = Picture { start: 10, rows: pixels.rows(), columns: pixels.columns(), embeddings };
    let (prompt, greedy): (Vec<u32>, _) = ((1000..2008).collect(), Sampling::default());
    let mut sequences = vec![runner.open().unwrap().unwrap()];
    runner.read(&mut sequences[0], &prompt, 1000, &[picture]).unwrap();
    let (mut all, mut logits) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        sequences.push(runner.fork(&sequences[0]).unwrap().unwrap());
        let run = |sequence| Run { sequence, tokens: &prompt[1000..], sampling: &greedy, masks: &[], keep_all: true };
        runner.generate(&mut sequences.iter_mut().map(run).collect::<Vec<_>>(), 3, Some(&mut logits)).unwrap();
        all.extend(&logits);
    }
    all
}

#[test]
#[ignore = "needs a GPU, and 9 GB in the temporary folder"]
fn cuda_memory_that_another_program_takes_is_not_missed() {
    let folder = tempfile::tempdir().unwrap();
    Twin::parse_from(["twin", folder.path().to_str().unwrap(), "--layers=4", "--table-rows=100000"]).write().unwrap();
    let model = Model::open(folder.path()).unwrap();
    let pixels = Pixels::decode(&std::fs::read(fixture("conformance/vision.png")).unwrap(), Pixels::USUAL).unwrap();
    let other = OtherProgram { device: Device::cuda_apart(0).unwrap(), held: Mutex::default() };
    let surplus = other.device.free_memory().unwrap().unwrap().saturating_sub(CARD_BYTES);
    let _rest_of_the_card = other.device.allocate(surplus).unwrap();

    let (options, loading) = (RunnerOptions { device: DeviceChoice::Cuda(Some(0)), ..Default::default() }, Once::new());
    let mut runner = Runner::load(&model, &options, &|_, _| loading.call_once(|| other.fill_the_card())).unwrap();
    assert!(loading.is_completed() && runner.info().cache.is_some(), "{}", runner.info());
    other.fill_the_card();
    let starved = answer(&mut runner, &pixels);
    other.held.lock().unwrap().clear();
    assert!(starved == answer(&mut runner, &pixels));
}
