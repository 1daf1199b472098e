//! Who computes a layer's experts, and that they have the same bits wherever that is.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use half::f16;
use strata_kernels::host_experts::{Blob, BlobSource, HostExperts, HostLayer};
use strata_kernels::matmul::{ExpertShape, InstructionSet};
use strata_kernels::ops::{
    CACHED, Experts, HOST_WAIT_NANOSECONDS, MissTimes, NO_OWNER, NOT_FOR_HOST, Place, Route, RowKind, SLOT_UNIT,
    TierPlan, Tiers, Totals, Vacancy, VacancyQueue, WAY_CACHED, WAY_HOST, WAY_IN_PLACE,
};
use strata_kernels::{Buffer, Format};

use super::case::{Case, Sizes};
use crate::kit::{Rig, assert_same};
use crate::weights::Weights;

crate::on_both_devices!(
    fetches_take_the_vacancies_that_the_layer_does_not_need,
    misses_are_shared_by_the_rates,
    every_tier_gives_the_same_bits,
    a_prompt_takes_in_what_the_host_has_computed,
    the_wait_for_the_host_ends_only_without_progress,
);

const SIZES: Sizes = Sizes { width: 224, hidden: 96, count: 12, active: 4, rows: 150 };
/// The experts of the layer before the one that is tested.
const FIRST: usize = 3;
const ALL_PINNED: Range<usize> = 0..SIZES.count;

/// A layer whose experts are in host memory, and threads that compute them.
struct Tiered<'a> {
    rig: &'a Rig,
    case: Case,
    shape: ExpertShape,
    blobs: Vec<Blob>,
    pinned: Buffer,
    host: HostExperts,
}

/// Takes so long to give each blob.
struct SlowSource(Vec<Blob>, Duration);

impl BlobSource for SlowSource {
    fn blob(&self, _: usize, expert: usize) -> Blob {
        std::thread::sleep(self.1);
        self.0[expert].clone()
    }
}

fn times(fetch: u32, host: u32) -> MissTimes {
    MissTimes { fetch, host, host_row: host / 4 }
}

impl<'a> Tiered<'a> {
    fn new(rig: &'a Rig, threads: usize, delay: Duration) -> Self {
        let case = Case::random(rig, [Format::Q4_1, Format::IQ4_NL, Format::Q8_0, Format::Q8_0], SIZES);
        let blobs = case.experts.iter().map(|expert| expert.iter().flat_map(|weights| weights.packed()).collect());
        let blobs: Vec<Vec<u8>> = blobs.collect();
        let pinned = rig.device.allocate_host(blobs.concat().len()).unwrap();
        pinned.write(0, &blobs.concat()).unwrap();
        let blobs: Vec<_> = blobs.into_iter().map(|blob| Arc::new(blob) as Blob).collect();
        let shape = ExpertShape::from(&case.operation(rig, RowKind::Generated, 0..1));
        let layer = HostLayer { shape, count: SIZES.count, active: SIZES.active };
        let host = HostExperts::start(&rig.device, vec![layer], Arc::new(SlowSource(blobs.clone(), delay)), threads);
        Self { rig, case, shape, blobs, pinned, host: host.unwrap() }
    }

    fn quick(rig: &'a Rig) -> Self {
        Self::new(rig, 2, Duration::ZERO)
    }

    fn slot_entry(&self, slot: usize) -> u32 {
        CACHED + slot as u32 * (self.pinned.bytes() / SIZES.count).div_ceil(SLOT_UNIT as usize) as u32
    }

    /// An empty cache with no vacancies yet.
    fn cache(&self, pinned: Range<usize>, times: MissTimes) -> Place {
        let (rig, blob_bytes) = (self.rig, self.pinned.bytes() / SIZES.count);
        let source =
            |expert| self.pinned.range::<u8>(expert * blob_bytes, 0).addr() * usize::from(pinned.contains(&expert));
        let sources: Vec<_> = [0; FIRST].into_iter().chain(ALL_PINNED.map(source)).collect();
        let collected = rig.poisoned_activations(SIZES.rows * SIZES.active * SIZES.width);
        Place {
            count: SIZES.count as u32,
            width: SIZES.width as u32,
            blob_bytes: blob_bytes as u32,
            first: FIRST as u32,
            entries: rig.zeroed(FIRST + SIZES.count),
            sources: rig.upload(&sources).cast(),
            slots: rig.poisoned(SIZES.count * blob_bytes.next_multiple_of(SLOT_UNIT as usize)),
            times: rig.upload(&[times]),
            tiers: Tiers { plan: rig.upload(&[TierPlan::default()]), collected, ..self.host.tiers() },
            ..Place::default()
        }
    }

    /// The cache for a window that is offered these slots.
    fn offer(&self, cache: Place, slots: impl IntoIterator<Item = usize>) -> Place {
        let (rig, entries) = (self.rig, self.rig.read(cache.entries, FIRST + SIZES.count));
        let vacancy = |slot| {
            let owner = entries.iter().position(|&entry| entry == self.slot_entry(slot));
            Vacancy { entry: self.slot_entry(slot), owner: owner.map_or(NO_OWNER, |owner| owner as u32) }
        };
        let vacancies: Vec<_> = slots.into_iter().map(vacancy).collect();
        let [totals, host_totals] = [(); 2].map(|()| rig.upload(&[Totals::default()]));
        let queue = rig.upload(&[VacancyQueue { next: 0, end: vacancies.len() as u32 }]);
        let journal = rig.zeroed::<u64>(SIZES.count).cast();
        Place { vacancies: rig.upload(&vacancies), queue, totals, host_totals, journal, ..cache }
    }

    /// Places rows that choose these experts. Gives each expert's rows and way, after checking the blobs on the device.
    fn place(&self, cache: Place, rows: &[&[usize]]) -> Vec<(usize, u16, u16)> {
        let rig = self.rig;
        let logits = rows.iter().flat_map(|row| ALL_PINNED.map(|expert| f32::from(row.contains(&expert))));
        let (logits, input) =
            (rig.upload(&logits.collect::<Vec<_>>()), rig.activations(&vec![0.5; rows.len() * SIZES.width]));
        let _awake = self.host.wake();
        rig.run(&[Place { rows: rows.len() as u32, active: rows[0].len() as u32, logits, input, ..cache }.into()]);
        // Nothing else waits for the answer here, and no request may come before it.
        // SAFETY: the mailbox is host memory, and these words are only read.
        while unsafe { (&raw const (*cache.tiers.mailbox).answer).read_volatile() != (*cache.tiers.mailbox).request } {
            std::thread::yield_now();
        }
        let served =
            rig.read(cache.journal.cast::<[u16; 4]>(), rig.read(cache.host_totals.cast::<u64>(), 1)[0] as usize);
        let mut served: Vec<_> =
            served.iter().map(|&[expert, _, rows, way]| (expert as usize - FIRST, rows, way)).collect();
        served.sort_unstable();
        let table =
            rig.read(cache.tiers.plan.wrapping_byte_add(offset_of!(TierPlan, blobs)).cast::<usize>(), SIZES.count);
        for &(expert, _, way) in &served {
            let blob = (*self.blobs[expert]).as_ref();
            match way {
                WAY_HOST => assert_eq!(table[expert], 0),
                WAY_IN_PLACE => assert_eq!(table[expert], self.pinned.range::<u8>(expert * blob.len(), 0).addr()),
                _ => assert!(rig.read(std::ptr::without_provenance::<u8>(table[expert]), blob.len()) == blob),
            }
        }
        served
    }

    fn run(&self, mut cache: Place, rows: Range<usize>) -> Vec<f32> {
        let blobs = cache.tiers.plan.wrapping_byte_add(offset_of!(TierPlan, blobs)).cast();
        // Both ways of fetching, and the deferred one with several tiles of rows too.
        cache.tiers.defers_fetches = (rows.len() % 2 == 1).into();
        let op = Experts { blobs, tiers: cache.tiers, ..self.case.operation(self.rig, RowKind::Generated, rows) };
        let (Experts { rows, input, logits, active, .. }, _awake) = (op, self.host.wake());
        self.rig.run(&[Place { rows, input, logits, active, ..cache }.into(), op.into()]);
        self.rig.read(op.residual.streams, rows as usize * 4 * SIZES.width)
    }
}

fn fetches_take_the_vacancies_that_the_layer_does_not_need(rig: &Rig) {
    let tiered = Tiered::quick(rig);
    let cache = tiered.cache(ALL_PINNED, times(1, 0));
    let place = |slots: &[usize], rows| tiered.place(tiered.offer(cache, slots.iter().copied()), rows);
    assert_eq!(place(&[0, 1, 2], &[&[7, 8]]), [(7, 1, 0), (8, 1, 1)]);
    // Slot 0 is passed over, and the expert that both rows want comes first.
    let served = place(&[0, 1, 2], &[&[7, 9], &[9, 3], &[7, 5]]);
    assert_eq!(served, [(3, 1, 2), (5, 1, WAY_IN_PLACE), (7, 2, WAY_CACHED), (9, 2, 1)]);
    assert_eq!(place(&[], &[&[3, 8, 9]]), [(3, 1, WAY_CACHED), (8, 1, WAY_IN_PLACE), (9, 1, WAY_CACHED)]);
}

fn misses_are_shared_by_the_rates(rig: &Rig) {
    let on_host = |pinned, times, rows: &[&[usize]]| {
        let tiered = Tiered::quick(rig);
        let served = tiered.place(tiered.offer(tiered.cache(pinned, times), 0..9), rows);
        served.iter().filter(|served| served.2 == WAY_HOST).map(|served| served.0).collect::<Vec<_>>()
    };
    let eight: &[&[usize]] = &[&[0, 1, 2, 3], &[4, 5, 6, 7]];
    for (fetch, host, count) in [(40_000, 40_000, 4), (120_000, 40_000, 6), (40_000, 400_000, 0), (0, 1, 8), (1, 0, 0)]
    {
        assert_eq!(on_host(ALL_PINNED, times(fetch, host), eight).len(), count, "{fetch}, {host}");
    }
    assert_eq!(on_host(2..12, times(1, 0), eight), [0, 1], "only the host reaches what is not pinned");
    assert_eq!(on_host(2..12, times(40_000, 40_000), eight), [0, 1, 6, 7]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_follows_the_reference() {
    let rigs = [Rig::cpu(), Rig::cuda()];
    let tiered = rigs.each_ref().map(Tiered::quick);
    let caches = tiered.each_ref().map(|tiered| tiered.cache(1..11, times(50_000, 30_000)));
    let mut random = fastrand::Rng::with_seed(5);
    for window in 0..60 {
        let rows: Vec<_> = (0..random.usize(1..4)).map(|_| random.choose_multiple(ALL_PINNED, 4)).collect();
        let (rows, slots) =
            (rows.iter().map(Vec::as_slice).collect::<Vec<_>>(), random.choose_multiple(0..6, window % 5));
        let [reference, cuda] =
            [0, 1].map(|side| tiered[side].place(tiered[side].offer(caches[side], slots.clone()), &rows));
        assert_eq!(cuda, reference, "window {window}");
    }
}

fn every_tier_gives_the_same_bits(rig: &Rig) {
    for (slots, pinned, times) in [(0, 0..0, times(1, 1)), (1, ALL_PINNED, times(1, 0)), (5, 2..12, times(4000, 1000))]
    {
        let tiered = Tiered::quick(rig);
        let cache = tiered.cache(pinned, times);
        for rows in [0..1, 1..20, 20..24, 24..31, 22..150] {
            let (what, expected) =
                (format!("{slots} slots, {rows:?}"), tiered.case.run(rig, RowKind::Generated, rows.clone()));
            assert_same(&tiered.run(tiered.offer(cache, 0..slots), rows), &expected, &what);
        }
        tiered.host.check().unwrap();
    }
}

fn a_prompt_takes_in_what_the_host_has_computed(rig: &Rig) {
    let (tiered, Sizes { width, active, .. }) = (Tiered::quick(rig), SIZES);
    for rows in [9, SIZES.rows] {
        let mut op = tiered.case.operation(rig, RowKind::Prompt, 0..rows);
        let (choices, host_inputs) = (rig.zeroed::<u16>(rows * active), rig.zeroed::<u16>(rows * width));
        let Experts { logits, count, input, .. } = op;
        let (active32, width32) = (active as u32, width as u32);
        let route = Route {
            rows: op.rows,
            logits,
            count,
            active: active32,
            choices,
            input,
            width: width32,
            ..Route::default()
        };
        rig.run(&[Route { host_inputs: host_inputs.cast(), ..route }.into()]);
        let (choices, inputs) = (rig.read(choices, rows * active), rig.read(host_inputs.cast::<f16>(), rows * width));

        let (mut blobs, mut outputs) = (rig.read(op.blobs.cast::<usize>(), SIZES.count), Vec::new());
        let mut places = vec![NOT_FOR_HOST; choices.len()];
        for (pair, &expert) in choices.iter().enumerate().rev().filter(|(_, expert)| expert.is_multiple_of(3)) {
            (places[pair], blobs[usize::from(expert)]) = ((outputs.len() / width) as u16, 0);
            let (blob, input) = (&tiered.blobs[usize::from(expert)], &inputs[pair / active * width..][..width]);
            outputs.extend(tiered.shape.run(InstructionSet::best(), (**blob).as_ref(), input));
        }
        op.blobs = rig.upload(&blobs).cast();
        op.tiers = Tiers { host_outputs: rig.upload(&outputs).cast(), host_places: rig.upload(&places), ..op.tiers };
        rig.run(&[op.into()]);
        let expected = tiered.case.run(rig, RowKind::Prompt, 0..rows);
        assert_same(&rig.read(op.residual.streams, rows * 4 * width), &expected, &format!("{rows} rows"));
    }
}

fn the_wait_for_the_host_ends_only_without_progress(rig: &Rig) {
    // A row's four experts take longer in all than the host may be silent.
    let mut tiered = Tiered::new(rig, 1, Duration::from_nanos(HOST_WAIT_NANOSECONDS / 3));
    let cache = tiered.cache(0..0, times(0, 1));
    let expected = tiered.case.run(rig, RowKind::Generated, 0..1);
    assert_same(&tiered.run(tiered.offer(cache, []), 0..1), &expected, "from a slow disk");
    tiered.host.check().unwrap();
    tiered.host.stop();
    tiered.run(tiered.offer(cache, []), 0..1);
    assert!(tiered.host.check().unwrap_err().to_string().contains("did not answer"));
}

#[test]
fn a_panicking_worker_is_reported_and_replaced() {
    let rig = Rig::cpu();
    let mut tiered = Tiered::quick(&rig);
    // SAFETY: nothing else asks these threads for anything.
    let mut ask = |experts: &[u16]| unsafe { tiered.host.time(0, 1, experts) };
    ask(&[1, 2]).unwrap();
    assert!(ask(&[1, 999]).unwrap_err().to_string().contains("have panicked"));
    assert!(tiered.host.check().is_err());
    // SAFETY: as above.
    unsafe {
        tiered.host.restart();
        tiered.host.time(0, 1, &[1, 2]).unwrap();
    }
    tiered.host.check().unwrap();
}

/// Six threads on few cores are paused often, and so take over each other's tasks.
#[test]
fn the_hosts_threads_give_each_request_its_own_outputs() {
    for (mailboxes, threads) in [(1, 6), (3, 6), (2, 0)] {
        let rig = Rig::cpu();
        let formats = [Format::Q4_K, Format::Q8_0, Format::Q5_0, Format::Q8_0];
        let start = |_| {
            let case = Case::random(&rig, formats, Sizes { width: 512, ..SIZES });
            let blob = |expert: &[Weights; 3]| Arc::new(expert.each_ref().map(Weights::packed).concat()) as Blob;
            let blobs: Vec<_> = case.experts.iter().map(blob).collect();
            let shape = ExpertShape::from(&case.operation(&rig, RowKind::Generated, 0..1));
            let (layer, source) =
                (HostLayer { shape, count: 12, active: 4 }, SlowSource(blobs.clone(), Duration::ZERO));
            let mut host = HostExperts::start(&rig.device, vec![layer], Arc::new(source), threads).unwrap();
            // SAFETY: nothing else asks for experts.
            unsafe { host.choose_threads(0, &[0, 1, 2, 3, 4, 5, 6, 7]) }.unwrap();
            assert!(if threads == 0 { host.threads() >= 2 } else { host.threads() == threads });
            (host, shape, blobs, rig.random(300 * 512, 1.0))
        };
        let mut all: Vec<_> = (0..mailboxes).map(start).collect();
        HostExperts::share_threads(&mut all.iter_mut().map(|(host, ..)| host).collect::<Vec<_>>()).unwrap();
        std::thread::scope(|scope| {
            for (place, (mut host, shape, blobs, inputs)) in all.into_iter().enumerate() {
                // The later mailboxes are dropped while the first is still in use.
                scope.spawn(move || ask_and_check(&mut host, shape, &blobs, &inputs[place * 100 * 512..]));
            }
        });
    }
}

/// Makes a request for each row of `inputs`.
fn ask_and_check(host: &mut HostExperts, shape: ExpertShape, blobs: &[Blob], inputs: &[f32]) {
    let tiers = host.tiers();
    for (request, input) in (0_u16..).zip(inputs.chunks(512)) {
        let input: Vec<_> = input.iter().copied().map(f16::from_f32).collect();
        let experts = [request % 12, NOT_FOR_HOST, (request + 1) % 12, (request + 5) % 12];
        // SAFETY: nothing else asks for experts. Between requests the inputs and outputs are the asker's, and a late
        // thread reads the inputs only as atomic words.
        let outputs = unsafe {
            for (place, four) in input.as_chunks::<4>().0.iter().enumerate() {
                let word = std::sync::atomic::AtomicU64::from_ptr(tiers.host_inputs.cast::<u64>().add(place));
                word.store(bytemuck::cast(*four), std::sync::atomic::Ordering::Relaxed);
            }
            host.time(0, 1, &experts).unwrap();
            std::slice::from_raw_parts(tiers.host_outputs.cast::<f16>(), 4 * 512)
        };
        for (output, expert) in outputs.chunks(512).zip(experts).filter(|&(_, expert)| expert != NOT_FOR_HOST) {
            let blob = (*blobs[usize::from(expert)]).as_ref();
            assert_eq!(output, shape.run(InstructionSet::best(), blob, &input), "request {request}, expert {expert}");
        }
    }
}
