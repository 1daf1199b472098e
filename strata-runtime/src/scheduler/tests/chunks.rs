//! Chunks that take time: the windows between their layers, who shares them, and when they are abandoned.

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// A device on which a layer of 256 tokens takes about 5 ms, and a window 4 ms.
fn timed_mock() -> Mock {
    let mut mock = Mock::new(AMPLE);
    (mock.token_time, mock.window_time) = (Duration::from_micros(20), 4 * MILLISECOND);
    mock
}

fn longest_pause(mock: &Mock) -> Duration {
    mock.window_ends.array_windows().map(|&[earlier, later]| later - earlier).max().unwrap()
}

#[test]
fn a_long_prompt_holds_up_neither_replies_nor_short_prompts() {
    // A slice and a window; slower windows, which get longer slices; and layers that are longer than a slice.
    for (token_us, window_ms, pause_ms) in [(20, 4, 24), (20, 15, 45), (20, 60, 120), (200, 4, 56)] {
        let mut mock = Mock::new(AMPLE);
        (mock.token_time, mock.window_time) = (Duration::from_micros(token_us), window_ms * MILLISECOND);
        let mut scheduler = Scheduler::on(&mut mock, Limits { context: 20_000, cache_bytes: 0, ..LIMITS });
        let answering = scheduler.ask(prompt(&[1], &[]), 19_000);
        scheduler.take_steps(4);
        let long = scheduler.ask(prompt(&text(2, 2049), &[]), 5);
        scheduler.take_steps(1);
        let short = scheduler.ask(prompt(&text(3, 21), &[]), 5);
        scheduler.drain();
        assert_eq!(scheduler.reads(), [256, 20, 256, 256, 256, 256, 256, 256, 256]);
        [answering, long, short].into_iter().for_each(|client| assert_eq!(client.check(), 0));
        let pause = longest_pause(&mock);
        assert!((pause_ms * MILLISECOND * 3 / 4..=pause_ms * MILLISECOND).contains(&pause), "{pause:?}");
    }
}

#[test]
fn short_follow_ups_share_a_chunk_and_each_leaves_its_checkpoint() {
    let mut mock = timed_mock();
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let conversations = [1, 2, 3, 4].map(|seed| text(seed, 600));
    conversations.iter().for_each(|tokens| assert_eq!(scheduler.serve(&tokens[..101], &[]), 0));
    scheduler.reads();
    let ends = [121, 131, 111, 501];
    let clients = [0, 1, 2, 3].map(|index| scheduler.ask(prompt(&conversations[index][..ends[index]], &[]), 5));
    scheduler.drain();
    assert_eq!(clients.map(Client::check), [100; 4]);
    assert_eq!(scheduler.reads()[0], 20 + 30 + 10);
    assert_eq!(conversations.map(|tokens| scheduler.serve(&tokens, &[])), ends.map(|end| end - 1));
}

#[test]
fn prompts_that_come_together_still_read_their_system_prompt_once() {
    let mut mock = timed_mock();
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let request = |seed| prompt(&[text(0, 40), text(seed, 11)].concat(), &[40, 48]);
    let clients = [1, 2, 3, 4].map(|seed| scheduler.ask(request(seed), 5));
    scheduler.drain();
    assert_eq!(clients.map(Client::check), [0, 40, 40, 40]);
    assert_eq!(scheduler.reads(), [40, 40]);
}

#[test]
fn a_request_that_leaves_a_shared_chunk_harms_no_other_and_can_retry() {
    let mut mock = timed_mock();
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let [cancelled, kept] = [1, 2].map(|seed| scheduler.ask(prompt(&text(seed, 31), &[]), 5));
    scheduler.take_steps(1);
    drop(cancelled);
    scheduler.drain();
    assert_eq!((kept.check(), scheduler.reads()), (0, vec![60]));
    assert_eq!(scheduler.serve(&text(1, 31), &[]), 30);
}

#[test]
fn a_stall_fails_all_requests_of_a_shared_chunk() {
    let mut mock = timed_mock();
    mock.stalls = true;
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let clients = [1, 2].map(|seed| scheduler.ask(prompt(&text(seed, 31), &[]), 5));
    scheduler.drain();
    assert!(clients.iter().all(|client| matches!(client.updates.try_iter().last(), Some(Update::Failed(_)))));
    assert_eq!(scheduler.serve(&text(1, 31), &[]), 0);
}

#[test]
fn a_cancelled_chunk_gives_way_to_another_prompt_but_is_finished_for_a_retry() {
    for (next, reads) in [(text(2, 101), vec![100]), (text(1, 501), vec![500])] {
        let mut mock = timed_mock();
        let mut scheduler = Scheduler::on(&mut mock, LIMITS);
        let cancelled = scheduler.ask(prompt(&text(1, 501), &[]), 5);
        scheduler.take_steps(10);
        drop(cancelled);
        scheduler.take_steps(1);
        let cached = scheduler.serve(&next, &[]);
        assert_eq!((cached, scheduler.reads()), (if next.len() == 501 { 500 } else { 0 }, reads));
    }
}

#[test]
fn a_finished_answer_gives_way_to_a_request_unless_that_gains_by_waiting() {
    let conversation = text(1, 121);
    for (steps, next, reads) in
        [(1, &conversation, vec![120]), (4, &conversation, vec![100, 20]), (4, &text(2, 11), vec![10, 100])]
    {
        let mut mock = timed_mock();
        let mut scheduler = Scheduler::on(&mut mock, Limits { chunk_cost: 100, ..LIMITS });
        scheduler.remember(prompt(&conversation[..101], &[]));
        scheduler.take_steps(steps);
        scheduler.serve(next, &[]);
        assert_eq!(scheduler.reads(), reads);
    }
}

#[test]
fn a_reply_goes_on_beside_a_chunk_that_holds_all_spare_memory() {
    let mut mock = timed_mock();
    mock.lends_memory = true;
    let mut scheduler = Scheduler::on(&mut mock, LIMITS);
    let answering = scheduler.ask(prompt(&[1], &[]), 4000);
    scheduler.take_steps(4);
    assert_eq!(scheduler.serve(&text(2, 2000), &[]), 0);
    assert_eq!((answering.check(), scheduler.stats().preemptions), (0, 0));
    assert!(longest_pause(&mock) <= 24 * MILLISECOND);
}

#[test]
fn the_checkpoints_that_stay_on_the_device_are_each_conversations_latest() {
    let mut mock = Mock::new(AMPLE);
    let mut scheduler = Scheduler::on(&mut mock, Limits { resident_checkpoints: 2, ..LIMITS });
    for (seed, length) in [(1, 101), (2, 111), (2, 201)] {
        scheduler.serve(&text(seed, length), &[]);
    }
    let resident = scheduler.cache.checkpoints.iter().filter(|old| matches!(old.place, cache::Place::Device(_)));
    assert_eq!(Vec::from_iter(resident.map(|checkpoint| checkpoint.mark.length)), [100, 200]);
}
