//! Carries rows of the residual from one shard to the next.
//!
//! They go through pinned RAM, since gaming cards cannot reach each other's memory. The two queues order the copies
//! between themselves, so the host waits for neither.

use strata_kernels::{Buffer, Device, Fence};

use crate::runner::error::Result;

/// Room for the rows of one window. Each [`Self::send`] replaces them.
pub(crate) struct Crossing {
    memory: Buffer,
    /// The end of the last copy into the memory, and of the last one out of it.
    filled: Option<Fence>,
    taken: Option<Fence>,
}

impl Crossing {
    pub fn new(memory: Buffer) -> Self {
        Self { memory, filled: None, taken: None }
    }

    /// Queues a copy of `rows` on the earlier shard's device, behind any that still read the last ones.
    pub fn send(&mut self, device: &Device, rows: &Buffer) -> Result<()> {
        self.taken.iter().try_for_each(|fence| device.wait_for(fence))?;
        device.copy(&self.memory.slice(..rows.bytes()), rows)?;
        self.filled = Some(device.fence()?);
        Ok(())
    }

    /// Queues the filling of `rows` on the later shard's device, from a byte offset in what was last sent.
    pub fn receive(&mut self, device: &Device, offset: usize, rows: &Buffer) -> Result<()> {
        self.filled.iter().try_for_each(|fence| device.wait_for(fence))?;
        device.copy(rows, &self.memory.part(offset, rows.bytes()))?;
        self.taken = Some(device.fence()?);
        Ok(())
    }
}
