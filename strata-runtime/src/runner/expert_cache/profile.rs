//! Remembers which experts were cached, so that the next run can start with them.
//!
//! A profile is little-endian words: a tag, a version, the layer count, each rank's owners, and a checksum of those.

use std::io::ErrorKind;
use std::path::Path;

use super::ExpertCache;
use crate::runner::error::Result;

const HEADER: [u32; 2] = [u32::from_le_bytes(*b"STXP"), 1];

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

impl ExpertCache {
    /// Fills the empty cache from a profile. One that is missing or does not fit leaves it empty.
    pub(super) fn load_profile(&mut self, path: &Path) -> Result<()> {
        let counts: Vec<_> = self.layers.iter().map(|layer| layer.experts.count).collect();
        let layers = match std::fs::read(path).map(|bytes| decode(&bytes, &counts)) {
            Ok(Some(layers)) => layers,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            _ => {
                // It may be some other file altogether, so it is not replaced either.
                tracing::warn!(
                    "ignoring {}, which is damaged or no expert profile of this model: delete it",
                    path.display()
                );
                self.profile = None;
                return Ok(());
            }
        };
        self.leave_free(0)?;
        let (mut owners, mut transfers) = (vec![0; self.slot_count * counts.len()], Vec::new());
        for (index, experts) in layers.into_iter().enumerate() {
            for (rank, expert) in experts.into_iter().take(self.slot_count).enumerate() {
                transfers.push(self.transfer(index, self.slot(index, rank), expert..expert + 1));
                owners[rank * counts.len() + index] = expert as u32 + 1;
            }
        }
        self.fill_slots(&transfers, &owners)
    }

    fn save_profile(&self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let owners = self.owners.read(0, self.slot_count * self.layers.len())?;
        let partial = path.with_added_extension("partial");
        std::fs::write(&partial, encode(&owners, self.layers.len()))?;
        Ok(std::fs::rename(partial, path)?)
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        if let Some(path) = &self.profile
            && let Err(error) = self.save_profile(path)
        {
            tracing::warn!("could not save the expert profile {}: {error}", path.display());
        }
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
