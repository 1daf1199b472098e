//! The table's rows, as lines of CSV. No field holds a comma or a quotation mark.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const HEADER: &str = "case,device,small_tokens,large_tokens,\
                          decode_small,decode_small_percent,decode_large,decode_large_percent,\
                          prefill_small,prefill_small_percent,prefill_large,prefill_large_percent";
/// How many rows of each device are listed as its worst.
const WORST: usize = 6;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Figure {
    /// The prompt's length, or the depth.
    pub size: usize,
    pub tokens_per_second: f64,
    /// Of the hardware's limit.
    pub share: f64,
}

/// One case on one device. Each list has the small size and then the large.
#[derive(Default, Serialize, Deserialize)]
pub struct Row {
    pub case: String,
    pub device: String,
    pub decoding: Vec<Figure>,
    pub prompts: Vec<Figure>,
}

impl Row {
    fn figures(&self) -> impl Iterator<Item = &Figure> {
        self.decoding.iter().chain(&self.prompts)
    }

    /// The harmonic mean of its shares, in which one very low share is not hidden.
    fn mean_share(&self) -> f64 {
        self.figures().count() as f64 / self.figures().map(|figure| figure.share.recip()).sum::<f64>()
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{},{}", self.case, self.device)?;
        self.prompts.iter().try_for_each(|figure| write!(f, ",{}", figure.size))?;
        for figure in self.figures() {
            write!(f, ",{:.0},", figure.tokens_per_second)?;
            // A rate above the limit shows that the limit was wrong for this case, so its share would mean nothing.
            if figure.share <= 1.0 {
                write!(f, "{:.0}", 100.0 * figure.share)?;
            }
        }
        Ok(())
    }
}

/// A sentence that names a device's rows with the lowest shares.
pub fn worst(rows: &[Row], device: &str) -> String {
    let mut rows: Vec<_> = rows.iter().filter(|row| row.device == device).collect();
    rows.sort_by(|a, b| a.mean_share().total_cmp(&b.mean_share()));
    let named: Vec<_> =
        rows.iter().take(WORST).map(|row| format!("{} ({:.0}%)", row.case, 100.0 * row.mean_share())).collect();
    format!("Worst on {device}, by the harmonic mean of a row's shares: {}.", named.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_fills_the_columns_and_gives_no_share_above_the_limit() {
        let figure = |size, tokens_per_second, share| Figure { size, tokens_per_second, share };
        let row = Row {
            case: "dense BF16".into(),
            device: "cpu".into(),
            decoding: vec![figure(23, 537.2, 1.0), figure(211, 753.0, 1.4)],
            prompts: vec![figure(23, 3168.0, 0.404), figure(211, 5259.0, 0.67)],
        };
        assert_eq!(row.to_string(), "dense BF16,cpu,23,211,537,100,753,,3168,40,5259,67");
        assert_eq!(row.to_string().split(',').count(), HEADER.split(',').count());
    }
}
