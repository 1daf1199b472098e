//! Traces are recorded, refused when they are damaged, and replayed as the cache itself ran them.

use strata_kernels::ops::{MissTimes, Served};
use strata_model::Model;
use strata_tests::{MINI_NEXT, fixture};

use super::*;
use crate::runner::expert_cache::dry::DryCache;
use crate::runner::{DeviceChoice, Misses, Run, Runner, RunnerError, RunnerOptions, Sampling};

/// A trace of one layer, with a window and a token for each expert that is named.
fn write(path: &Path, experts: &[u32]) {
    let mut recorder = TraceRecorder::open(path, &[LayerSize { count: 8, active: 1, blob_bytes: 256 }]).unwrap();
    recorder.chunk(1);
    recorder.choices(0, &[6]);
    for &expert in experts {
        recorder.window(&[Served { expert, rows: 1, way: 0 }]);
        recorder.kept(1);
    }
}

fn recording(path: &Path, misses: Misses) -> RunnerOptions {
    let (device, routing_trace) = (DeviceChoice::LimitedCpu(1 << 30), Some(path.to_owned()));
    RunnerOptions { device, threads: 2, expert_slots: Some(9), misses, routing_trace, ..Default::default() }
}

/// Gives the number of tokens.
fn reply(runner: &mut Runner, prompt: &[u32], depth: usize) -> usize {
    let (sequence, sampling) = (&mut runner.open().unwrap().unwrap(), &Sampling::default());
    runner.read(sequence, prompt, prompt.len() - 1, &[]).unwrap();
    let mut tokens = prompt[prompt.len() - 1..].to_vec();
    for _ in 0..30 {
        let run = Run { sequence, tokens: &tokens, sampling, masks: &[], keep_all: false };
        let outcome = runner.generate(&mut [run], depth, None).unwrap().remove(0);
        tokens = outcome.tokens.last().into_iter().chain(&outcome.drafts).copied().collect();
    }
    sequence.len() + 1 - prompt.len()
}

#[test]
fn a_replay_finds_each_expert_where_the_recorded_cache_did() {
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    for (misses, fetch, host) in [(Misses::Fetch, 1, 0), (Misses::Host, 0, 1)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut runner = Runner::new(&model, &recording(file.path(), misses)).unwrap();
        let (tokens, counts) = (reply(&mut runner, &[7], 0), runner.expert_counts().unwrap());
        drop(runner);
        let trace = Trace::read(file.path()).unwrap();
        let mut cache = DryCache::new(trace.layers.clone(), 9 * trace.layers.len());
        trace.run(&mut cache, &trace.steps, MissTimes { fetch, host, host_row: 0 });
        assert_eq!((trace.tokens(), cache.counts), (tokens, counts));
    }
}

#[test]
fn prompts_and_drafts_are_recorded() {
    let (file, model) = (tempfile::NamedTempFile::new().unwrap(), Model::open(fixture(MINI_NEXT)).unwrap());
    let mut runner = Runner::new(&model, &recording(file.path(), Misses::Fetch)).unwrap();
    // The second is so long that the host does not wait for its choices.
    let tokens = [20, 200].map(|end| reply(&mut runner, &Vec::from_iter(5..end), 3));
    drop(runner);
    let trace = Trace::read(file.path()).unwrap();
    let rows = |step: &Step| if let Step::Choices(pass) = step { Some(pass.uses.len() / 4) } else { None };
    assert!(trace.steps.iter().filter_map(rows).eq([14, 14, 14, 14, 194, 194, 194, 194]));
    assert!(trace.tokens() == tokens[0] + tokens[1] && trace.tokens() > 60);
    let [none, some, all] = [0, 40, usize::MAX].map(|slots| trace.replay(slots));
    assert!(none.misses == none.lru_misses && none.misses == none.optimal_misses, "{none:?}");
    assert!(all.misses < some.misses && some.misses < none.misses && all.slots == 80, "{some:?}, {all:?}");
    assert!(some.optimal_misses < some.lru_misses, "{some:?}");
}

#[test]
fn lru_and_the_optimum_are_as_worked_out_by_hand() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // After the two that warm up, LRU always evicts what comes next. The optimum keeps 0 and 1, and misses only 2.
    write(file.path(), &[0, 1, 2, 0, 1, 2, 0, 1, 2, 0]);
    let Replay { lru_misses, optimal_misses, .. } = Trace::read(file.path()).unwrap().replay(2);
    assert_eq!((lru_misses, optimal_misses), (1.0, 3.0 / 8.0));
}

#[test]
fn version_1_is_read_and_any_damage_to_it_is_noticed() {
    let (file, path) = (tempfile::NamedTempFile::new().unwrap(), Path::new("trace"));
    write(file.path(), &[3]);
    let bytes = std::fs::read(file.path()).unwrap();
    let records: [&[u32]; 5] = [&[0, 3, 8, 1, 256], &[3, 1, 1], &[4, 1, 0x601], &[1, 1, 0x301], &[2, 1, 1]];
    let with_checksum = |words: &[u32]| {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
    };
    let file_of = |records: [&[u32]; 5]| [b"STXT\x01\0\0\0".to_vec(), records.map(with_checksum).concat()].concat();
    assert_eq!((&bytes, Trace::decode(&bytes, path).unwrap().tokens()), (&file_of(records), 1));

    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x40;
        match (at, Trace::decode(&damaged, path).err()) {
            (0..4, Some(TraceError::Foreign { .. })) | (4..8, Some(TraceError::Version { .. })) => {}
            (8.., Some(TraceError::Damaged { offset, .. })) if offset <= at => {}
            wrong => panic!("{wrong:?}"),
        }
        std::fs::write(file.path(), &bytes[..at]).unwrap();
        assert!(Trace::read(file.path()).is_err(), "cut at {at}");
    }
    let senseless: [(usize, &[u32]); 8] = [
        (0, &[0, 0]),
        (0, &[0, 3, 8, 0, 256]),
        (0, &[0, 3, u32::MAX, 1, 256]),
        (0, &[0, 3, 8, 1, 0]),
        (2, &[9, 1, 0x601]),
        (3, &[1, 1, 0x801]),
        (3, &[1, 1, 0x300]),
        (4, &[2, 1, u32::MAX]),
    ];
    for (index, record) in senseless {
        let mut records = records;
        records[index] = record;
        assert!(matches!(Trace::decode(&file_of(records), path), Err(TraceError::Damaged { .. })), "{record:?}");
    }
}

#[test]
fn a_larger_cache_misses_less_even_if_all_experts_are_worth_the_same() {
    let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), fastrand::Rng::with_seed(0));
    let mut recorder =
        TraceRecorder::open(file.path(), &[LayerSize { count: 16, active: 4, blob_bytes: 256 }; 4]).unwrap();
    for _ in 0..1500 {
        let experts = (0..4).flat_map(|layer| random.choose_multiple(16 * layer..16 * (layer + 1), 4));
        recorder.window(&Vec::from_iter(experts.map(|expert| Served { expert, rows: 1, way: 0 })));
        recorder.kept(1);
    }
    drop(recorder);
    let trace = Trace::read(file.path()).unwrap();
    for slots in [32, 33, 40, 48, 56] {
        let replay = trace.replay(slots);
        assert!(replay.misses < replay.lru_misses + 0.7, "{replay:?}");
    }
}

#[test]
fn a_trace_of_the_same_model_is_continued_and_any_other_file_is_left_alone() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Model::open(fixture(MINI_NEXT)).unwrap());
    let refusal = |options: RunnerOptions| match Runner::new(&model, &options) {
        Err(RunnerError::Trace(error)) => error,
        _ => panic!("{options:?} should be refused"),
    };
    let [notes, other, own] = ["notes", "other", "own"].map(|name| folder.path().join(name));
    std::fs::write(&notes, "ST").unwrap();
    write(&other, &[1, 2, 3]);
    for path in [&notes, &other, folder.path()] {
        let before = std::fs::read(path).ok();
        assert!(matches!(refusal(recording(path, Misses::Shared)), TraceError::Occupied { .. }));
        assert_eq!(std::fs::read(path).ok(), before);
    }

    let options = recording(&own, Misses::Shared);
    assert!(matches!(refusal(RunnerOptions { expert_slots: None, ..options.clone() }), TraceError::NotCached));
    for _ in 0..2 {
        let mut runner = Runner::new(&model, &options).unwrap();
        reply(&mut runner, &[7], 0);
        assert!(matches!(refusal(options.clone()), TraceError::InUse { .. }));
    }
    assert_eq!(Trace::read(&own).unwrap().tokens(), 60);
    File::options().write(true).open(&own).unwrap().set_len(own.metadata().unwrap().len() - 1).unwrap();
    assert!(matches!(refusal(options), TraceError::Damaged { .. }));
}
