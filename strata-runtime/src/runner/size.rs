//! Sizes in messages.

use std::fmt;

/// A number of bytes for people to read, rounded up.
pub(super) struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.div_ceil(1 << 20) {
            mebibytes @ ..1024 => write!(f, "{mebibytes} MiB"),
            mebibytes => write!(f, "{:.1} GiB", (mebibytes * 10).div_ceil(1024) as f64 / 10.0),
        }
    }
}
