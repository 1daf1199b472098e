//! Guesses that text is being copied: finds where the last few tokens occurred before, and proposes what followed.

/// The lengths of the endings that are looked up, longest first. A longer match is a better guess.
pub(super) const MATCH_LENGTHS: [usize; 3] = [12, 6, 3];

/// A sequence's tokens, indexed by their short runs.
pub(super) struct Lookup {
    tokens: Vec<u32>,
    /// For each length and hash, the index that followed the latest such run. Zero is none. Collisions overwrite.
    follower: [Vec<u32>; MATCH_LENGTHS.len()],
}

impl Lookup {
    pub(super) fn new(prompt: &[u32]) -> Self {
        let buckets = (2 * prompt.len()).next_power_of_two().max(1 << 14);
        let mut lookup = Self { tokens: Vec::new(), follower: MATCH_LENGTHS.map(|_| vec![0; buckets]) };
        lookup.extend(prompt);
        lookup
    }

    pub(super) fn extend(&mut self, tokens: &[u32]) {
        for &token in tokens {
            // A run is entered only once it has a follower, so the present ending never finds itself.
            for (table, length) in self.follower.iter_mut().zip(MATCH_LENGTHS) {
                if let Some(ending) = ending(&self.tokens, length) {
                    let bucket = bucket(ending, table.len());
                    table[bucket] = self.tokens.len() as u32;
                }
            }
            self.tokens.push(token);
        }
    }

    /// Returns the place of the match's length in [`MATCH_LENGTHS`], and `count` tokens.
    pub(super) fn guess(&self, count: usize) -> Option<(usize, Vec<u32>)> {
        self.follower.iter().zip(MATCH_LENGTHS).enumerate().find_map(|(class, (table, length))| {
            let ending = ending(&self.tokens, length)?;
            let (before, after) = self.tokens.split_at(table[bucket(ending, table.len())] as usize);
            // A match that is nearer than `count` tokens is a loop, so it goes round again.
            before.ends_with(ending).then(|| (class, after.iter().cycle().take(count).copied().collect()))
        })
    }
}

fn ending(tokens: &[u32], length: usize) -> Option<&[u32]> {
    Some(&tokens[tokens.len().checked_sub(length)?..])
}

fn bucket(run: &[u32], buckets: usize) -> usize {
    let hash = run.iter().fold(0u64, |hash, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (hash >> 32) as usize & (buckets - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proposes_what_followed_the_longest_match() {
        let mut lookup = Lookup::new(&[1, 2, 3, 4, 5, 6, 70, 71, 9, 4, 5, 6, 80, 81]);
        assert_eq!(lookup.guess(2), None);
        lookup.extend(&[1, 2, 3, 4, 5, 6]);
        assert_eq!(lookup.guess(2), Some((1, vec![70, 71])));
    }

    #[test]
    fn continues_a_loop() {
        assert_eq!(Lookup::new(&[7, 8, 7, 8, 7]).guess(5), Some((2, vec![8, 7, 8, 7, 8])));
    }
}
