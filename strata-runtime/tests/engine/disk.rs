//! The prefix cache's tier on disk: a later engine resumes from it, and nothing that happens to it changes a reply.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use strata_model::{Draft, Pixels};
use strata_runtime::runner::CacheFormat;
use strata_runtime::{Error, Input, TokenLogprobs};
use strata_tests::{MINI_NEXT_DRAFT, seeing_mini_next};
use tempfile::TempDir;

use super::exactness::run;
use super::pictures::{file, showing};
use super::*;

/// A cache's folder, and the options of the engines that use it.
struct Disk {
    parent: TempDir,
    options: EngineOptions,
}

impl Disk {
    fn new(device: DeviceChoice) -> Self {
        let parent = TempDir::new().unwrap();
        let mut options = EngineOptions { cache_dir: Some(parent.path().into()), ..options(device) };
        options.runner.max_context = Some(2048);
        Self { parent, options }
    }

    fn folder(&self) -> PathBuf {
        self.parent.path().join("strata-prefix-cache")
    }

    /// The sizes of the files whose names end so.
    fn files(&self, ending: &str) -> BTreeMap<PathBuf, u64> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|file| file.unwrap().path());
        let paths = paths.filter(|path| path.to_str().unwrap().ends_with(ending));
        paths.filter_map(|path| Some((path.clone(), path.metadata().ok()?.len()))).collect()
    }

    fn bytes(&self) -> u64 {
        self.files("").values().sum()
    }

    /// The reply of an engine that lives for one request, and how many of its tokens were cached.
    fn ask(&self, request: &Request) -> (Vec<TokenLogprobs>, usize) {
        ask(&load(&self.options), request)
    }
}

fn ask(engine: &Engine, request: &Request) -> (Vec<TokenLogprobs>, usize) {
    let (reply, finish) = run(engine, request);
    (reply, finish.usage.cached_tokens)
}

fn request(input: impl Into<Input>) -> Request {
    let sampling = SamplingOptions::greedy();
    Request { sampling, max_tokens: Some(6), logprobs: Some(3), ignore_eos: true, ..Request::new(input) }
}

/// Prompts with one seed begin alike.
fn prompt(seed: u64, length: usize) -> Request {
    let mut random = fastrand::Rng::with_seed(seed);
    request((0..length).map(|_| random.u32(..256)).collect::<Vec<_>>())
}

fn cold(engine: &Engine, request: &Request) -> Vec<TokenLogprobs> {
    let (reply, cached) = ask(engine, &Request { prefix_cache: false, ..request.clone() });
    assert_eq!(cached, 0);
    reply
}

fn wait_until_saved(engine: &Engine) {
    let started = Instant::now();
    while engine.stats().unsaved_checkpoints > 0 {
        assert!(started.elapsed() < Duration::from_secs(120));
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Flips a bit, and leaves the file's modification time as it was.
fn flip(path: &Path, offset: u64) {
    let (mut file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    let modified = file.metadata().unwrap().modified().unwrap();
    positioned_io::ReadAt::read_exact_at(&file, offset, &mut byte).unwrap();
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(&[byte[0] ^ 1])).unwrap();
    file.set_modified(modified).unwrap();
}

fn a_later_engine_resumes_and_writes_only_what_is_new(device: DeviceChoice) {
    let disk = Disk::new(device);
    // The first checkpoint ends in the middle of a page, and the second at a page's end.
    let (first, second) = (prompt(1, 1100), prompt(1, 1537));
    let engine = load(&disk.options);
    let (expected, (reply, _)) = (cold(&engine, &second), ask(&engine, &first));
    wait_until_saved(&engine);
    let (pages, before) = (disk.files(".page"), disk.bytes());
    assert_eq!((pages.len(), engine.stats().disk_written_bytes), (4, before));

    let later = load(&disk.options);
    assert_eq!(ask(&later, &second), (expected.clone(), 1099));
    assert_eq!(ask(&later, &first), (reply, 1099));
    wait_until_saved(&later);
    assert_eq!((disk.files(".page").len(), later.stats().disk_written_bytes), (6, disk.bytes() - before));
    assert_eq!(disk.ask(&second), (expected, 1536));
}

fn pages_and_the_state_come_back_wherever_they_lie(device: DeviceChoice) {
    let mut disk = Disk::new(if device == DeviceChoice::Cpu { DeviceChoice::LimitedCpu(1 << 30) } else { device });
    (disk.options.runner.expert_slots, disk.options.runner.gpu_context) = (Some(4), Some(256));
    disk.options.runner.sequence_memory = None;
    let (short, long) = (prompt(2, 300), prompt(2, 1100));
    let replies = [disk.ask(&short).0, disk.ask(&long).0];
    assert_eq!(replies[1], cold(&load(&disk.options), &long));

    // The second request needs only the pages that the first has not brought.
    let engine = load(&disk.options);
    assert_eq!([ask(&engine, &short), ask(&engine, &long)], [(replies[0].clone(), 299), (replies[1].clone(), 1099)]);
    let states = disk.files(".299.state").into_values().chain(disk.files(".1099.state").into_values());
    assert_eq!(engine.stats().disk_read_bytes, states.chain(disk.files(".page").into_values()).sum::<u64>());
}

fn one_device_and_any_split_resume_from_each_other(device: DeviceChoice) {
    let mut disk = Disk::new(device);
    disk.options.runner.multiprocessors = None;
    let (alone, mut cached) = (load(&disk.options), 0);
    // A GPU stores no checkpoint of under 1,024 tokens.
    for (parts, length) in [(2, 1100), (1, 1400), (4, 1500), (3, 1600)] {
        disk.options.runner.device = if parts == 1 { device } else { strata_tests::split_of!(device, parts) };
        assert_eq!(disk.ask(&prompt(9, length)), (cold(&alone, &prompt(9, length)), cached), "{parts} parts");
        cached = length - 1;
    }
}

on_each_device!(
    a_later_engine_resumes_and_writes_only_what_is_new,
    one_device_and_any_split_resume_from_each_other,
    pages_and_the_state_come_back_wherever_they_lie
);

#[test]
fn damage_is_a_miss_and_is_mended() {
    let (disk, request) = (Disk::new(DeviceChoice::Cpu), prompt(3, 520));
    let (expected, _) = disk.ask(&request);
    let pages: Vec<_> = disk.files(".page").into_keys().collect();
    let (state, bytes) = disk.files(".519.state").pop_first().unwrap();
    let cut = |path: &Path, bytes| File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
    let harms: [&dyn Fn(); 7] = [
        &|| flip(&state, bytes / 2),
        // The position, in the trailer.
        &|| flip(&state, bytes - 8),
        &|| cut(&state, bytes - 1),
        &|| pages.iter().for_each(|page| flip(page, 0)),
        &|| cut(&pages[0], 0),
        &|| fs::remove_file(&pages[1]).unwrap(),
        &|| assert!(fs::copy(&pages[0], &pages[1]).is_ok()),
    ];
    for harm in harms {
        harm();
        assert_eq!(disk.ask(&request), (expected.clone(), 0));
        assert_eq!(disk.ask(&request), (expected.clone(), 519));
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_an_earlier_one() {
    let disk = Disk::new(DeviceChoice::Cpu);
    let (expected, _) = [100, 300].map(|length| disk.ask(&prompt(4, length)))[1].clone();
    flip(disk.files(".page").keys().next().unwrap(), 5);
    assert_eq!(disk.ask(&prompt(4, 300)), (expected, 99));
}

#[test]
fn other_settings_and_other_weights_miss() {
    let (disk, request) = (Disk::new(DeviceChoice::Cpu), prompt(5, 40));
    let cached = |model: &Model, change: fn(&mut EngineOptions)| {
        let mut options = disk.options.clone();
        change(&mut options);
        ask(&Engine::new(model, &options).unwrap(), &request).1
    };
    assert_eq!(cached(&model(), |_| {}), 0);
    assert_eq!(cached(&model(), |options| (options.runner.threads, options.runner.max_chunk) = (2, Some(16))), 39);
    assert_eq!(cached(&model(), |options| options.runner.cache = "int8".parse::<CacheFormat>().unwrap()), 0);
    assert_eq!(cached(&model(), |options| options.runner.hyper = "int8".parse().unwrap()), 0);
    assert_eq!(cached(&model(), |options| options.runner.max_context = Some(1024)), 0);
    assert_eq!(cached(&model(), |options| options.max_picture_pixels = Pixels::MOST), 0);
    assert_eq!(cached(&Model::open_with(fixture(MINI_NEXT), Draft::None).unwrap(), |_| {}), 0);
    assert_eq!(cached(&seeing_mini_next(disk.parent.path()), |_| {}), 0);

    let [main, draft] = ["model.gguf", "draft.gguf"].map(|name| disk.parent.path().join(name));
    let copy = || cached(&Model::open_with(&main, Draft::File(draft.clone())).unwrap(), |_| {});
    fs::copy(fixture(MINI_NEXT), &main).and_then(|_| fs::copy(fixture(MINI_NEXT_DRAFT), &draft)).unwrap();
    assert_eq!(copy(), 39);
    for path in [&main, &draft] {
        flip(path, path.metadata().unwrap().len() / 2);
        assert_eq!([copy(), copy()], [0, 39]);
    }
    // A file that is too large to hash whole. The change lies between the samples.
    File::options().write(true).open(&main).unwrap().set_len(1 << 30).unwrap();
    assert_eq!([copy(), copy()], [0, 39]);
    flip(&main, 1 << 29 | 1 << 20);
    assert_eq!(copy(), if cfg!(unix) { 0 } else { 39 });
}

#[test]
fn pictures_match_by_content() {
    let disk = Disk::new(DeviceChoice::Cpu);
    let model = seeing_mini_next(disk.parent.path());
    let ask = |name| ask(&Engine::new(&model, &disk.options).unwrap(), &request(showing(&[file(name)])));
    let (expected, _) = ask("vision.png");
    let (reply, cached) = ask("vision.png");
    assert!(reply == expected && cached > 70, "{cached}");
    assert_eq!(ask("vision.resized.png").1, 0);
}

#[test]
fn a_request_that_bypasses_the_cache_neither_reads_nor_writes() {
    let (disk, request) = (Disk::new(DeviceChoice::Cpu), prompt(6, 300));
    let reply = cold(&load(&disk.options), &request);
    assert_eq!(disk.bytes(), 0);
    assert_eq!(disk.ask(&request), (reply.clone(), 0));
    let engine = load(&disk.options);
    assert_eq!((cold(&engine, &request), engine.stats().disk_read_bytes), (reply, 0));
}

#[test]
fn the_least_recently_used_give_way_and_other_files_stay() {
    let mut disk = Disk::new(DeviceChoice::Cpu);
    let cached = |disk: &Disk, seed| {
        let (_, cached) = disk.ask(&prompt(seed, 300));
        assert!(disk.bytes() <= disk.options.cache_disk_bytes as u64);
        cached
    };
    cached(&disk, 1);
    let one = disk.bytes() as usize;
    let lookalike = disk.folder().join(format!("{}.page", "AB".repeat(32)));
    let others = [disk.parent.path().join(format!("{}.page", "ab".repeat(32))), disk.folder().join("notes"), lookalike];
    others.iter().for_each(|path| fs::write(path, "").unwrap());

    disk.options.cache_disk_bytes = 2 * one + (32 << 10);
    assert_eq!([2, 1, 3, 1, 3, 2].map(|seed| cached(&disk, seed)), [0, 299, 0, 299, 299, 0]);
    // What could never fit displaces nothing, and a smaller budget holds from the start.
    disk.options.cache_disk_bytes = one + (16 << 10);
    drop(load(&disk.options));
    assert_eq!(disk.bytes(), one as u64);
    assert_eq!([disk.ask(&prompt(4, 520)).1, cached(&disk, 2)], [0, 299]);
    disk.options.cache_disk_bytes = 0;
    assert_eq!([cached(&disk, 2), cached(&disk, 2)], [0, 0]);
    assert!(others.iter().all(|path| path.exists()));
}

#[test]
fn a_long_conversation_keeps_few_states() {
    let disk = Disk::new(DeviceChoice::Cpu);
    let engine = load(&disk.options);
    for turns in [1..7, 7..25] {
        turns.for_each(|turn| drop(ask(&engine, &prompt(7, 10 * turn))));
        wait_until_saved(&engine);
        assert_eq!(disk.files(".state").len(), engine.stats().checkpoints);
    }
    assert!(engine.stats().checkpoints < 12);
}

#[test]
fn two_engines_share_a_folder_and_its_budget() {
    let mut disk = Disk::new(DeviceChoice::Cpu);
    let requests = [1, 2, 3].map(|seed| prompt(seed, 300));
    disk.ask(&requests[0]);
    disk.options.cache_disk_bytes = 2 * disk.bytes() as usize + (32 << 10);
    let plain = engine_without_disk(&disk);
    let expected = requests.each_ref().map(|request| cold(&plain, request));
    let hits = |order: [usize; 4]| {
        let hit = |&index: &usize| {
            let (reply, cached) = disk.ask(&requests[index]);
            assert_eq!(reply, expected[index]);
            cached > 0
        };
        order.into_iter().filter(hit).count()
    };
    let hits = std::thread::scope(|scope| {
        [[0, 1, 2, 1], [0, 2, 1, 0]].map(|order| scope.spawn(move || hits(order))).map(|thread| thread.join().unwrap())
    });
    assert!(hits[0] + hits[1] > 0 && disk.bytes() <= disk.options.cache_disk_bytes as u64);
}

fn engine_without_disk(disk: &Disk) -> Engine {
    load(&EngineOptions { cache_dir: None, ..disk.options.clone() })
}

#[test]
fn requests_wait_their_turn_for_the_disk_and_may_leave() {
    let mut disk = Disk::new(DeviceChoice::Cpu);
    let requests = [1, 2, 3, 1].map(|seed| prompt(seed, 280));
    let first = load(&disk.options);
    let expected = requests.each_ref().map(|request| ask(&first, request).0);
    drop(first);
    for parallel in [1, 4] {
        disk.options.parallel = parallel;
        let engine = load(&disk.options);
        drop(engine.submit(requests[2].clone()).unwrap());
        std::thread::scope(|scope| {
            for (request, expected) in requests.iter().zip(&expected) {
                scope.spawn(|| assert_eq!(ask(&engine, request), (expected.clone(), 279)));
            }
        });
    }
}

#[test]
fn a_folder_that_is_locked_unwritable_or_gone_holds_up_no_request() {
    let (disk, request) = (Disk::new(DeviceChoice::Cpu), prompt(8, 40));
    let engine = load(&disk.options);
    let lock = File::open(disk.folder().join("strata.lock")).unwrap();
    lock.lock().unwrap();
    let (expected, _) = ask(&engine, &request);
    assert_eq!(cold(&load(&disk.options), &request), expected);
    fs::create_dir(disk.folder().join("strata.unfinished")).unwrap();
    drop(lock);
    wait_until_saved(&engine);
    assert_eq!((ask(&engine, &request), engine.stats().disk_written_bytes), ((expected.clone(), 39), 0));

    fs::remove_dir_all(disk.folder()).unwrap();
    ask(&engine, &request);
    drop(engine);
    assert_eq!(disk.ask(&request), (expected, 39));
}

#[test]
fn options_that_cannot_be_obeyed_are_refused() {
    let disk = Disk::new(DeviceChoice::Cpu);
    let refusal = |options| Engine::new(&model(), &options).err().unwrap();
    assert!(matches!(
        refusal(EngineOptions { cache_bytes: 0, ..disk.options.clone() }),
        Error::CacheRamTooSmall { .. }
    ));
    let cache_dir = Some(fixture(MINI_NEXT));
    assert!(matches!(refusal(EngineOptions { cache_dir, ..disk.options.clone() }), Error::CacheFolder { .. }));
}

#[test]
#[cfg(unix)]
fn the_files_are_for_the_user_alone() {
    use std::os::unix::fs::PermissionsExt;
    let disk = Disk::new(DeviceChoice::Cpu);
    disk.ask(&prompt(9, 260));
    let paths: Vec<_> = disk.files("").into_keys().chain([disk.folder()]).collect();
    assert_eq!(paths.len(), 4);
    assert!(paths.iter().all(|path| path.metadata().unwrap().permissions().mode() & 0o077 == 0));
}
