//! Generated windows on a PC whose RAM cannot hold every expert, as `window.rs` and `store.rs` carry out a [`Spill`].

use super::decoding::reply;
use super::pc::{ALL_LAYERS, BLOB, SLOTS};
use super::routing::{ACTIVE, EXPERTS};
use crate::runner::expert_cache::directory::LayerSize;
use crate::runner::expert_cache::dry::DryCache;
use crate::runner::expert_cache::spill::Spill;

const ALL: usize = ALL_LAYERS * EXPERTS;
/// The windows after which the cache should have settled.
const SETTLING: usize = 120;

/// A settled window's misses, and those of them that wait for the disk, if RAM has homes for so many experts. At first the
/// GPU holds as many of the others as a prompt's chunk would leave it.
fn misses(homes: usize) -> (f64, f64) {
    let size = LayerSize { count: EXPERTS, active: ACTIVE, blob_bytes: BLOB as usize };
    let (mut cache, mut vacant, mut missed) = (DryCache::new(vec![size; ALL_LAYERS], SLOTS), 0, 0);
    let mut in_ram: Vec<_> = (0..ALL).map(|expert| expert % EXPERTS < homes / ALL_LAYERS).collect();
    let homeless = (0..EXPERTS).flat_map(|expert| (expert..ALL).step_by(EXPERTS)).filter(|&expert| !in_ram[expert]);
    homeless.zip(SLOTS / 3..SLOTS).for_each(|(expert, slot)| cache.policy.disturb().put(expert, slot));

    let (windows, mut totals) = (reply(4, ALL_LAYERS), [0; 2]);
    for (index, (_, layers)) in windows.iter().enumerate() {
        let mut window = cache.begin_window(|expert| in_ram[expert]);
        let spill = Spill::plan(window.policy(), 0, |expert| in_ram[expert], vacant, missed);
        // Says whether the expert had no home.
        let mut settle = |expert: usize| {
            let is_homeless = !in_ram[expert];
            if is_homeless && vacant > 0 {
                (in_ram[expert], vacant) = (true, vacant - 1);
            }
            is_homeless
        };
        spill.write_back.iter().chain(&spill.read).for_each(|&expert| _ = settle(expert));
        window.admit(window.admissions_left());
        let misses: Vec<_> =
            layers.iter().flat_map(|uses| window.place(uses, |misses| misses.len() * 3 / 5).0).collect();
        missed = misses.iter().filter(|miss| settle(miss.expert)).count();
        window.end();
        vacant += spill.vacate.iter().filter(|&&expert| std::mem::take(&mut in_ram[expert])).count();
        if index >= SETTLING {
            totals = [totals[0] + misses.len(), totals[1] + missed];
        }
    }
    totals.map(|total| total as f64 / (windows.len() - SETTLING) as f64).into()
}

#[test]
fn the_disk_is_spared_if_ram_and_the_gpu_hold_every_expert_between_them() {
    let (ample, _) = misses(ALL);
    // With less room, the coldest fourth of the experts are on the disk.
    for (spare, most_on_disk) in [(600, 0.1), (4000, 0.0), (-6000, 0.1 * ample)] {
        let (all, on_disk) = misses((ALL - SLOTS).strict_add_signed(spare));
        println!("room for {spare} more than all: {all:.0} misses against {ample:.0}, and {on_disk:.1} on the disk");
        assert!(all < 1.03 * ample && on_disk <= most_on_disk, "{spare}");
    }
}
