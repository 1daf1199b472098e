//! Host memory that is filled, copied to the device without waiting, and filled again.

use std::sync::{Mutex, PoisonError};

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

    /// Has `fill` write to the start of the memory, and queues a copy of as many bytes as it says to the start of
    /// `target`. It first waits until the last contents have been copied.
    pub fn send_with(&mut self, target: &Buffer, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<()> {
        if let Some(fence) = self.sent.take() {
            fence.wait()?;
        }
        // SAFETY: only this staging has the buffer, and no copy is reading it.
        let bytes = fill(unsafe { self.buffer.host_bytes_mut() })?;
        self.device.copy(&target.slice(..bytes), &self.buffer.slice(..bytes))?;
        self.sent = Some(self.device.fence()?);
        Ok(())
    }

    /// Queues a copy of `values` to the start of `target`.
    pub fn send<T: Copy>(&mut self, target: &Buffer, values: &[T]) -> Result<()> {
        self.send_with(target, |bytes| Ok(put(bytes, 0, values)))
    }
}

/// Lets several threads feed a GPU at once. Each *lane* has two stagings, and fills one while the other is copied.
pub(crate) struct Relay(Vec<Mutex<[Staging; 2]>>);

impl Relay {
    /// For pieces of up to `bytes`.
    pub fn new(device: &Device, lanes: usize, bytes: usize) -> Result<Self> {
        let pair = |_| Ok(Mutex::new([Staging::new(device, bytes)?, Staging::new(device, bytes)?]));
        (0..lanes).map(pair).collect::<Result<_>>().map(Self)
    }

    pub fn lanes(&self) -> usize {
        self.0.len()
    }

    /// Has `fill` make the contents of `target`, and queues their copy.
    pub fn send(&self, lane: usize, target: &Buffer, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let mut stagings = self.0[lane].lock().unwrap_or_else(PoisonError::into_inner);
        stagings.swap(0, 1);
        stagings[0].send_with(target, |bytes| fill(&mut bytes[..target.bytes()]).map(|()| target.bytes()))
    }
}

/// Writes `values` at an offset in `bytes`, and gives the offset of their end.
pub(crate) fn put<T: Copy>(bytes: &mut [u8], offset: usize, values: &[T]) -> usize {
    let bytes = &mut bytes[offset..][..size_of_val(values)];
    // SAFETY: the lengths are equal and the borrows disjoint. Any padding is only ever copied on.
    unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(values.as_ptr().cast(), bytes.len()) };
    offset + bytes.len()
}
