//! The table's rows, and their Markdown.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const HEADER: &str = "| Case | Device | Sizes | Decoding, small | Decoding, large | Prompt, small | Prompt, large |\n\
                          |---|---|---|--:|--:|--:|--:|";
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
        let sizes: Vec<_> = self.prompts.iter().map(|figure| figure.size.to_string()).collect();
        write!(f, "| {} | {} | {} |", self.case, self.device, sizes.join(", "))?;
        self.figures()
            .try_for_each(|figure| write!(f, " {:.0} ({:.0}%) |", figure.tokens_per_second, 100.0 * figure.share))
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
