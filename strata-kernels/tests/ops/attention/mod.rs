//! Attention against the f64 reference, and against itself under other cuts, companions and undone drafts.

mod reference;
mod scene;

use std::ops::Range;

use strata_kernels::ops::{Attention, CacheFormat, Indexer, Page, RowKind};

use crate::kit::{Rig, assert_same};
use reference::Reference;
use scene::{FLASH_NEXT, Scene, Sequence, Sizes};

const SPARSE: Sizes = Sizes { heads: 6, indexer_heads: 5, budget: 9, ..FLASH_NEXT };
const NARROW: Sizes = Sizes { heads: 3, kv_heads: 1, width: 64, ..SPARSE };
const LLAMA: Sizes = Sizes { heads: 9, kv_heads: 3, gated: false, indexer_heads: 0, ..NARROW };

crate::on_both_devices!(
    both_kinds_match_the_reference,
    deep_rows_match_the_reference,
    an_8_bit_cache_stays_close,
    any_cut_gives_the_same_bytes,
    a_deep_chunk_is_scored_in_batches,
    equal_scores_go_to_the_lower_block,
    companions_and_padding_change_nothing,
    rejected_drafts_leave_no_trace,
    offsets_may_pass_two_gibibytes,
);

/// Reads `range` in windows of `step` rows.
fn read(scene: &Scene, sequence: &Sequence, kind: RowKind, range: Range<usize>, step: usize) -> Vec<f32> {
    let window = |start: usize| scene.attend(kind, &[(Some(sequence), start..range.end.min(start + step))]);
    range.clone().step_by(step).flat_map(window).collect()
}

/// Checks some rows of each kind after `depth` tokens.
fn check_at(rig: &Rig, sizes: Sizes, depth: usize, prompt: usize, generated: usize) {
    let scene = Scene::new(rig, sizes, 1);
    let (middle, end) = (depth + prompt, depth + prompt + generated);
    let sequence = scene.sequence(scene.tokens(end.min(4099), 1), end);
    if depth > 0 {
        scene.fill(&sequence, depth);
    }
    let reference = Reference::new(&scene, &sequence);
    for (kind, range, step) in [(RowKind::Prompt, depth..middle, prompt), (RowKind::Generated, middle..end, 7)] {
        let checked = reference.check(&read(&scene, &sequence, kind, range.clone(), step), range.start, 1);
        assert!(2 * checked > range.len(), "only {checked} rows of {range:?} are free of near ties");
    }
}

fn both_kinds_match_the_reference(rig: &Rig) {
    check_at(rig, SPARSE, 0, 70, 12);
    check_at(rig, Sizes { budget: 35, ..FLASH_NEXT }, 250, 9, 8);
    // With one indexer head, half of the scores tie at zero.
    check_at(rig, Sizes { indexer_heads: 1, budget: 40, ..NARROW }, 150, 30, 8);
    check_at(rig, Sizes { indexer_heads: 8, budget: 1, ..NARROW }, 0, 1, 20);
    check_at(rig, Sizes { heads: 4, indexer_heads: 0, ..FLASH_NEXT }, 240, 20, 8);
    check_at(rig, LLAMA, 0, 130, 8);
    check_at(rig, Sizes { heads: 18, kv_heads: 1, width: 128, rope_pairs: 64, ..LLAMA }, 60, 9, 4);
}

fn deep_rows_match_the_reference(rig: &Rig) {
    check_at(rig, Sizes { budget: 512, ..NARROW }, 2040, 20, 8);
    check_at(rig, Sizes { budget: 1024, ..NARROW }, 65_530, 12, 12);
    check_at(rig, Sizes { indexer_heads: 0, ..NARROW }, 9000, 3, 3);
}

fn an_8_bit_cache_stays_close(rig: &Rig) {
    for sizes in [SPARSE, LLAMA, Sizes { width: 128, ..LLAMA }] {
        check_at(rig, Sizes { cache: CacheFormat::Int8, ..sizes }, 0, 70, 8);
    }
    check_at(rig, Sizes { cache: CacheFormat::Int8, budget: 35, ..FLASH_NEXT }, 250, 9, 8);
}

fn any_cut_gives_the_same_bytes(rig: &Rig) {
    let prompt = (RowKind::Prompt, 190..300, [110, 1, 7, 64]);
    let generated = (RowKind::Generated, 240..270, [8, 1, 3, 5]);
    for sizes in [Sizes { budget: 62, ..NARROW }, LLAMA, Sizes { budget: 62, cache: CacheFormat::Int8, ..NARROW }] {
        let scene = Scene::new(rig, sizes, 1);
        for (kind, range, steps) in [prompt.clone(), generated.clone()] {
            let results = steps.map(|step| {
                let sequence = scene.sequence(scene.tokens(range.end, 1), range.end);
                scene.fill(&sequence, range.start);
                (step, read(&scene, &sequence, kind, range.clone(), step), scene.memory(&sequence))
            });
            for (step, output, memory) in &results[1..] {
                let what = format!("{kind:?} rows, {step} at a time, of {sizes:?}");
                assert_same(output, &results[0].1, &what);
                assert!(*memory == results[0].2, "state after {what}");
            }
        }
    }
}

/// Without rotation, a text that repeats every three blocks has only three scores.
fn equal_scores_go_to_the_lower_block(rig: &Rig) {
    let scene = Scene::new(rig, Sizes { rope_pairs: 0, budget: 300, ..NARROW }, 1);
    let (mut tokens, depth) = (scene.untied_tokens(3008, 1), 3000);
    for index in 12..tokens.len() {
        tokens[index].indexer_key = tokens[index - 12].indexer_key.clone();
    }
    let sequence = scene.sequence(tokens, depth + 8);
    scene.fill(&sequence, depth);
    let output = read(&scene, &sequence, RowKind::Generated, depth..depth + 8, 8);
    assert_eq!(Reference::new(&scene, &sequence).check(&output, depth, 1), 8);
}

/// On a GPU, the scores of 256 of these rows fill the scratch memory.
fn a_deep_chunk_is_scored_in_batches(rig: &Rig) {
    let scene = Scene::new(rig, Sizes { indexer_heads: 1, ..NARROW }, 1);
    let (depth, end) = (200_000, 200_390);
    let sequence = scene.sequence(scene.tokens(4099, 1), end);
    scene.fill(&sequence, depth);
    let output = read(&scene, &sequence, RowKind::Prompt, depth..end, end - depth);
    assert!(Reference::new(&scene, &sequence).check(&output, depth, 55) > 4);
}

fn companions_and_padding_change_nothing(rig: &Rig) {
    let scene = Scene::new(rig, NARROW, 2);
    let ranges = [1030..1038, 3..4, 61..66, 35..43, 255..258, 90..98, 41..42];
    let sequences = || -> Vec<_> {
        let open = |range: &Range<usize>| {
            let sequence = scene.sequence(scene.tokens(range.end, range.start as u64), range.end);
            scene.fill(&sequence, range.start);
            sequence
        };
        ranges.iter().map(open).collect()
    };
    let (apart, together) = (sequences(), sequences());
    let mut runs: Vec<_> = together.iter().map(Some).zip(ranges.clone()).collect();
    runs.push((None, 0..6));
    let output = scene.attend(RowKind::Generated, &runs);

    let alone =
        apart.iter().zip(ranges).flat_map(|(sequence, range)| read(&scene, sequence, RowKind::Generated, range, 8));
    let expected: Vec<_> = alone.chain(vec![0.0; 6 * scene.row_values()]).collect();
    assert_same(&output, &expected, "a window of several sequences");
    assert!(apart.iter().zip(&together).all(|(apart, together)| scene.memory(apart) == scene.memory(together)));
}

fn rejected_drafts_leave_no_trace(rig: &Rig) {
    let scene = Scene::new(rig, NARROW, 1);
    let (start, end) = (45, 81);
    let [plain, drafted] = [(); 2].map(|()| scene.sequence(scene.tokens(end, 1), end + 8));
    scene.fill(&plain, start);
    scene.fill(&drafted, start);
    let expected = read(&scene, &plain, RowKind::Generated, start..end, 8);

    let (mut output, mut at) = (Vec::new(), start);
    for kept in 1..=8 {
        let mut tokens = scene.tokens(at + kept, 1);
        tokens.extend(scene.tokens(8, 2));
        let guess = Sequence { tokens, pages: Vec::new(), ..drafted };
        output.extend(&scene.attend(RowKind::Generated, &[(Some(&guess), at..at + 8)])[..kept * scene.row_values()]);
        at += kept;
    }
    assert_same(&output, &expected, "rows after rejected drafts");
}

fn offsets_may_pass_two_gibibytes(rig: &Rig) {
    const FAR: usize = 5 << 30;
    let scene = Scene::new(rig, NARROW, 1);
    let near = scene.sequence(scene.tokens(60, 1), 60);
    let back = |pointer: *mut u8| pointer.wrapping_sub(FAR);
    let page = Page { keys_values: back(near.pages[0].keys_values), pooled_keys: back(near.pages[0].pooled_keys) };
    let far = Sequence {
        tokens: scene.tokens(60, 1),
        state: back(near.state),
        table: rig.upload(&[page]),
        pages: vec![],
        ..near
    };
    let reference = Reference::new(&scene, &near);
    for (kind, range) in [(RowKind::Prompt, 0..53), (RowKind::Generated, 53..60)] {
        let op = scene.window(kind, &[(Some(&far), range.clone())], true)[0];
        let indexer = Indexer { state_offset: FAR, page_offset: FAR, ..op.indexer };
        scene.run(&[Attention { indexer, page_offset: FAR, ..op }]);
        let output = rig.read_activations(op.output, range.len() * scene.row_values());
        assert!(2 * reference.check(&output, range.start, 1) > range.len());
    }
}

#[test]
fn unsupported_sizes_are_named() {
    assert_eq!(Attention::check_sizes(256, 32, 4), Ok(()));
    assert_eq!(Attention::check_sizes(128, 64, 0), Ok(()));
    assert_eq!(Indexer::check_reach(512, 1 << 20), Ok(()));
    assert!(Indexer::check_reach(0, 4096).unwrap_err().to_string().contains("chooses is 0"));
    assert!(Indexer::check_reach(512, 2_000_000).unwrap_err().to_string().contains("2000000"));
    for (width, pairs, indexer_heads, named) in
        [(96, 48, 0, "96"), (64, 20, 0, "20"), (256, 128, 4, "128"), (256, 32, 9, "9")]
    {
        assert!(Attention::check_sizes(width, pairs, indexer_heads).unwrap_err().to_string().contains(named));
    }
}
