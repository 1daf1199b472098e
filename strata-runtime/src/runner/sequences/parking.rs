//! Copies a sequence to RAM on a thread of its own.
//!
//! Most of that time goes into first touching the RAM, which for Flash-Next's state alone takes as long as twenty windows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use strata_kernels::Device;

use super::image::{Image, Lane};
use super::sequence::{HostBytes, Paired, WholePage};
use crate::runner::error::Result;

/// The size of a lane for this. Windows' own copies wait behind no more than one block.
const BLOCK_BYTES: usize = 2 << 20;

/// For each page of a sequence, its copy in RAM if it has one already.
pub(super) type KnownPages = Vec<Option<Arc<Paired<HostBytes, WholePage>>>>;
/// The bytes of each piece of an image.
type Pieces = Result<Vec<Vec<u8>>>;

/// A copy that is under way. Its sequence must not change or be dropped before it is, which stops the thread.
pub(crate) struct Parking {
    pub(super) known: KnownPages,
    thread: Option<JoinHandle<(Pieces, Lane)>>,
    is_stopped: Arc<AtomicBool>,
}

impl Parking {
    /// The way from these devices to RAM, if that much can be pinned.
    pub fn lane<'a>(devices: impl Iterator<Item = &'a Device>) -> Option<Lane> {
        Lane::several(devices, 1, BLOCK_BYTES).ok()?.pop()
    }

    pub(super) fn start(known: KnownPages, image: Image, mut lane: Lane) -> Result<Self> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let stop = is_stopped.clone();
        let copy = move || {
            let piece = |(piece, size): (usize, usize)| {
                let mut bytes = Vec::with_capacity(size);
                while bytes.len() < size && !stop.load(Ordering::Relaxed) {
                    let block = bytes.len()..size.min(bytes.len() + BLOCK_BYTES);
                    image.download(piece, block.clone(), &mut lane)?;
                    bytes.extend_from_slice(&lane.bytes()[..block.len()]);
                }
                Ok(bytes)
            };
            (image.sizes().into_iter().enumerate().map(piece).collect(), lane)
        };
        let thread = std::thread::Builder::new().name("strata-parking".into()).spawn(copy);
        let thread = thread.map_err(|error| strata_kernels::Error::Threads(error.to_string()))?;
        Ok(Self { known, thread: Some(thread), is_stopped })
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the copy, and gives the lane back.
    pub(super) fn join(&mut self) -> (Pieces, Lane) {
        let thread = self.thread.take().expect("a parking ends once");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Parking {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
