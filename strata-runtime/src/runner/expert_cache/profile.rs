//! Remembers which experts were cached, so that the next run can start with them.
//!
//! A profile is little-endian words: a tag, a version, the layer count, rows with a word for each layer, and a checksum
//! of all those. A row's word is one more than an expert of that layer, or zero.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::directory::Directory;
use crate::runner::forward::program::Program;

const HEADER: [u32; 2] = [u32::from_le_bytes(*b"STXP"), 1];
/// A profile's experts count as used once, a while ago.
const STARTING_DEMAND: [f32; 3] = [0.0, 0.5, 1.0];

fn encode(owners: &[u32], layers: usize) -> Vec<u8> {
    let words = HEADER.into_iter().chain([layers as u32]).chain(owners.iter().copied());
    let mut bytes: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Each layer's experts, if the profile is whole and fits layers with these counts.
fn decode(bytes: &[u8], counts: &[usize]) -> Option<Vec<Vec<usize>>> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let owners = words.get(HEADER.len() + 1..words.len().checked_sub(1)?)?;
    let layer = |(index, &count): (usize, &usize)| {
        let owners = owners.iter().skip(index).step_by(counts.len());
        let experts: Vec<_> = owners.filter_map(|owner| Some(owner.checked_sub(1)? as usize)).collect();
        (experts.len() <= count && experts.iter().all(|&expert| expert < count)).then_some(experts)
    };
    (encode(owners, counts.len()) == bytes).then(|| counts.iter().enumerate().map(layer).collect())?
}

/// A profile's file. It is of the whole model, and each cache of a split reads and writes its own layers in it.
pub(super) struct Profile {
    path: PathBuf,
    /// The experts in each of the model's layers.
    counts: Vec<usize>,
    first_layer: usize,
}

impl Profile {
    /// Gives the experts of the profile at `path` slots in an empty directory, as far as it has room.
    ///
    /// `None` if the file is damaged or another model's. It may be some other file altogether, so it must not be replaced.
    pub fn load(path: &Path, program: &Program, directory: &mut Directory) -> Option<Self> {
        let (counts, first_layer) = (program.all_experts.clone(), program.model.layers_before);
        let profile = Self { path: path.to_owned(), counts, first_layer };
        let Some(layers) = profile.read() else {
            tracing::warn!(
                "ignoring {}, which is damaged or no expert profile of this model: delete it",
                path.display()
            );
            return None;
        };
        let layers = &layers[first_layer..];
        for pool in 0..directory.pools.len() {
            let rows = 0..layers.iter().map(Vec::len).max().unwrap_or(0);
            let places = rows.flat_map(|row| directory.pools[pool].iter().map(move |&layer| (row, layer)));
            let experts =
                places.filter_map(|(row, layer)| Some(directory.experts_of(layer).start + layers[layer].get(row)?));
            let slots = directory.usable().filter(|&slot| directory.pool_of_slot(slot) == pool);
            for (expert, slot) in experts.zip(slots).collect::<Vec<_>>() {
                directory.demand.credit(expert, STARTING_DEMAND);
                directory.put(expert, slot);
            }
        }
        Some(profile)
    }

    /// It only warns if it cannot.
    pub fn save(&self, directory: &Directory) {
        let mut layers = self.read().unwrap_or_else(|| vec![Vec::new(); self.counts.len()]);
        let own = &mut layers[self.first_layer..][..directory.layers.len()];
        own.fill(Vec::new());
        for expert in directory.usable().filter_map(|slot| directory.owner(slot)) {
            let layer = directory.layer_of(expert);
            own[layer].push(expert - directory.experts_of(layer).start);
        }
        if let Err(error) = self.write(&layers) {
            tracing::warn!("could not save the expert profile {}: {error}", self.path.display());
        }
    }

    /// Each layer's experts, which are none if there is no file yet.
    fn read(&self) -> Option<Vec<Vec<usize>>> {
        match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Some(vec![Vec::new(); self.counts.len()]),
            bytes => decode(&bytes.ok()?, &self.counts),
        }
    }

    fn write(&self, layers: &[Vec<usize>]) -> std::io::Result<()> {
        let rows = 0..layers.iter().map(Vec::len).max().unwrap_or(0);
        let word = |row: usize, layer: &[usize]| layer.get(row).map_or(0, |&expert| expert as u32 + 1);
        let words: Vec<_> = rows.flat_map(|row| layers.iter().map(move |layer| word(row, layer))).collect();
        self.path.parent().map(std::fs::create_dir_all).transpose()?;
        // Two processes may run one model, and end together.
        let partial = self.path.with_added_extension(format!("{}.partial", std::process::id()));
        std::fs::write(&partial, encode(&words, layers.len()))?;
        std::fs::rename(partial, &self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_profile_of_the_same_model_is_read() {
        let bytes = encode(&[3, 0, 1, 8], 2);
        assert_eq!(decode(&bytes, &[4, 8]), Some(vec![vec![2, 0], vec![7]]));
        assert_eq!(decode(&bytes, &[4, 7]), None);
        assert_eq!(decode(&bytes, &[8]), None);
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert_eq!((decode(&damaged, &[4, 8]), decode(&bytes[..at], &[4, 8])), (None, None), "byte {at}");
        }
    }
}
