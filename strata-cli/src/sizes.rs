//! Counts as people write them.

use anyhow::{Context, Result, ensure};

/// Reads `4096`, `128k` or `1m`. As in models' own descriptions, a `k` is 1,024 tokens.
pub fn tokens(text: &str) -> Result<usize> {
    let lower = text.trim().to_ascii_lowercase();
    let with_unit =
        [('k', 1 << 10), ('m', 1 << 20)].into_iter().find_map(|(unit, size)| Some((lower.strip_suffix(unit)?, size)));
    let (number, size) = with_unit.unwrap_or((&lower, 1));
    let count = number.parse().ok().and_then(|number: usize| number.checked_mul(size));
    count.context("expected a whole number of tokens, such as 4096 or 128k")
}

/// Reads one number of a list, which may have spaces after its commas.
pub fn count(text: &str) -> Result<usize> {
    text.trim().parse().ok().context("expected a whole number")
}

/// The length of a context, which holds at least a token and its answer.
pub fn context(text: &str) -> Result<u32> {
    let count = tokens(text)?;
    ensure!(count >= 2, "a context holds at least 2 tokens; leave the flag out for the model's own length");
    count.try_into().ok().context("no model has so long a context")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_k_is_1024_tokens() {
        let read = ["4096", "128k", "128K", "1m"].map(|text| super::tokens(text).unwrap());
        assert_eq!(read, [4096, 131_072, 131_072, 1_048_576]);
        for text in ["", "k", "-1", "1.5k", "12GiB", "99999999999999999m"] {
            assert!(super::tokens(text).is_err(), "{text}");
        }
    }
}
