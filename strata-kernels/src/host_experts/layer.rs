//! Where the host finds the experts that it may be asked for.

use std::sync::Arc;

use crate::matmul::ExpertShape;
use crate::ops::{InvalidOp, check_routing};

/// An expert's packed weights, which stay as they are while this is held.
pub type Blob = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Gives the threads the experts that they are asked for.
pub trait BlobSource: Send + Sync {
    /// Hears of an expert before [`Self::blob`] is called for any of its request's.
    fn prefetch(&self, _layer: usize, _expert: usize) {}

    /// It may take as long as a disk does.
    fn blob(&self, layer: usize, expert: usize) -> Blob;
}

/// A layer's routed experts.
#[derive(Clone, Copy, Debug)]
pub struct HostLayer {
    /// Their sizes and formats, which must be quantised if the host is asked for any.
    pub shape: ExpertShape,
    /// How many there are.
    pub count: usize,
    /// How many a row uses.
    pub active: usize,
}

impl HostLayer {
    pub(super) fn check(&self) -> Result<(), InvalidOp> {
        let checked = check_routing(self.count, self.active).and_then(|()| self.shape.check());
        checked.map_err(|reason| InvalidOp { op: "experts", reason })
    }
}
