//! Remembers which experts were cached, so that the next run can start with them.
//!
//! A profile is little-endian words: a tag, a version, the layer count, rows with a word for each layer, and a checksum
//! of all those. A row's word is one more than an expert of that layer, or zero.

use std::io::ErrorKind;
use std::path::Path;

use super::directory::Directory;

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

/// Gives the experts of the profile at `path` slots in an empty directory, as far as it has room.
///
/// False if the file is damaged or another model's. It may be some other file altogether, so it must not be replaced.
pub(super) fn load(path: &Path, directory: &mut Directory) -> bool {
    let counts: Vec<_> = directory.layers.iter().map(|layer| layer.count).collect();
    let layers = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return true,
        bytes => bytes.ok().and_then(|bytes| decode(&bytes, &counts)),
    };
    let Some(layers) = layers else {
        tracing::warn!("ignoring {}, which is damaged or no expert profile of this model: delete it", path.display());
        return false;
    };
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
    true
}

pub(super) fn save(path: &Path, directory: &Directory) -> std::io::Result<()> {
    let mut layers = vec![Vec::new(); directory.layers.len()];
    for expert in directory.usable().filter_map(|slot| directory.owner(slot)) {
        let layer = directory.layer_of(expert);
        layers[layer].push((expert - directory.experts_of(layer).start) as u32 + 1);
    }
    let rows = 0..layers.iter().map(Vec::len).max().unwrap_or(0);
    let words: Vec<_> = rows.flat_map(|row| layers.iter().map(move |layer| *layer.get(row).unwrap_or(&0))).collect();
    path.parent().map(std::fs::create_dir_all).transpose()?;
    // Two processes may run one model, and end together.
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    std::fs::write(&partial, encode(&words, layers.len()))?;
    std::fs::rename(partial, path)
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
