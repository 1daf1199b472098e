//! The scheduler and the prefix cache, on a stand-in for the device.

mod chunks;
mod mock;

use mock::{Mock, PAGE, Step, VOCABULARY, reply};

use super::*;
use crate::drafting::Drafter;
use crate::prompt::Gallery;
use crate::runner::Sampling;

const LIMITS: Limits = Limits {
    window_rows: 128,
    context: 4096,
    parallel: 8,
    chunk: 512,
    chunk_cost: 16,
    drafts: 7,
    has_draft_layer: true,
    cache_bytes: 1000,
    token_bytes: 0,
    least_parked: 64,
    resident_checkpoints: usize::MAX,
};
const AMPLE: usize = 100_000;

fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..VOCABULARY)).collect()
}

fn prompt(tokens: &[u32], boundaries: &[usize]) -> Prompt {
    Prompt { tokens: tokens.to_vec(), boundaries: boundaries.to_vec(), ..Prompt::default() }
}

struct Client {
    expected: Vec<u32>,
    updates: flume::Receiver<Update>,
}

impl Client {
    /// Checks the whole reply, and returns how much of the prompt was cached.
    fn check(self) -> usize {
        let (mut tokens, mut cached, mut ended) = (Vec::new(), 0, false);
        for update in self.updates.try_iter() {
            match update {
                Update::Reading(progress, _) => cached = progress.cached,
                Update::Tokens(more) => {
                    ended = more.end.is_some();
                    tokens.extend(more.tokens);
                }
                Update::Failed(error) => panic!("{error}"),
                Update::PromptLogprobs(_) => panic!("none were asked for"),
            }
        }
        assert_eq!(tokens, self.expected);
        assert!(ended);
        cached
    }
}

fn job(prompt: Prompt, max_tokens: usize) -> (Job, Client) {
    let (sender, updates) = flume::unbounded();
    let client = Client { expected: reply(&prompt.tokens, max_tokens), updates };
    let job = Job {
        drafter: Drafter::new(&prompt.tokens, true),
        prompt: Arc::new(prompt),
        max_tokens,
        sampling: Sampling::default(),
        stop_tokens: Vec::new(),
        constraint: None,
        prompt_logprobs: None,
        prefix_cache: true,
        updates: sender,
    };
    (job, client)
}

impl<'a> Scheduler<'a, Mock> {
    fn on(mock: &'a mut Mock, limits: Limits) -> Self {
        Self::new(mock, limits, SharedStats::default())
    }

    fn stats(&self) -> Stats {
        self.published.get()
    }

    fn ask(&mut self, prompt: Prompt, max_tokens: usize) -> Client {
        let (job, client) = job(prompt, max_tokens);
        self.add(job);
        client
    }

    fn take_steps(&mut self, count: usize) {
        (0..count).for_each(|_| assert!(self.step().unwrap()));
    }

    fn drain(&mut self) {
        assert!((0..100_000).any(|_| !self.step().unwrap()), "the scheduler never came to rest");
    }

    /// Serves one request alone, and returns how much of its prompt was cached.
    fn serve(&mut self, tokens: &[u32], boundaries: &[usize]) -> usize {
        let client = self.ask(prompt(tokens, boundaries), 5);
        self.drain();
        client.check()
    }

    /// The lengths of the chunks read since the last call.
    fn reads(&mut self) -> Vec<usize> {
        let steps = self.backend.steps.drain(..);
        steps.filter_map(|step| if let Step::Read(tokens) = step { Some(tokens) } else { None }).collect()
    }
}

#[test]
fn a_lone_request_reads_whole_chunks_and_then_drafts() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let client = scheduler.ask(prompt(&text(1, 1201), &[]), 200);
    scheduler.drain();
    assert_eq!(client.check(), 0);
    assert_eq!(scheduler.reads(), [512, 512, 176]);
    let stats = scheduler.stats();
    assert_eq!((stats.running, stats.prompt_tokens, stats.output_tokens), (0, 1201, 200));
    assert!(stats.drafts_accepted > 0 && stats.drafts_accepted < stats.drafts_offered);
}

#[test]
fn a_reply_ends_at_its_first_stop_token_even_among_drafts() {
    for length in 1..30 {
        let mut mock = Mock::new(AMPLE);
        let mut scheduler = Scheduler::on(&mut mock, LIMITS);
        let (mut job, mut client) = job(prompt(&[7], &[]), 100);
        job.stop_tokens = vec![client.expected[length - 1]];
        client.expected.truncate(1 + client.expected.iter().position(|token| *token == job.stop_tokens[0]).unwrap());
        scheduler.add(job);
        scheduler.drain();
        client.check();
    }
}

#[test]
fn a_reply_can_fill_the_context() {
    let mut mock = Mock::new(1 + 256 / PAGE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { context: 256, ..LIMITS });
    let client = scheduler.ask(prompt(&text(1, 100), &[]), 156);
    scheduler.drain();
    client.check();
}

#[test]
fn requests_share_windows_up_to_the_limit() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let clients: Vec<_> = (0..20).map(|seed| scheduler.ask(prompt(&text(seed, 30), &[]), 300)).collect();
    scheduler.take_steps(20);
    assert_eq!((scheduler.stats().running, scheduler.stats().waiting), (8, 12));
    scheduler.drain();
    clients.into_iter().for_each(|client| assert_eq!(client.check(), 0));
    assert!(mock.steps.iter().all(|step| !matches!(step, Step::Window { runs: 9.. })));
    assert!(mock.steps.contains(&Step::Window { runs: 8 }));
}

#[test]
fn requests_wait_or_are_parked_when_memory_is_short() {
    let mut mock = Mock::new(40);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let clients: Vec<_> = (0..6).map(|seed| scheduler.ask(prompt(&text(seed, 100), &[]), 400)).collect();
    scheduler.drain();
    assert!(scheduler.stats().preemptions > 0);
    clients.into_iter().for_each(|client| assert_eq!(client.check(), 0));
}

#[test]
fn a_request_that_can_never_fit_fails_and_the_next_is_served() {
    let mut mock = Mock::new(10);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let clients = [scheduler.ask(prompt(&text(1, 500), &[]), 5), scheduler.ask(prompt(&text(2, 20), &[]), 500)];
    scheduler.serve(&text(3, 20), &[]);
    for client in clients {
        assert!(matches!(client.updates.try_iter().last(), Some(Update::Failed(Error::OutOfMemory { .. }))));
    }
}

#[test]
fn a_cancelled_request_stops_at_once_and_its_retry_resumes() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { chunk: 100, parallel: 1, ..LIMITS });
    let tokens = text(1, 2000);
    let clients = [scheduler.ask(prompt(&tokens, &[]), 5), scheduler.ask(prompt(&text(2, 50), &[]), 5)];
    scheduler.take_steps(3);
    drop(clients);
    assert!(!scheduler.step().unwrap());
    assert_eq!(scheduler.serve(&tokens, &[]), 300);
}

#[test]
fn a_stall_fails_only_the_requests_in_its_window() {
    let tokens = text(1, 1201);
    // Three chunks, each ending in a checkpoint, and then windows.
    for (steps, cached) in [0, 512, 1024, 1200, 1200].into_iter().enumerate() {
        let mut mock = Mock::new(AMPLE);
        let mut scheduler = Scheduler::on(&mut mock, Limits { parallel: 1, ..LIMITS });
        let [stalled, waiting] = [(); 2].map(|()| scheduler.ask(prompt(&tokens, &[]), 50));
        scheduler.take_steps(steps);
        scheduler.backend.stalls = true;
        scheduler.drain();
        let last = stalled.updates.try_iter().last();
        assert!(matches!(last, Some(Update::Failed(Error::Runner(RunnerError::Interrupted(_))))));
        assert_eq!(waiting.check(), cached);

        scheduler.remember(prompt(&text(2, 50), &[]));
        scheduler.backend.stalls = true;
        scheduler.drain();
        assert_eq!(scheduler.serve(&text(2, 50), &[]), 0);
    }
}

#[test]
fn chunks_that_the_device_cuts_short_leave_no_remnants() {
    let mut mock = Mock::new(AMPLE);
    mock.longest_chunk = Some(500);
    let mut scheduler = Scheduler::on(&mut mock, Limits { cache_bytes: 0, ..LIMITS });
    scheduler.serve(&text(1, 1201), &[]);
    assert_eq!(scheduler.reads(), [500, 500, 200]);
}

#[test]
fn a_device_fault_ends_the_scheduler() {
    let mut mock = Mock::new(AMPLE);
    mock.broken = true;
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let _client = scheduler.ask(prompt(&[1], &[]), 5);
    assert!((0..2).any(|_| scheduler.step().is_err()));
}

#[test]
fn a_repeated_prompt_is_not_read_again() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    assert_eq!(scheduler.serve(&text(1, 100), &[]), 0);
    assert_eq!(scheduler.serve(&text(1, 100), &[]), 99);
    assert_eq!(scheduler.reads(), [99]);
}

#[test]
fn with_the_cache_off_nothing_is_kept_or_cut() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { cache_bytes: 0, ..LIMITS });
    assert_eq!([0, 1].map(|_| scheduler.serve(&text(1, 400), &[100, 200, 390])), [0, 0]);
    assert_eq!(scheduler.reads(), [399, 399]);
    assert_eq!(scheduler.stats().memory_used, 0.0);
}

#[test]
fn a_short_cold_prompt_is_one_chunk_however_many_turns_it_has() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { chunk_cost: 256, ..LIMITS });
    scheduler.serve(&text(1, 400), &Vec::from_iter((20..400).step_by(20)));
    assert_eq!(scheduler.reads(), [399]);
}

#[test]
fn conversations_share_their_system_prompt() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let cached = [1, 2].map(|seed| scheduler.serve(&[text(0, 200), text(seed, 30)].concat(), &[200, 225]));
    assert_eq!(cached, [0, 200]);
}

#[test]
fn a_change_deep_in_a_long_prompt_costs_little_and_then_nothing() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let cached = [1, 2, 3].map(|seed| scheduler.serve(&[text(0, 2900), text(seed, 100)].concat(), &[]));
    assert_eq!(cached, [0, 2560, 2900]);
}

#[test]
fn a_finished_answer_is_read_while_idle() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let conversation = text(1, 400);
    scheduler.serve(&conversation[..50], &[]);
    scheduler.remember(prompt(&conversation[..300], &[]));
    scheduler.drain();
    assert_eq!(scheduler.serve(&conversation, &[]), 299);
    assert_eq!(scheduler.reads().iter().sum::<usize>(), 399);
}

#[test]
fn a_side_request_does_not_cost_a_conversation_its_history() {
    for (budget, expected) in [(1000, 399), (10, 0)] {
        let mut mock = Mock::new(40);
        let mut scheduler = Scheduler::on(&mut mock, Limits { cache_bytes: budget, ..LIMITS });
        let conversation = text(1, 450);
        scheduler.serve(&conversation[..400], &[]);
        scheduler.serve(&text(2, 450), &[]);
        assert!(scheduler.stats().parked_bytes <= budget);
        assert_eq!(scheduler.serve(&conversation, &[]), expected);
    }
}

#[test]
fn checkpoints_beyond_the_resident_limit_are_parked() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { resident_checkpoints: 2, ..LIMITS });
    assert_eq!([1, 2, 3, 4, 1].map(|seed| scheduler.serve(&text(seed, 161), &[])), [0, 0, 0, 0, 160]);
    assert_eq!((scheduler.cache.resident(), scheduler.stats().parked_bytes), (2, 4 * (1 + 160 / PAGE)));
    assert!(!mock.steps.contains(&Step::Park));
}

#[test]
fn spare_copies_in_ram_cost_no_checkpoint_its_place() {
    for cannot_pin in [false, true] {
        let mut mock = Mock::new(AMPLE);
        mock.cannot_pin = cannot_pin;
        let limits = Limits { resident_checkpoints: 2, cache_bytes: 2 * (1 + 160 / PAGE), ..LIMITS };
        let mut scheduler = Scheduler::on(&mut mock, limits);
        let cached = [1, 2, 3, 4, 1, 2, 3, 4].map(|seed| scheduler.serve(&text(seed, 161), &[]));
        assert_eq!(cached, [0, 0, 0, 0, 160, 160, 160, 160]);
        assert_eq!(scheduler.stats().parked_bytes, limits.cache_bytes);
    }
}

#[test]
fn copies_never_take_more_ram_than_the_budget() {
    for (resident_checkpoints, cannot_pin) in [(0, false), (2, false), (2, true)] {
        let mut mock = Mock::new(AMPLE);
        mock.cannot_pin = cannot_pin;
        let mut scheduler = Scheduler::on(&mut mock, Limits { resident_checkpoints, cache_bytes: 25, ..LIMITS });
        for (seed, length) in (1..).zip([161, 450, 200, 161, 450, 161, 161, 161]) {
            scheduler.serve(&text(seed, length), &[]);
        }
        assert!((20..=25).contains(&mock.most_on_host), "{}", mock.most_on_host);
    }
}

#[test]
fn a_long_conversation_keeps_few_checkpoints() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let conversation = text(1, 4000);
    for length in (40..=4000).step_by(20) {
        assert_eq!(scheduler.serve(&conversation[..length], &[]), if length == 40 { 0 } else { length - 21 });
    }
    assert!(scheduler.stats().checkpoints < 20, "{}", scheduler.stats().checkpoints);
    assert!(scheduler.serve(&[&conversation[..3000], &[1, 2, 3]].concat(), &[]) >= 2000);
}

/// A prompt with a picture of 70 cells after its first 50 tokens, and `after` tokens of text behind it.
fn illustrated(gallery: &Gallery, name: &str, after: usize) -> Prompt {
    let file = std::fs::read(strata_tests::fixture(&format!("conformance/{name}"))).unwrap();
    let pictures = vec![(50, file.into())];
    let boundaries = vec![50, 51];
    let prompt =
        gallery.expand(strata_model::Prompt { tokens: text(1, 51 + after), pictures, boundaries, thinking: false });
    prompt
        .inspect(|prompt| assert_eq!((prompt.tokens.len(), &prompt.boundaries[..]), (120 + after, &[50, 120][..])))
        .unwrap()
}

#[test]
fn a_picture_is_encoded_once_and_another_never_matches_it() {
    let (mut mock, gallery) = (Mock::new(AMPLE), Gallery::new(1 << 21));
    let mut scheduler = Scheduler::on(&mut mock, Limits { chunk: 16, ..LIMITS });
    for (name, after, cached, encoded) in
        [("vision.png", 10, 0, 1), ("vision.png", 20, 129, 0), ("vision.resized.png", 20, 50, 1)]
    {
        let client = scheduler.ask(illustrated(&gallery, name, after), 5);
        scheduler.drain();
        let steps = scheduler.backend.steps.drain(..);
        assert_eq!((client.check(), steps.filter(|step| *step == Step::Encode).count()), (cached, encoded));
    }
}

#[test]
fn the_cache_keeps_no_picture_file_alive() {
    let (mut mock, gallery) = (Mock::new(AMPLE), Gallery::new(1 << 21));
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let file: Arc<[u8]> = std::fs::read(strata_tests::fixture("conformance/vision.png")).unwrap().into();
    let shown = strata_model::Prompt { tokens: text(1, 60), pictures: vec![(50, file.clone())], ..Default::default() };
    let client = scheduler.ask(gallery.expand(shown).unwrap(), 5);
    // Without the gallery's pixels, the picture is decoded again from its file.
    drop(gallery);
    scheduler.drain();
    client.check();
    assert_eq!((scheduler.stats().checkpoints, Arc::strong_count(&file)), (1, 1));
}

#[test]
fn every_checkpoint_and_its_token_ids_count_toward_the_budget() {
    for (resident_checkpoints, kept) in [(0, 3), (usize::MAX, 4)] {
        let mut mock = Mock::new(AMPLE);
        let limits = Limits { cache_bytes: 420, token_bytes: 1, resident_checkpoints, ..LIMITS };
        let mut scheduler = Scheduler::on(&mut mock, limits);
        (0..10).for_each(|seed| assert_eq!(scheduler.serve(&text(seed, 100), &[]), 0));
        let stats = scheduler.stats();
        assert_eq!((stats.checkpoints, stats.memory_used > 0.0), (kept, resident_checkpoints > 0));
        assert!(stats.parked_bytes <= 420);
        assert_eq!(scheduler.serve(&text(9, 100), &[]), 99);
    }
}

#[test]
fn only_work_that_waits_counts_as_a_stall() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let _client = scheduler.ask(prompt(&text(1, 100), &[]), 5);
    std::thread::sleep(Duration::from_millis(5));
    assert!(scheduler.published.stalled_for() >= Duration::from_millis(5));
    scheduler.drain();
    assert_eq!(scheduler.published.stalled_for(), Duration::ZERO);
}

#[test]
fn a_picture_that_cannot_be_encoded_fails_only_its_request() {
    let (mut mock, gallery) = (Mock::new(AMPLE), Gallery::new(1 << 21));
    mock.broken = true;
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let client = scheduler.ask(illustrated(&gallery, "vision.png", 10), 5);
    scheduler.drain();
    assert!(matches!(client.updates.try_iter().last(), Some(Update::Failed(Error::Runner(_)))));
}

#[test]
fn random_traffic_gets_the_right_replies() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut mock = Mock::new(random.usize(33..200));
        (mock.token_time, mock.lends_memory) = (Duration::from_micros(random.u64(..50)), random.bool());
        mock.cannot_pin = seed % 4 == 0;
        mock.longest_chunk = random.bool().then(|| random.usize(20..300));
        let (parallel, cache_bytes) = (random.usize(1..40), random.usize(..300));
        let resident_checkpoints = [0, 2, usize::MAX][random.usize(..3)];
        let limits = Limits { context: 512, parallel, cache_bytes, resident_checkpoints, ..LIMITS };
        let mut scheduler = Scheduler::on(&mut mock, limits);
        let mut clients = Vec::new();
        for _ in 0..100 {
            let mut tokens = text(random.u64(..3), random.usize(1..300));
            tokens.extend(text(random.u64(..3), random.usize(..100)));
            let request = prompt(&tokens, &[tokens.len() / 3, tokens.len() / 2]);
            match random.u8(..8) {
                0 => scheduler.remember(request),
                1 if !clients.is_empty() => drop(clients.swap_remove(random.usize(..clients.len()))),
                _ => clients.push(scheduler.ask(request, random.usize(1..=512 - tokens.len()))),
            }
            for _ in 0..random.usize(..100) {
                scheduler.step().unwrap();
            }
        }
        scheduler.drain();
        clients.into_iter().for_each(|client| _ = client.check());
        assert!(scheduler.stats().parked_bytes <= cache_bytes, "seed {seed}");
        drop(scheduler);
        assert_eq!((mock.memory_used(), mock.parked_bytes()), (0.0, 0), "seed {seed}");
    }
}
