//! Which of the published Flash-Next files suits this machine.

use anyhow::Result;
use strata_runtime::runner::{Fit, Footprint};

use crate::hub::Hub;
use crate::hub::names::{self, FLASH_NEXT, Name};
use crate::machine::{self, Machine};
use crate::terminal::note;

/// Of Flash-Next's weights, those that are not experts. They always live on the GPU.
const DENSE_BYTES: u64 = 3_600_000_000;
const DRAFT_BYTES: u64 = 2_800_000_000;
/// What all the downloads share: the n-gram table, the draft layer and the tower.
const SHARED_BYTES: u64 = 28_800_000_000 + DRAFT_BYTES + 900_000_000;

/// One of the files, and how it would fare here.
pub struct Candidate {
    pub name: String,
    pub download_bytes: u64,
    pub fit: Fit,
    pub disk: Disk,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Disk {
    Downloaded,
    HasRoom,
    /// This many more bytes must be freed.
    Lacks(u64),
}

/// The files, fastest first.
pub fn candidates(machine: &Machine, hub: &Hub) -> Result<Vec<Candidate>> {
    let is_downloaded = |quant| Name::parse(&names::flash_next(quant)).is_ok_and(|name| hub.find(&name).is_some());
    let shared = if FLASH_NEXT.iter().any(|(quant, _)| is_downloaded(quant)) { 0 } else { SHARED_BYTES };
    let room = machine::free_disk(&hub.root)? + hub.unfinished_bytes(names::FLASH_NEXT_REPO);
    let candidate = |(quant, weights): (_, u64)| {
        let disk = match (weights + shared).saturating_sub(room) {
            _ if is_downloaded(quant) => Disk::Downloaded,
            0 => Disk::HasRoom,
            lacking => Disk::Lacks(lacking),
        };
        let fit = fit(weights, machine.usable_gpu_memory(), machine.ram);
        Candidate { name: names::flash_next(quant), download_bytes: weights + SHARED_BYTES, fit, disk }
    };
    Ok(FLASH_NEXT.map(candidate).into())
}

fn fit(weights: u64, gpu_memory: u64, ram: u64) -> Fit {
    Footprint::estimate(DENSE_BYTES, weights + DRAFT_BYTES - DENSE_BYTES).fit(gpu_memory, ram)
}

/// The most precise file that the GPU holds whole, or else the fastest that fits at all. Downloaded ones go first.
pub fn best(candidates: &[Candidate]) -> Option<&Candidate> {
    [Disk::Downloaded, Disk::HasRoom].into_iter().find_map(|disk| {
        let mut possible = candidates.iter().filter(|file| file.disk == disk && !matches!(file.fit, Fit::NeedsRam(_)));
        possible.clone().rfind(|file| file.fit == Fit::Gpu).or(possible.next())
    })
}

/// The model for a command that names none.
pub fn default_name(hub: &Hub) -> Result<String> {
    let candidates = candidates(&Machine::probe()?, hub)?;
    let Some(Candidate { name, .. }) = best(&candidates) else {
        let lacking = if matches!(candidates[0].fit, Fit::NeedsRam(_)) { "RAM" } else { "free disk" };
        note!("Using the tiny smollm2: Flash-Next needs more {lacking} (see `strata doctor`).");
        return Ok(names::SMOLLM2.to_owned());
    };
    note!("Using {name}; -m chooses another model.");
    Ok(name.clone())
}

#[cfg(test)]
mod tests {
    use super::Disk::{Downloaded, HasRoom, Lacks};
    use super::*;

    fn chosen(gpu_gib: u64, ram_gib: u64, disks: [Disk; 4]) -> Option<String> {
        let candidate = |((quant, weights), disk): ((&str, u64), Disk)| {
            let fit = fit(weights, gpu_gib << 30, ram_gib << 30);
            Candidate { name: quant.to_owned(), download_bytes: weights, fit, disk }
        };
        let candidates: Vec<_> = FLASH_NEXT.into_iter().zip(disks).map(candidate).collect();
        best(&candidates).map(|file| file.name.clone())
    }

    #[test]
    fn the_choice_follows_the_memory() {
        assert_eq!(chosen(12, 64, [HasRoom; 4]).unwrap(), "q2_0");
        assert_eq!(chosen(0, 64, [HasRoom; 4]).unwrap(), "q2_0");
        assert_eq!(chosen(80, 16, [HasRoom; 4]).unwrap(), "iq3_s");
        assert_eq!(chosen(24, 32, [HasRoom; 4]), None);
    }

    #[test]
    fn the_choice_follows_the_disk() {
        assert_eq!(chosen(80, 16, [HasRoom, HasRoom, Lacks(1), Lacks(9)]).unwrap(), "iq2_xs");
        assert_eq!(chosen(12, 64, [HasRoom, HasRoom, Downloaded, HasRoom]).unwrap(), "iq3_xxs");
        assert_eq!(chosen(12, 64, [Lacks(1); 4]), None);
    }
}
