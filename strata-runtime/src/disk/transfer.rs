//! Moves a checkpoint between its image and its files. None of this runs on the device's thread.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, SystemTime};

use strata_model::Model;

use super::blocks::{Block, Label, file_bytes};
use super::folder::{Condition, Folder, Locked};
use super::keys::{Entry, Name};
use crate::runner::{Image, Lane, RunnerError};

/// How often to ask for the lock while another process has it.
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Another thread's use of a sequence's memory. Dropping it ends that use, after at most one block's copy, so the
/// device's thread never waits for the disk to get memory back.
pub(crate) struct TransferGuard(Arc<RwLock<Option<Image>>>);

/// The other thread's end of a [`TransferGuard`].
pub(super) struct Borrowed {
    image: Arc<RwLock<Option<Image>>>,
    sizes: Vec<usize>,
}

impl TransferGuard {
    pub(super) fn new(image: Image) -> (Self, Borrowed) {
        let (sizes, image) = (image.sizes(), Arc::new(RwLock::new(Some(image))));
        (Self(image.clone()), Borrowed { image, sizes })
    }
}

impl Drop for TransferGuard {
    fn drop(&mut self) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl Borrowed {
    /// Fails as [`io::ErrorKind::Interrupted`] once the guard has been dropped.
    fn with(&self, copy: impl FnOnce(&Image) -> Result<(), RunnerError>) -> io::Result<()> {
        let image = self.image.read().unwrap_or_else(PoisonError::into_inner);
        copy(image.as_ref().ok_or(io::ErrorKind::Interrupted)?).map_err(io::Error::other)
    }
}

/// Fills an image from its piece `first` on, with a thread for each lane, and gives the bytes read.
///
/// If it fails, the image holds nothing of use, and the file that was at fault is not offered again.
pub(super) fn read(
    folder: &Folder,
    entry: &Entry,
    first: usize,
    target: &Borrowed,
    lanes: &mut [Lane],
) -> Option<(Label, u64)> {
    let blocks_of = |piece| Block::all(entry.names[piece], target.sizes[piece]).map(move |block| (piece, block));
    let blocks: Vec<_> = (first..entry.names.len()).flat_map(blocks_of).collect();
    let (next, has_failed, state_label) = (AtomicUsize::new(0), AtomicBool::new(false), OnceLock::new());
    let work = &|lane: &mut Lane| {
        while let Some((piece, block)) = blocks.get(next.fetch_add(1, Ordering::Relaxed)) {
            let path = folder.path_of(block.name);
            let moved = File::open(&path).and_then(|file| block.read(&file, lane.bytes())).and_then(|label| {
                if block.name.length.is_some() {
                    state_label.get_or_init(|| label);
                }
                target.with(|image| image.upload(*piece, block.range.clone(), lane))
            });
            let Err(error) = moved else { continue };
            next.store(blocks.len(), Ordering::Relaxed);
            let is_first = !has_failed.swap(true, Ordering::Relaxed);
            if error.kind() != io::ErrorKind::Interrupted {
                folder.index().insert(block.name, Condition::Damaged);
                // Another process may have removed it to make room.
                if is_first && error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!("the prefix cache does without {}: {error}", path.display());
                }
            }
        }
    };
    thread::scope(|scope| lanes.iter_mut().take(blocks.len()).for_each(|lane| drop(scope.spawn(move || work(lane)))));
    if has_failed.into_inner() {
        return None;
    }
    folder.index().extend(entry.names[first..].iter().map(|&name| (name, Condition::Sound)));
    Some((*state_label.get()?, target.sizes[first..].iter().map(|&bytes| file_bytes(bytes)).sum()))
}

/// A checkpoint to store.
pub(super) struct Write {
    pub entry: Entry,
    pub source: Borrowed,
    pub label: Label,
    pub used: SystemTime,
    /// States that are no longer worth their room.
    pub superseded: Vec<Name>,
}

impl Write {
    /// Writes the files that the folder lacks, pages first, and counts their bytes in `written`.
    pub fn run(&self, folder: &Folder, model: &Model, lane: &mut Lane, written: &mut u64) -> io::Result<()> {
        let locked = self.lock(folder)?;
        self.superseded.iter().try_for_each(|&name| locked.remove(name))?;
        let pieces = || self.entry.names.iter().copied().zip(self.source.sizes.iter().copied());
        let mut missing = Vec::new();
        for (piece, (name, bytes)) in pieces().enumerate() {
            self.check_cancelled()?;
            if !is_sound(folder, name, bytes, lane) {
                locked.remove(name)?;
                missing.push(piece);
            }
        }
        let wanted: HashMap<_, _> = pieces().map(|(name, bytes)| (name, file_bytes(bytes))).collect();
        if !locked.make_room(&wanted, self.used)? {
            tracing::debug!("the disk has no room for a checkpoint of {} tokens", self.entry.length);
            return Ok(());
        }
        locked.touch(&wanted, self.used)?;
        for (done, &piece) in missing.iter().enumerate() {
            let name = self.entry.names[piece];
            match locked.add(name, self.used, |file| self.fill(file, piece, model, lane)) {
                Ok(()) => *written += wanted[&name],
                // The pages so far will serve the next attempt, or the conversation's next checkpoint.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return Err(error),
                Err(error) => {
                    missing[..done].iter().try_for_each(|&piece| locked.remove(self.entry.names[piece]))?;
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn check_cancelled(&self) -> io::Result<()> {
        self.source.with(|_| Ok(()))
    }

    fn lock<'a>(&self, folder: &'a Folder) -> io::Result<Locked<'a>> {
        loop {
            if let Some(locked) = folder.try_lock()? {
                return Ok(locked);
            }
            self.check_cancelled()?;
            thread::sleep(LOCK_RETRY);
        }
    }

    fn fill(&self, file: &mut File, piece: usize, model: &Model, lane: &mut Lane) -> io::Result<()> {
        let name = self.entry.names[piece];
        let label = if name.length.is_some() { self.label } else { Label::default() };
        for block in Block::all(name, self.source.sizes[piece]) {
            self.source.with(|image| image.download(piece, block.range.clone(), lane))?;
            block.write(file, lane.bytes(), label)?;
        }
        // State that was made from a file as it changed belongs to neither version of the model.
        model.check_unchanged().map_err(io::Error::other)
    }
}

/// Whether a file exists and is whole. One that this process has neither written nor read is read now, so that damage
/// does not outlast the next time that its tokens are prefilled.
fn is_sound(folder: &Folder, name: Name, bytes: usize, lane: &mut Lane) -> bool {
    let known = folder.index().get(&name).copied();
    let mut is_whole = |file: File| Block::all(name, bytes).all(|block| block.read(&file, lane.bytes()).is_ok());
    let is_sound = match known {
        None => false,
        Some(Condition::Sound) => true,
        Some(Condition::Unchecked | Condition::Damaged) => File::open(folder.path_of(name)).is_ok_and(&mut is_whole),
    };
    if is_sound {
        folder.index().insert(name, Condition::Sound);
    }
    is_sound
}
