//! Host memory that is filled, copied to the device without waiting, and filled again.

use std::sync::{Mutex, PoisonError};

use rayon::ThreadPool;
use strata_kernels::{Buffer, Device, Fence};

use crate::runner::error::Result;

pub(crate) struct Staging {
    device: Device,
    buffer: Buffer,
    /// The end of the last copy.
    sent: Option<Fence>,
}

impl Staging {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self { device: device.clone(), buffer: device.allocate_host(bytes)?, sent: None })
    }

    /// Waits until the last contents have been copied, and gives the memory.
    pub fn open(&mut self) -> Result<&mut [u8]> {
        if let Some(fence) = self.sent.take() {
            fence.wait()?;
        }
        // SAFETY: the buffer is host memory that no copy is reading, and it stays borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.pointer(), self.buffer.bytes()) })
    }

    /// Queues a copy of the first `bytes`.
    ///
    /// # Safety
    /// `target` must be that many bytes of the device's memory, which only the device's own queue uses.
    pub unsafe fn send(&mut self, target: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the source is checked, and is not written again before the fence. The caller vouches for the rest.
        unsafe { self.device.copy(target, self.buffer.range(0, bytes), bytes) }?;
        self.sent = Some(self.device.fence()?);
        Ok(())
    }
}

/// Lets all threads of a pool feed a GPU at once. Each has two stagings, and fills one while the other is copied.
pub(crate) struct Relay(Vec<Mutex<[Staging; 2]>>);

impl Relay {
    /// For pieces of up to `bytes`.
    pub fn new(device: &Device, threads: &ThreadPool, bytes: usize) -> Result<Self> {
        let pair = |_| Ok(Mutex::new([Staging::new(device, bytes)?, Staging::new(device, bytes)?]));
        (0..threads.current_num_threads()).map(pair).collect::<Result<_>>().map(Self)
    }

    /// Has `fill` make a piece, and queues its copy to `target`.
    ///
    /// # Safety
    /// As for [`Staging::send`].
    pub unsafe fn send(&self, target: *mut u8, bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let thread = rayon::current_thread_index().unwrap_or(0);
        let mut stagings = self.0[thread].lock().unwrap_or_else(PoisonError::into_inner);
        stagings.swap(0, 1);
        fill(&mut stagings[0].open()?[..bytes])?;
        // SAFETY: passed on from the caller.
        unsafe { stagings[0].send(target, bytes) }
    }
}

/// Writes `values` at the start of `bytes`.
pub(crate) fn put<T: Copy>(bytes: &mut [u8], values: &[T]) {
    let bytes = &mut bytes[..size_of_val(values)];
    // SAFETY: the lengths are equal and the borrows disjoint. Any padding is only ever copied on.
    unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(values.as_ptr().cast(), bytes.len()) }
}
