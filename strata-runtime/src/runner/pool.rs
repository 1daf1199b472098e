//! The device memory that sequences share, handed out in runs of equal blocks.
//!
//! It is taken from the device in slabs as they are needed. A block can be reused as soon as it is dropped, because
//! all work on it goes through one queue.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use strata_kernels::{Buffer, Device, Error};

use super::error::Result;

#[derive(Clone)]
pub(super) struct Pool(Arc<Mutex<Slabs>>);

struct Slabs {
    /// A queue of its own, so that allocating does not wait for a running window.
    device: Device,
    block_bytes: usize,
    slab_blocks: usize,
    /// How many more blocks may be taken from the device.
    unallocated: usize,
    /// Free blocks in the slabs.
    vacant: usize,
    slabs: Vec<Slab>,
}

struct Slab {
    buffer: Buffer,
    used: Vec<bool>,
}

/// Adjacent blocks, which return to the pool when dropped.
pub(super) struct Lease {
    pool: Pool,
    slab: usize,
    blocks: Range<usize>,
    address: usize,
}

impl Pool {
    /// A pool of `blocks` in all, whose longest lease is `longest`.
    pub fn new(device: &Device, block_bytes: usize, blocks: usize, longest: usize) -> Result<Self> {
        let slab_blocks = (4 * longest).max(32);
        let device = device.second_queue()?;
        let slabs = Slabs { device, block_bytes, slab_blocks, unallocated: blocks, vacant: 0, slabs: Vec::new() };
        Ok(Self(Arc::new(Mutex::new(slabs))))
    }

    fn lock(&self) -> MutexGuard<'_, Slabs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn available_bytes(&self) -> usize {
        let slabs = self.lock();
        (slabs.unallocated + slabs.vacant) * slabs.block_bytes
    }

    pub fn owns(&self, lease: &Lease) -> bool {
        Arc::ptr_eq(&self.0, &lease.pool.0)
    }

    /// Leases the first run of `count` free blocks, if there is one.
    pub fn lease(&self, count: usize) -> Result<Option<Lease>> {
        let mut slabs = self.lock();
        loop {
            let gap = |slab: &Slab| slab.used.windows(count).position(|blocks| !blocks.contains(&true));
            if let Some((slab, first)) = slabs.slabs.iter().enumerate().find_map(|(i, slab)| Some((i, gap(slab)?))) {
                slabs.vacant -= count;
                slabs.slabs[slab].used[first..first + count].fill(true);
                let start: *mut u8 =
                    slabs.slabs[slab].buffer.range(first * slabs.block_bytes, count * slabs.block_bytes);
                let address = start.expose_provenance();
                return Ok(Some(Lease { pool: self.clone(), slab, blocks: first..first + count, address }));
            }
            let blocks = slabs.slab_blocks.min(slabs.unallocated);
            if blocks < count {
                return Ok(None);
            }
            match slabs.device.allocate(blocks * slabs.block_bytes) {
                Ok(buffer) => slabs.slabs.push(Slab { buffer, used: vec![false; blocks] }),
                // Another program has taken what was free when the model was loaded.
                Err(Error::OutOfMemory { .. }) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
            slabs.unallocated -= blocks;
            slabs.vacant += blocks;
        }
    }
}

impl Lease {
    pub fn at<T>(&self, offset: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut slabs = self.pool.lock();
        slabs.vacant += self.blocks.len();
        slabs.slabs[self.slab].used[self.blocks.clone()].fill(false);
    }
}
