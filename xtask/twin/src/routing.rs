//! Checks that the twin routes as Flash-Next is published to, and that its head follows the walk.
//!
//! Layers barely change the residual, so routers are applied to embeddings here, with no forward pass.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rayon::prelude::*;
use strata_kernels::Format;

use crate::shape::Shape;
use crate::tensors::Tensor;
use crate::twin::body;
use crate::walk::{FIRST_ID, Routing, TOPIC, TURN, WIDTH, Walk};

const SHAPE: Shape = Shape { layers: 8, ..Shape::FLASH_NEXT };
const EXPERTS: usize = SHAPE.experts.count;
const TOKENS: usize = 2048;
const ACTIVE: usize = SHAPE.experts.active;

fn rows(tensor: &Tensor, walk: &Walk, rows: Range<usize>) -> Vec<f32> {
    let count = rows.len();
    let (mut bytes, mut values) = (vec![0; count * tensor.format.row_bytes(WIDTH)], vec![0.0; count * WIDTH]);
    walk.fill(tensor, rows.start, &mut bytes);
    tensor.format.decode(&bytes, &mut values);
    values
}

/// The `count` rows of `matrix` with the largest products with `input`.
fn best_rows(matrix: &[f32], input: &[f32], count: usize) -> BTreeSet<usize> {
    let dot = |row: &[f32]| {
        let mut sums = [0.0; 32];
        for (weights, values) in row.as_chunks::<32>().0.iter().zip(input.as_chunks::<32>().0) {
            (0..32).for_each(|lane| sums[lane] += weights[lane] * values[lane]);
        }
        sums.iter().sum::<f32>()
    };
    let mut scores: Vec<_> = matrix.chunks(WIDTH).map(dot).zip(0..).collect();
    scores.sort_by(|a, b| b.0.total_cmp(&a.0));
    scores[..count].iter().map(|&(_, row)| row).collect()
}

fn mean(values: impl Iterator<Item = usize>) -> f64 {
    let (sum, count) = values.fold((0, 0), |(sum, count), value| (sum + value, count + 1));
    sum as f64 / f64::from(count)
}

/// The share of uses that hit, once the cache has had a quarter of the tokens to fill.
fn lru_hits(routes: &[Vec<BTreeSet<usize>>], slots: usize) -> f64 {
    let (mut cache, mut hits) = (VecDeque::new(), Vec::new());
    for token in 0..TOKENS {
        for key in (0..).zip(routes).flat_map(|(layer, route)| route[token].iter().map(move |id| layer * EXPERTS + id))
        {
            let held = cache.iter().position(|&held| held == key).and_then(|at| cache.remove(at));
            hits.push(usize::from(held.is_some()));
            cache.push_front(key);
            cache.truncate(slots);
        }
    }
    mean(hits[hits.len() / 4..].iter().copied())
}

/// For each layer, the experts of each of `tokens`.
fn routes(routing: Routing, tokens: Range<usize>) -> Vec<Vec<BTreeSet<usize>>> {
    let (walk, body) = (Walk::new(0, tokens.end, routing), body(&SHAPE, Format::Q2_0));
    let embeddings = rows(&body[0], &walk, tokens);
    let routers = body.iter().filter(|tensor| tensor.name.ends_with("ffn_gate_inp.weight"));
    let route = |router: Vec<f32>| embeddings.par_chunks(WIDTH).map(|row| best_rows(&router, row, ACTIVE)).collect();
    routers.map(|router| route(rows(router, &walk, 0..EXPERTS))).collect()
}

/// The share of the first `tokens`' uses in some layers that goes to the hottest tenth of their experts.
fn hottest_tenth(routes: &[Vec<BTreeSet<usize>>], tokens: usize) -> f64 {
    let mut uses = vec![0; routes.len() * EXPERTS];
    for (layer, route) in routes.iter().enumerate() {
        route[..tokens].iter().flatten().for_each(|expert| uses[layer * EXPERTS + expert] += 1);
    }
    uses.sort_unstable_by(|a, b| b.cmp(a));
    uses[..uses.len() / 10].iter().sum::<usize>() as f64 / uses.iter().sum::<usize>() as f64
}

/// The published skew is that of one text, which here has `text_tokens`.
fn check_against_published(routes: &[Vec<BTreeSet<usize>>], text_tokens: usize) {
    let check = |what: &str, measured: f64, published: f64, margin: f64| {
        println!("{what}: {measured:.3}");
        assert!((measured - published).abs() <= margin, "{what}: {measured:.3}, published {published}");
    };
    let windows = |tokens| routes.iter().flat_map(move |route| route.windows(tokens));
    let shared = mean(windows(2).map(|pair| pair[0].intersection(&pair[1]).count()));
    check("experts shared by consecutive tokens", shared / ACTIVE as f64, 0.42, 0.03);
    let distinct = mean(windows(4).map(|four| four.iter().flatten().collect::<BTreeSet<_>>().len()));
    check("distinct experts in four tokens", distinct, 25.6, 1.0);
    check("share of the hottest tenth", hottest_tenth(routes, text_tokens), 0.62, 0.07);

    for (slots, published) in [(4000, 0.795), (5500, 0.865), (7000, 0.907), (9000, 0.944)] {
        check(&format!("LRU hits at {slots} slots"), lru_hits(routes, slots * routes.len() / 48), published, 0.03);
    }
}

#[test]
fn routing_is_near_the_published_figures() {
    check_against_published(&routes(Routing::Plain, 0..TOKENS), TOKENS);
}

#[test]
fn hard_routing_is_near_them_too_and_its_layers_differ_in_skew() {
    let routes = routes(Routing::Hard, FIRST_ID..FIRST_ID + TOKENS);
    check_against_published(&routes, TOPIC);
    let skews: Vec<_> = routes.chunks(1).map(|layer| hottest_tenth(layer, TOPIC)).collect();
    println!("each layer's hottest tenth: {skews:.2?}");
    assert!(skews.iter().any(|&skew| skew < 0.5) && skews.iter().any(|&skew| skew > 0.75));
}

#[test]
fn hard_routing_changes_with_the_topic_and_more_with_the_turn() {
    // The share of the uses after an id that go to experts which were used before it.
    let carried = |id: usize| {
        let known = |route: &Vec<BTreeSet<usize>>| {
            let before: BTreeSet<usize> = route[..64].iter().flatten().copied().collect();
            route[64..].iter().map(|experts| experts.intersection(&before).count()).collect::<Vec<_>>()
        };
        mean(routes(Routing::Hard, id - 64..id + 64).iter().flat_map(known)) / ACTIVE as f64
    };
    let [within, topic, turn] = [TOPIC / 2, TOPIC, TURN].map(|offset| carried(FIRST_ID + offset));
    println!("uses of known experts: {within:.2} within a topic, {topic:.2} after one, {turn:.2} after a turn");
    assert!(topic < within - 0.15 && turn < topic - 0.05);
}

#[test]
fn the_head_picks_the_next_token() {
    let (walk, body) = (Walk::new(0, 512, Routing::Plain), body(&SHAPE, Format::Q2_0));
    let (embeddings, head) = (rows(&body[0], &walk, 0..200), rows(&body[1], &walk, 0..512));
    for (token, embedding) in embeddings.chunks(WIDTH).enumerate() {
        assert_eq!(best_rows(&head, embedding, 1), BTreeSet::from([token + 1]));
    }
}
