//! The workspace once it is allocated, and the host memory through which a window's inputs and results pass.

use strata_kernels::{Buffer, Device};

use crate::runner::error::Result;
use crate::runner::forward::workspace::{MAX_ROWS, Results, ngram_width};
use crate::runner::memory::staging::Staging;
use crate::runner::plan::Plan;

pub(crate) struct Workspace {
    pub(super) memory: Buffer,
    /// The part of it that describes the current generated window's rows.
    pub table: Buffer,
    /// That of generated windows. A chunk has its own.
    pub(super) scratch: Buffer,
    pub(super) results: Buffer,
    table_staging: Staging,
    pub(super) ngram_staging: Staging,
}

impl Workspace {
    pub(super) fn allocate(Plan { program, budget, .. }: &Plan, device: &Device) -> Result<Self> {
        let (memory, layout) = (device.allocate(budget.workspace.memory)?, &program.workspace);
        let ngram_bytes = budget.chunk.max(MAX_ROWS) * ngram_width(&program.model) * program.activation_bytes;
        Ok(Self {
            table: memory.part(layout.table, layout.table_bytes),
            memory,
            scratch: device.allocate(budget.workspace.scratch)?,
            results: device.allocate_host(size_of::<Results>())?,
            table_staging: Staging::new(device, layout.table_bytes)?,
            ngram_staging: Staging::new(device, ngram_bytes)?,
        })
    }

    /// Has `write` make the next window's table and say how many bytes that reaches, and queues its upload.
    pub fn send_table(&mut self, write: impl FnOnce(&mut [u8]) -> usize) -> Result<()> {
        self.send_table_to(&self.table.clone(), write)
    }

    /// The same for a chunk, which has a table of its own.
    pub fn send_table_to(&mut self, table: &Buffer, write: impl FnOnce(&mut [u8]) -> usize) -> Result<()> {
        self.table_staging.send_with(table, |bytes| Ok(write(bytes)))
    }

    /// # Safety
    /// No work that samples or drafts may run while the result lives.
    pub unsafe fn results(&self) -> &Results {
        // SAFETY: the buffer is aligned host memory of this size, any bytes make `Results`, and nothing writes them.
        unsafe { &*self.results.host_pointer() }
    }
}
