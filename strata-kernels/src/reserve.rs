//! GPU memory that is held back for what must be allocated late.
//!
//! The driver takes memory when a kernel first runs, when a graph is recorded and when RAM is pinned. By then another
//! program may have taken all that was free. A reserve is handed back a piece at a time, when such a call fails.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::{result, sys};

use crate::{Error, Result};

const PIECE_BYTES: usize = 16 << 20;

/// Its context must be bound for each call.
#[derive(Default)]
pub(crate) struct Reserve(Mutex<Vec<sys::CUdeviceptr>>);

impl Reserve {
    /// Holds so many bytes from now on, or as many as are free.
    pub(crate) fn resize(&self, bytes: usize) {
        while self.pieces().len() > bytes / PIECE_BYTES && self.release() {}
        let mut pieces = self.pieces();
        let lacking = (bytes / PIECE_BYTES).saturating_sub(pieces.len());
        // SAFETY: the memory is never read.
        pieces.extend((0..lacking).map_while(|_| unsafe { result::malloc_sync(PIECE_BYTES) }.ok()));
    }

    /// Repeats `work` for as long as it lacks memory and some can be handed back. If that was no help, it is taken again.
    pub(crate) fn lend_to<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let mut released = 0;
        loop {
            match work() {
                Err(Error::OutOfMemory { .. } | Error::DriverOutOfMemory) if self.release() => released += 1,
                Err(error) => {
                    let held = self.pieces().len();
                    self.resize((held + released) * PIECE_BYTES);
                    return Err(error);
                }
                done => return done,
            }
        }
    }

    fn release(&self) -> bool {
        let piece = self.pieces().pop();
        // SAFETY: the piece was allocated above, and nothing uses it.
        piece.is_some_and(|piece| unsafe { result::free_sync(piece) }.is_ok())
    }

    fn pieces(&self) -> MutexGuard<'_, Vec<sys::CUdeviceptr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
