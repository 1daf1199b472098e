//! Where the host finds the experts that it may be asked for.

use crate::matmul::ExpertShape;
use crate::ops::{InvalidOp, check_routing};

/// A layer's routed experts in host memory.
#[derive(Clone, Copy, Debug)]
pub struct HostLayer {
    /// Their sizes and formats, which must be quantised if the host is asked for any.
    pub shape: ExpertShape,
    /// How many there are.
    pub count: usize,
    /// How many a row uses.
    pub active: usize,
    /// The first one's blob.
    pub blobs: *const u8,
    /// From one blob to the next.
    pub blob_bytes: usize,
}

// SAFETY: the blobs are only read, and whoever starts the threads vouches for them.
unsafe impl Send for HostLayer {}
// SAFETY: as above.
unsafe impl Sync for HostLayer {}

impl HostLayer {
    pub(super) fn check(&self) -> Result<(), InvalidOp> {
        let checked = check_routing(self.count, self.active).and_then(|()| self.shape.check());
        checked.map_err(|reason| InvalidOp { op: "experts", reason })
    }

    pub(super) fn blob(&self, expert: usize) -> &[u8] {
        assert!(expert < self.count);
        // SAFETY: the layer is a borrowed blob, or belongs to the threads, whose starter vouches for the blobs.
        unsafe { std::slice::from_raw_parts(self.blobs.add(expert * self.blob_bytes), self.blob_bytes) }
    }
}
