//! The expert cache's policy, and experts that give the same bits wherever they are computed.

use half::f16;
use strata_kernels::host_experts::{HostExperts, HostLayer};
use strata_kernels::matmul::{ExpertShape, InstructionSet};
use strata_kernels::ops::{Experts, NOT_FOR_HOST, Place, RowKind, TierPlan, Tiers};
use strata_kernels::{Buffer, Format};

use super::case::{Case, Sizes};
use crate::kit::{Rig, assert_same};
use crate::weights::Weights;

crate::on_both_devices!(
    the_least_recently_used_slot_is_replaced,
    frequent_use_outweighs_recent_use_for_a_while,
    misses_are_shared_by_the_rates,
    a_slow_link_still_learns
);

const COUNT: usize = 40;
const BLOB_WORDS: usize = 1200;

/// A cache of blobs that hold their expert's number, with a host that is never awake.
struct Cache<'a> {
    rig: &'a Rig,
    op: Place,
    _host: HostExperts,
}

/// A `Place` with no rows yet, for `count` blobs at `host_blobs`.
fn empty_cache(
    rig: &Rig,
    host_blobs: *const u8,
    blob_bytes: usize,
    count: usize,
    slots: usize,
    host: &HostExperts,
) -> Place {
    let plan = rig.upload(&[TierPlan { slot_count: slots as u32, ..TierPlan::default() }]);
    Place {
        count: count as u32,
        host_blobs,
        blob_bytes: blob_bytes as u32,
        slots: rig.poisoned(2 * slots * blob_bytes),
        slot_stride: 2 * blob_bytes,
        owners: rig.zeroed(3 * slots + 1),
        owner_stride: 3,
        uses: rig.zeroed(count + 1),
        overflow: rig.poisoned(2 * blob_bytes),
        overflow_count: 2,
        tiers: Tiers { plan, ..host.tiers() },
        ..Place::default()
    }
}

impl<'a> Cache<'a> {
    fn new(rig: &'a Rig, slots: usize, fetch_time: u32, host_time: u32) -> Self {
        let matrix = Weights::random(rig, Format::F16, 8, 8).append_to(&mut Vec::new());
        let shape = ExpertShape { width: 8, hidden: 8, gate: matrix, up: matrix, down: matrix };
        let layer = HostLayer { shape, count: COUNT, active: 16, blobs: std::ptr::null(), blob_bytes: 0 };
        // SAFETY: the layer's blobs are empty, and the threads are never woken.
        let host = unsafe { HostExperts::start(&rig.device, vec![layer], 1) }.unwrap();
        let host_blobs = rig.upload(&(0..COUNT as u32).flat_map(|expert| [expert; BLOB_WORDS]).collect::<Vec<_>>());
        let op = empty_cache(rig, host_blobs.cast(), 4 * BLOB_WORDS, COUNT, slots, &host);
        Self { rig, op: Place { fetch_time, host_time, ..op }, _host: host }
    }

    /// Runs a window whose rows choose these experts. Gives those left to the host, after checking all others' blobs.
    fn window(&self, rows: &[&[usize]]) -> Vec<usize> {
        let logits = rows.iter().flat_map(|row| (0..COUNT).map(|expert| f32::from(row.contains(&expert))));
        let logits = self.rig.upload(&logits.collect::<Vec<_>>());
        self.rig.run(&[Place { rows: rows.len() as u32, active: rows[0].len() as u32, logits, ..self.op }.into()]);
        let table = self.op.tiers.plan.wrapping_byte_add(std::mem::offset_of!(TierPlan, blobs));
        let blobs = self.rig.read(table.cast::<usize>(), COUNT);
        let chosen = (0..COUNT).filter(|expert| rows.iter().any(|row| row.contains(expert)));
        let (on_host, on_gpu): (Vec<_>, Vec<_>) = chosen.partition(|&expert| blobs[expert] == 0);
        for expert in on_gpu {
            let blob = self.rig.read(std::ptr::without_provenance::<u32>(blobs[expert]), BLOB_WORDS);
            assert_eq!(blob, [expert as u32; BLOB_WORDS]);
        }
        on_host
    }

    /// The expert in each of the first slots.
    fn contents(&self, slots: usize) -> Vec<Option<u32>> {
        self.rig.read(self.op.owners, 3 * slots).iter().step_by(3).map(|owner| owner.checked_sub(1)).collect()
    }

    /// Uses found in the cache, fetched, and left to the host.
    fn counts(&self) -> Vec<u64> {
        self.rig.read(self.op.tiers.plan.wrapping_byte_add(std::mem::offset_of!(TierPlan, counts)).cast(), 3)
    }
}

fn the_least_recently_used_slot_is_replaced(rig: &Rig) {
    let cache = Cache::new(rig, 3, 1, 0);
    cache.window(&[&[7, 8]]);
    assert_eq!(cache.contents(3), [Some(7), Some(8), None]);
    cache.window(&[&[7, 9]]);
    cache.window(&[&[7, 3]]);
    assert_eq!(cache.contents(3), [Some(7), Some(3), Some(9)]);
    // More than slots and overflow hold. What is in use stays, and the expert that both rows want gets in.
    assert_eq!(cache.window(&[&[9, 3, 20, 21], &[21, 22, 23, 24]]), []);
    assert_eq!(cache.contents(3), [Some(21), Some(3), Some(9)]);
    assert_eq!(cache.counts(), [4, 9, 0]);
}

fn frequent_use_outweighs_recent_use_for_a_while(rig: &Rig) {
    let cache = Cache::new(rig, 2, 1, 0);
    for expert in [7, 7, 7, 7, 8, 9] {
        cache.window(&[&[expert]]);
    }
    assert_eq!(cache.contents(2), [Some(7), Some(9)]);
    // Each of these comes once in 30 windows, and is at last in more demand than 7.
    for window in 0..90 {
        cache.window(&[&[10 + window % 30]]);
    }
    assert!(!cache.contents(2).contains(&Some(7)));
}

fn misses_are_shared_by_the_rates(rig: &Rig) {
    let eight: &[&[usize]] = &[&[0, 1, 2, 3, 4, 5, 6, 7]];
    for (fetch_time, host_time, on_host) in [(40_000, 40_000, 4), (120_000, 40_000, 6), (40_000, 400_000, 0), (0, 1, 8)]
    {
        assert_eq!(Cache::new(rig, 9, fetch_time, host_time).window(eight).len(), on_host, "{fetch_time}, {host_time}");
    }
    assert_eq!(Cache::new(rig, 9, 40_000, 40_000).window(&[&[5]]), [], "a lone miss is fetched if that is as quick");
}

fn a_slow_link_still_learns(rig: &Rig) {
    let cache = Cache::new(rig, 4, 120_000, 40_000);
    let on_host: Vec<_> = (0..8).map(|_| cache.window(&[&[5]]).len()).collect();
    assert_eq!(on_host, [1, 1, 1, 1, 1, 1, 0, 0]);
    assert_eq!(cache.counts(), [1, 1, 6]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_follows_the_reference_policy() {
    let rigs = [Rig::cpu(), Rig::cuda()];
    let [reference, cuda] = rigs.each_ref().map(|rig| Cache::new(rig, 11, 50_000, 30_000));
    let mut random = fastrand::Rng::with_seed(5);
    for window in 0..120 {
        let rows: Vec<_> = (0..random.usize(1..20)).map(|_| random.choose_multiple(0..10 + window / 4, 3)).collect();
        let rows: Vec<_> = rows.iter().take(if window % 5 == 0 { 20 } else { 2 }).map(Vec::as_slice).collect();
        assert_eq!(cuda.window(&rows), reference.window(&rows), "window {window}");
        assert_eq!(cuda.contents(11), reference.contents(11), "window {window}");
    }
    assert_eq!(cuda.counts(), reference.counts());
}

/// A layer whose experts are in host memory, and threads that compute them.
struct Tiered {
    case: Case,
    host: HostExperts,
    host_blobs: Buffer,
}

const SIZES: Sizes = Sizes { width: 224, hidden: 96, count: 12, active: 4, rows: 150 };

impl Tiered {
    fn new(rig: &Rig) -> Self {
        let case = Case::random(rig, [Format::Q4_1, Format::IQ4_NL, Format::Q8_0, Format::Q8_0], SIZES);
        let blobs: Vec<_> = case.experts.iter().flatten().flat_map(|weights| weights.packed()).collect();
        let shape = ExpertShape::from(&case.operation(rig, RowKind::Generated, 0..1));
        let host_blobs = rig.device.allocate_host(blobs.len()).unwrap();
        host_blobs.write(0, &blobs).unwrap();
        let (count, active) = (SIZES.count, SIZES.active);
        let layer = HostLayer { shape, count, active, blobs: host_blobs.pointer(), blob_bytes: blobs.len() / count };
        // SAFETY: the threads end before the blobs.
        Self { case, host: unsafe { HostExperts::start(&rig.device, vec![layer], 3) }.unwrap(), host_blobs }
    }

    fn cache(&self, rig: &Rig, slots: usize, [fetch_time, host_time]: [u32; 2]) -> Place {
        let place = empty_cache(
            rig,
            self.host_blobs.pointer(),
            self.host_blobs.bytes() / SIZES.count,
            SIZES.count,
            slots,
            &self.host,
        );
        let collected = rig.poisoned_activations(SIZES.rows * SIZES.active * SIZES.width);
        Place { fetch_time, host_time, tiers: Tiers { collected, ..place.tiers }, ..place }
    }

    fn run(&self, rig: &Rig, mut cache: Place, kind: RowKind, rows: std::ops::Range<usize>) -> Vec<f32> {
        let blobs = cache.tiers.plan.wrapping_byte_add(std::mem::offset_of!(TierPlan, blobs)).cast();
        // Both ways of fetching, and the deferred one with several tiles of rows too.
        cache.tiers.defers_fetches = (kind == RowKind::Generated && rows.len() % 2 == 1).into();
        let op = Experts { blobs, tiers: cache.tiers, ..self.case.operation(rig, kind, rows) };
        let Experts { rows, input, logits, active, width, .. } = op;
        rig.run(&[Place { rows, input, logits, active, width, ..cache }.into(), op.into()]);
        rig.read(op.residual.streams, rows as usize * 4 * SIZES.width)
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_gives_the_same_bits_from_every_tier() {
    let rig = Rig::cuda();
    let tiered = Tiered::new(&rig);
    let _awake = tiered.host.wake();
    for (slots, times) in [(0, [0, 1]), (1, [1, 0]), (5, [40_000, 10_000])] {
        let cache = tiered.cache(&rig, slots, times);
        for (kind, rows) in [0..1, 1..20, 20..24, 24..31]
            .map(|rows| (RowKind::Generated, rows))
            .into_iter()
            .chain([(RowKind::Prompt, 0..150)])
        {
            let what = format!("{slots} slots, times {times:?}, {kind:?} rows {rows:?}");
            assert_same(&tiered.run(&rig, cache, kind, rows.clone()), &tiered.case.run(&rig, kind, rows), &what);
        }
    }
    tiered.host.check().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_gives_up_on_a_host_that_does_not_answer() {
    let rig = Rig::cuda();
    let (tiered, deaf) = (Tiered::new(&rig), Tiered::new(&rig));
    let mut cache = tiered.cache(&rig, 0, [0, 1]);
    // A mailbox whose threads have stopped for good.
    let mut stopped = deaf.host;
    // SAFETY: nothing else asks these threads for anything.
    unsafe { stopped.time(0, &[999]) }.unwrap_err();
    cache.tiers.mailbox = stopped.tiers().mailbox;
    tiered.run(&rig, cache, RowKind::Generated, 0..1);
    // SAFETY: the mailbox is host memory, and the work has ended.
    assert_eq!(unsafe { (*cache.tiers.mailbox).timed_out }, 1);
}

#[test]
fn a_panicking_worker_is_reported_and_replaced() {
    let mut tiered = Tiered::new(&Rig::cpu());
    // SAFETY: nothing else asks these threads for anything.
    let mut ask = |experts: &[u16]| unsafe { tiered.host.time(0, experts) };
    ask(&[1, 2]).unwrap();
    assert!(ask(&[1, 999]).unwrap_err().to_string().contains("have panicked"));
    assert!(tiered.host.check().is_err());
    // SAFETY: as above.
    unsafe { tiered.host.restart().and_then(|()| tiered.host.time(0, &[1, 2])) }.unwrap();
    tiered.host.check().unwrap();
}

/// Six threads on few cores are paused often, and so take over each other's tasks.
#[test]
fn the_hosts_threads_give_each_request_its_own_outputs() {
    let rig = Rig::cpu();
    let case =
        Case::random(&rig, [Format::Q4_K, Format::Q8_0, Format::Q5_0, Format::Q8_0], Sizes { width: 512, ..SIZES });
    let blobs: Vec<_> = case.experts.iter().flatten().flat_map(|weights| weights.packed()).collect();
    let (shape, blob_bytes) = (ExpertShape::from(&case.operation(&rig, RowKind::Generated, 0..1)), blobs.len() / 12);
    let layer = HostLayer { shape, count: 12, active: 4, blobs: blobs.as_ptr(), blob_bytes };
    // SAFETY: the threads end before the blobs do.
    let mut host = unsafe { HostExperts::start(&rig.device, vec![layer], 6) }.unwrap();
    let tiers = host.tiers();
    for request in 0..300_u16 {
        let input: Vec<_> = rig.random(512, 1.0).into_iter().map(f16::from_f32).collect();
        let experts = [request % 12, NOT_FOR_HOST, (request + 1) % 12, (request + 5) % 12];
        // SAFETY: nothing else asks for experts. Between requests the inputs and outputs are the asker's, and a late
        // thread reads the inputs only as atomic words.
        let outputs = unsafe {
            for (place, four) in input.as_chunks::<4>().0.iter().enumerate() {
                let word = std::sync::atomic::AtomicU64::from_ptr(tiers.host_inputs.cast::<u64>().add(place));
                word.store(bytemuck::cast(*four), std::sync::atomic::Ordering::Relaxed);
            }
            host.time(0, &experts).unwrap();
            std::slice::from_raw_parts(tiers.host_outputs.cast::<f16>(), 4 * 512)
        };
        for (output, expert) in outputs.chunks(512).zip(experts).filter(|&(_, expert)| expert != NOT_FOR_HOST) {
            let blob = &blobs[usize::from(expert) * blob_bytes..];
            assert_eq!(output, shape.run(InstructionSet::best(), blob, &input), "request {request}, expert {expert}");
        }
    }
}
