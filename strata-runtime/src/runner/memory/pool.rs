//! The device memory that sequences share, handed out in runs of equal blocks.
//!
//! It is taken from the device in slabs as they are needed, or is the top of an arena. Either way
//! blocks are counted from the end, and the lowest free ones are taken first. A block can be reused as soon as it is
//! dropped, because all work on it goes through one queue.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use strata_kernels::{Buffer, Device, Error};

use crate::runner::error::Result;
use crate::runner::ram::Ram;

const LEAST_FREE_RAM: usize = 512 << 20;

#[derive(Clone)]
pub(crate) struct Pool(Arc<Mutex<Slabs>>);

struct Slabs {
    /// A queue of its own, so that allocating does not wait for a running window.
    device: Device,
    allocate: fn(&Device, usize) -> Result<Buffer, Error>,
    block_bytes: usize,
    slab_blocks: usize,
    /// How many more blocks may be taken from the device.
    unallocated: usize,
    slabs: Vec<Slab>,
    /// Blocks beyond these go only to a sequence that needs them for itself.
    shared_blocks: usize,
    leased: usize,
    /// The end of the furthest lease since this was last read.
    furthest: usize,
    /// No lease may start before any of these offsets in the first slab.
    floors: Vec<usize>,
}

struct Slab {
    buffer: Buffer,
    used: Vec<bool>,
}

/// Adjacent blocks, which return to the pool when dropped.
pub(crate) struct Lease {
    pool: Pool,
    slab: usize,
    blocks: Range<usize>,
    pub memory: Buffer,
}

impl Pool {
    /// A pool of `blocks` in all, whose longest lease is `longest`.
    pub fn new(device: &Device, block_bytes: usize, blocks: usize, longest: usize) -> Result<Self> {
        let slabs = Slabs {
            device: device.second_queue()?,
            allocate: Device::allocate,
            block_bytes,
            slab_blocks: (4 * longest).max(32),
            unallocated: blocks,
            slabs: Vec::new(),
            shared_blocks: blocks,
            leased: 0,
            furthest: 0,
            floors: Vec::new(),
        };
        Ok(Self(Arc::new(Mutex::new(slabs))))
    }

    /// A pool of single blocks in pinned RAM.
    pub fn in_host_memory(device: &Device, block_bytes: usize, blocks: usize) -> Result<Self> {
        let pool = Self::new(device, block_bytes, blocks, 1)?;
        // Pinned RAM cannot be swapped out, so a request had better wait than have the system kill the process.
        pool.lock().allocate = |device, bytes| match Ram::probe() {
            Some(ram) if ram.available < (bytes + LEAST_FREE_RAM) as u64 => {
                Err(Error::OutOfMemory { memory: "RAM", bytes })
            }
            _ => device.allocate_host(bytes),
        };
        Ok(pool)
    }

    /// Makes the end of `memory` the pool's one slab, of which sequences may together take `shared_bytes`.
    pub(super) fn confine_to(&self, memory: Buffer, shared_bytes: usize) {
        let mut slabs = self.lock();
        slabs.shared_blocks = shared_bytes / slabs.block_bytes;
        let used = vec![false; std::mem::take(&mut slabs.unallocated)];
        slabs.slabs.push(Slab { buffer: memory, used });
    }

    /// How far from the end of the first slab the leases reach, in bytes.
    pub(super) fn reach(&self) -> usize {
        let slabs = self.lock();
        slabs.slabs[0].reach() * slabs.block_bytes
    }

    /// The furthest that they have reached since the last call.
    pub(super) fn take_furthest_reach(&self) -> usize {
        let mut slabs = self.lock();
        let now = slabs.slabs[0].reach();
        std::mem::replace(&mut slabs.furthest, now) * slabs.block_bytes
    }

    /// The bytes at the start of the first slab that no lease may take.
    pub(super) fn floor(&self) -> usize {
        self.lock().floor()
    }

    pub(super) fn set_floor(&self, bytes: usize) {
        self.lock().floors.push(bytes);
    }

    pub(super) fn lift_floor(&self, bytes: usize) {
        let floors = &mut self.lock().floors;
        floors.iter().position(|&floor| floor == bytes).map(|place| floors.swap_remove(place));
    }

    fn lock(&self) -> MutexGuard<'_, Slabs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn available_bytes(&self) -> usize {
        let slabs = self.lock();
        let allocated: usize = slabs.slabs.iter().map(|slab| slab.used.len()).sum();
        (slabs.unallocated + allocated - slabs.leased) * slabs.block_bytes
    }

    pub fn owns(&self, lease: &Lease) -> bool {
        Arc::ptr_eq(&self.0, &lease.pool.0)
    }

    /// Leases the first run of `count` free blocks, if there is one, to a sequence that is entitled to so many in all.
    pub fn lease(&self, count: usize, entitled: usize) -> Result<Option<Lease>> {
        let mut slabs = self.lock();
        if slabs.leased + count > slabs.shared_blocks.max(entitled) {
            return Ok(None);
        }
        loop {
            let gap = |slab: &Slab| {
                let reachable = slab.used.len().min((slab.buffer.bytes() - slabs.floor()) / slabs.block_bytes);
                slab.used[..reachable].windows(count).position(|blocks| !blocks.contains(&true))
            };
            if let Some((slab, first)) = slabs.slabs.iter().enumerate().find_map(|(i, slab)| Some((i, gap(slab)?))) {
                (slabs.leased, slabs.furthest) = (slabs.leased + count, slabs.furthest.max(first + count));
                slabs.slabs[slab].used[first..first + count].fill(true);
                let (buffer, block_bytes) = (&slabs.slabs[slab].buffer, slabs.block_bytes);
                let memory = buffer.part(buffer.bytes() - (first + count) * block_bytes, count * block_bytes);
                return Ok(Some(Lease { pool: self.clone(), slab, blocks: first..first + count, memory }));
            }
            let blocks = slabs.slab_blocks.min(slabs.unallocated);
            if blocks < count {
                return Ok(None);
            }
            match (slabs.allocate)(&slabs.device, blocks * slabs.block_bytes) {
                Ok(buffer) => slabs.slabs.push(Slab { buffer, used: vec![false; blocks] }),
                // Another program has taken what was free when the model was loaded.
                Err(Error::OutOfMemory { .. }) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
            slabs.unallocated -= blocks;
        }
    }
}

impl Slabs {
    fn floor(&self) -> usize {
        self.floors.iter().copied().max().unwrap_or(0)
    }
}

impl Slab {
    fn reach(&self) -> usize {
        self.used.iter().rposition(|&used| used).map_or(0, |last| last + 1)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut slabs = self.pool.lock();
        slabs.leased -= self.blocks.len();
        slabs.slabs[self.slab].used[self.blocks.clone()].fill(false);
    }
}
