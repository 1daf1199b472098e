//! Which of the models that have short names suits this machine.

use anyhow::Result;
use strata_model::layers::Ffn;
use strata_model::{Model, Tensor};
use strata_runtime::runner::{Fit, Footprint};

use crate::hub::Hub;
use crate::hub::catalog::{self, CATALOG, Entry, FLASH_NEXT, SMOLLM2};
use crate::hub::names::Name;
use crate::machine::{self, Machine};
use crate::terminal::note;

/// One of the files, and how it would fare here.
pub struct Candidate {
    pub entry: &'static Entry,
    pub fit: Fit,
    /// How it would fare on all the GPUs, if there are several and one cannot hold it.
    pub split_fit: Option<Fit>,
    pub disk: Disk,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Disk {
    Downloaded,
    HasRoom,
    /// This many more bytes must be freed.
    Lacks(u64),
}

/// The catalogue's files, in its order.
pub fn candidates(machine: &Machine, hub: &Hub) -> Result<Vec<Candidate>> {
    let is_downloaded = |entry: &Entry| Name::parse(&entry.name()).is_ok_and(|name| hub.find(&name).is_some());
    let free = machine::free_disk(&hub.root)?;
    let candidate = |entry: &'static Entry| {
        let shared = if catalog::family(entry.family).any(is_downloaded) { entry.other_bytes } else { 0 };
        let disk = match entry.download_bytes().saturating_sub(shared + free + hub.unfinished_bytes(entry.repo)) {
            _ if is_downloaded(entry) => Disk::Downloaded,
            0 => Disk::HasRoom,
            lacking => Disk::Lacks(lacking),
        };
        Candidate {
            entry,
            fit: fit(entry.dense_bytes, entry.expert_bytes, machine.usable_gpu_memory(), machine.ram),
            split_fit: split_fit(entry, &machine.usable_gpus().collect::<Vec<_>>(), machine.ram),
            disk,
        }
    };
    Ok(CATALOG.iter().map(candidate).collect())
}

/// How a model that is on the disk would fare here.
pub fn fit_model(model: &Model, machine: &Machine) -> Fit {
    let table = model.ple().map_or(0, |ple| ple.table.bytes());
    let weights = model.tensors().iter().map(Tensor::bytes).sum::<usize>().saturating_sub(table);
    let experts = model.layers.iter().map(|layer| match &layer.ffn {
        Ffn::Moe(moe) => moe.count * moe.blob_layout().1,
        Ffn::Dense(_) => 0,
    });
    let experts = experts.sum::<usize>().min(weights);
    fit((weights - experts) as u64, experts as u64, machine.usable_gpu_memory(), machine.ram)
}

fn fit(dense: u64, experts: u64, gpu_memory: u64, ram: u64) -> Fit {
    Footprint::estimate(dense, experts).fit(gpu_memory, ram)
}

fn split_fit(entry: &Entry, gpus: &[u64], ram: u64) -> Option<Fit> {
    let fit = |gpu_memory| fit(entry.dense_bytes, entry.expert_bytes, gpu_memory, ram);
    (gpus.len() > 1 && gpus.iter().all(|&gpu| fit(gpu) != Fit::Gpu))
        .then(|| fit(Footprint::joint_memory(gpus.iter().copied())))
}

/// Of the most capable family that fits, the most precise file that the GPU holds whole, or else the fastest. Files
/// that are downloaded go first, and then those that use the GPU.
pub fn best<'a>(candidates: impl DoubleEndedIterator<Item = &'a Candidate> + Clone) -> Option<&'a Candidate> {
    [Disk::Downloaded, Disk::HasRoom].into_iter().find_map(|disk| {
        let possible = || {
            candidates
                .clone()
                .filter(move |file| file.disk == disk && !matches!(file.fit, Fit::NeedsRam(_) | Fit::GpuAndDisk(_)))
        };
        let first = possible().find(|file| file.fit != Fit::Ram).or(possible().next())?;
        possible().rfind(|file| file.fit == Fit::Gpu && file.entry.family == first.entry.family).or(Some(first))
    })
}

/// The model for a command that names none. A smaller model is taken only once the user has downloaded it.
pub fn default_name(hub: &Hub) -> Result<String> {
    let candidates = candidates(&Machine::probe()?, hub)?;
    let best = best(candidates.iter());
    if let Some(best) = best.filter(|best| best.disk == Disk::Downloaded || best.entry.family == FLASH_NEXT) {
        note!("Using {}; -m chooses another model.", best.entry.name());
        return Ok(best.entry.name());
    }
    let better = best.map_or(String::new(), |best| format!(", but {} does", best.entry.name()));
    note!("Using the tiny smollm2. Flash-Next does not fit this machine{better} (see `strata doctor`).");
    Ok(SMOLLM2.to_owned())
}

#[cfg(test)]
mod tests {
    use super::Disk::{Downloaded, HasRoom, Lacks};
    use super::*;

    /// `disks` is for Flash-Next's four files, and its last entry for the other models too.
    fn chosen(gpu_gib: u64, ram_gib: u64, disks: [Disk; 4]) -> Option<String> {
        let candidate = |(index, entry): (usize, &'static Entry)| {
            let fit = fit(entry.dense_bytes, entry.expert_bytes, gpu_gib << 30, ram_gib << 30);
            Candidate { entry, fit, split_fit: None, disk: disks[index.min(3)] }
        };
        let candidates: Vec<_> = CATALOG.iter().enumerate().map(candidate).collect();
        best(candidates.iter()).map(|file| file.entry.name())
    }

    #[test]
    fn the_choice_follows_the_memory() {
        for (gpu_gib, ram_gib, name) in [
            (12, 64, "flash-next:q2_0"),
            (0, 64, "flash-next:q2_0"),
            (80, 16, "flash-next:iq3_s"),
            (12, 31, "flash-next:q2_0"),
            (16, 27, "flash-next:q2_0"),
            (12, 23, "flash-next-coder"),
            (12, 15, "qwen3.6-35b"),
            (0, 31, "qwen3.6-35b"),
            (23, 15, "flash-next-coder"),
            (8, 15, "qwen3.5-4b"),
            (0, 15, "qwen3.5-4b"),
        ] {
            assert_eq!(chosen(gpu_gib, ram_gib, [HasRoom; 4]).unwrap(), name, "{gpu_gib} and {ram_gib} GiB");
        }
        assert_eq!(chosen(0, 2, [HasRoom; 4]), None);
    }

    #[test]
    fn several_cards_count_together_where_one_is_too_small() {
        let fit =
            |gpus: &[u64]| split_fit(&CATALOG[0], &gpus.iter().map(|gib| gib << 30).collect::<Vec<_>>(), 64 << 30);
        assert_eq!([fit(&[24]), fit(&[12, 80])], [None, None]);
        assert_eq!([fit(&[24, 24]), fit(&[16, 16, 16])], [Some(Fit::Gpu); 2]);
        assert_eq!([fit(&[12, 12]), fit(&[11; 8])], [Some(Fit::GpuAndRam); 2]);
    }

    #[test]
    fn the_choice_follows_the_disk() {
        assert_eq!(chosen(80, 16, [HasRoom, HasRoom, Lacks(1), Lacks(9)]).unwrap(), "flash-next:iq2_xs");
        assert_eq!(chosen(12, 64, [HasRoom, HasRoom, Downloaded, HasRoom]).unwrap(), "flash-next:iq3_xxs");
        assert_eq!(chosen(12, 64, [Lacks(1); 4]), None);
    }
}
