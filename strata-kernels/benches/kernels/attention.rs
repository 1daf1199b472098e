//! One attention layer at several depths, for generated rows and for prompts.

#[path = "../../tests/ops/attention/reference.rs"]
mod reference;
#[path = "../../tests/ops/attention/scene.rs"]
mod scene;

use criterion::Criterion;
use strata_kernels::ops::{Attention, CacheFormat, PAGE_TOKENS, RowKind};

use crate::harness::{Work, measure};
use crate::kit::Rig;
use reference::Reference;
use scene::{FLASH_NEXT, INDEXER, Scene, Sizes};

/// Qwen3.6-35B-A3B's layer.
const DENSE: Sizes = Sizes { heads: 16, indexer_heads: 0, ..FLASH_NEXT };

pub fn run(criterion: &mut Criterion, rig: &Rig) {
    let depths: &[usize] = if rig.is_gpu() { &[0, 4096, 32_768, 131_072, 500_000] } else { &[0, 4096] };
    for &depth in depths {
        at_depth(criterion, &Rig::on(rig.device.clone()), "sparse", FLASH_NEXT, depth);
    }
    let int8 = Sizes { cache: CacheFormat::Int8, ..FLASH_NEXT };
    at_depth(criterion, &Rig::on(rig.device.clone()), "int8", int8, depths[depths.len() / 2]);
    at_depth(criterion, rig, "dense", DENSE, if rig.is_gpu() { 32_768 } else { 4096 });
}

/// The rows' products, and the tokens and pooled keys that they cannot avoid reading once.
fn work(sizes: Sizes, depth: usize, rows: usize) -> Work {
    let sparse = sizes.indexer_heads > 0;
    let attended = |index: usize| if sparse { (index + 1).min(4 * sizes.budget) } else { index + 1 };
    let row_flops = |index| 4 * attended(index) * sizes.heads * sizes.width + index / 2 * sizes.indexer_heads * INDEXER;
    let tokens = (depth..depth + rows).map(attended).sum::<usize>().min(depth + rows);
    let page_bytes = Attention::page_bytes(sizes.kv_heads as u32, sizes.width as u32, sizes.cache);
    let bytes = tokens * page_bytes / PAGE_TOKENS as usize + if sparse { depth / 2 * INDEXER } else { 0 };
    Work { bytes: bytes as f64, flops: (depth..depth + rows).map(row_flops).sum::<usize>() as f64 }
}

fn at_depth(criterion: &mut Criterion, rig: &Rig, name: &str, sizes: Sizes, depth: usize) {
    let chunk = if rig.is_gpu() && depth > 0 { 2048 } else { 512 };
    // Enough layers that none is still in the GPU's cache when its turn comes again.
    let layers = if rig.is_gpu() { (2_000_000 / (depth + chunk)).min(24) } else { 1 };
    let scene = Scene::new(rig, sizes, layers);
    let sequence = scene.sequence(scene.untied_tokens(4099, 1), depth + chunk);
    let reference = Reference::new(&scene, &sequence);
    let mut windows = vec![(RowKind::Prompt, "prompt", chunk)];
    if depth > 0 {
        scene.fill(&sequence, depth);
        windows.extend([1, 4, 8].map(|rows| (RowKind::Generated, "generated", rows)));
    }
    for (kind, kind_name, rows) in windows {
        let ops = scene.window(kind, &[(Some(&sequence), depth..depth + rows)], true);
        scene.run(&ops);
        let output = rig.read_activations(ops[0].output, rows * scene.row_values());
        let step = if sizes.indexer_heads > 0 { rows.div_ceil(2) } else { rows };
        assert!(reference.check(&output, depth, step) > 0, "near ties spoil every row that was checked");
        let steps: Vec<_> = ops.iter().map(|&op| vec![op.into()]).collect();
        let name = format!("attention/{name}/{kind_name}/{rows} at {depth}");
        measure(criterion, rig, &name, work(sizes, depth, rows), &steps);
    }
}
