//! Remembers which experts were cached, so that the next run can start with them.
//!
//! A profile is little-endian words: a tag, a version, the layer count, the slots' owners, and a checksum of those.

use std::io::ErrorKind;
use std::path::Path;

use super::slots::{Admission, Owners};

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

/// What the profile at `path` puts in the first `slots` slots of layers with these counts of experts.
///
/// `None` if it is damaged or another model's. It may be some other file altogether, so it must not be replaced.
pub(super) fn load(path: &Path, counts: &[usize], slots: usize) -> Option<Vec<Admission>> {
    let layers = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => decode(&bytes.ok()?, counts)?,
    };
    let admissions = layers.into_iter().enumerate().flat_map(|(layer, experts)| {
        experts.into_iter().take(slots).enumerate().map(move |(slot, expert)| Admission { layer, expert, slot })
    });
    Some(admissions.collect())
}

pub(super) fn save(path: &Path, owners: &Owners) -> std::io::Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    // Two processes may run one model, and end together.
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    std::fs::write(&partial, encode(&owners.words, owners.layers))?;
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
