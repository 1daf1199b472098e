//! The prefix cache's tier on disk, which outlives the process.
//!
//! A checkpoint is a file for each of its full pages, which checkpoints share, and one for its state. The device's
//! thread only looks names up and lends memory. One thread writes and several read, a block at a time, so no
//! conversation is ever held in RAM on its way. Whatever goes wrong with a file makes a miss.

mod blocks;
mod folder;
mod keys;
mod transfer;

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use blocks::BUFFER_BYTES;
pub(crate) use blocks::Label;
use folder::Condition;
pub(crate) use folder::Folder;
pub(crate) use keys::Entry;
use keys::{Key, PAGE};
use strata_model::Model;
pub(crate) use transfer::TransferGuard;
use transfer::Write;

use crate::prompt::Prompt;
use crate::runner::{Image, Lane, Runner};
use crate::{EngineOptions, Error, Result};

/// The least RAM for the prefix cache with which it can have this tier.
pub(crate) const LEAST_RAM: usize = 16 << 20;
/// Enough reads at once to keep an NVMe drive busy while other blocks are checked and copied.
const MAX_READERS: usize = 16;

/// The start of a prompt, and how many of its tokens are meant.
pub(crate) type Prefix = (Arc<Prompt>, usize);

pub(crate) struct DiskCache {
    folder: Arc<Folder>,
    root: Key,
    model: Model,
    reader: Worker,
    writer: Worker,
    /// Whether the last write failed, so that a full disk is reported once.
    is_failing: Arc<AtomicBool>,
    /// The size of the workers' buffers.
    pub ram_bytes: usize,
}

impl DiskCache {
    /// The folder that the options name, if any. It needs no model, so a wrong path is reported at once.
    pub fn open_folder(options: &EngineOptions) -> Result<Option<Folder>> {
        let Some(path) = &options.cache_dir else { return Ok(None) };
        if options.cache_bytes < LEAST_RAM {
            return Err(Error::CacheRamTooSmall { least: LEAST_RAM });
        }
        let folder = Folder::open(path, options.cache_disk_bytes as u64);
        folder.map(Some).map_err(|cause| Error::CacheFolder { path: path.clone(), cause })
    }

    pub fn new(folder: Folder, runner: &Runner, options: &EngineOptions) -> Result<Self> {
        let failed = |cause| Error::CacheFolder { path: folder.path.clone(), cause };
        let readers = (options.cache_bytes / 8 / BUFFER_BYTES).clamp(1, MAX_READERS);
        Ok(Self {
            root: Key::root(runner, options).map_err(failed)?,
            model: runner.model().clone(),
            reader: Worker::new("strata-read", runner.lanes(readers, BUFFER_BYTES)?).map_err(failed)?,
            writer: Worker::new("strata-write", runner.lanes(1, BUFFER_BYTES)?).map_err(failed)?,
            is_failing: Arc::default(),
            ram_bytes: (readers + 1) * BUFFER_BYTES,
            folder: Arc::new(folder),
        })
    }

    /// The prompt's longest checkpoint with one of these lengths. It looks only at the index.
    pub fn find(&self, prompt: &Prompt, lengths: Range<usize>) -> Option<Entry> {
        let index = self.folder.index();
        let has = |name: &_| index.get(name).is_some_and(|&condition| condition != Condition::Damaged);
        let lengths: BTreeSet<_> =
            index.keys().filter_map(|name| name.length).filter(|n| lengths.contains(n)).collect();
        let pages: Vec<_> = self.root.pages(prompt, *lengths.last()?).take_while(has).collect();
        let mut within_reach = lengths.range(..(pages.len() + 1) * PAGE).rev();
        let &length = within_reach.find(|&&length| has(&self.root.state(prompt, length, &pages)))?;
        Some(self.root.entry(prompt, length))
    }

    /// Starts to fill the image of a sequence that already holds `cached` tokens of the entry. The result has the
    /// bytes that were read, and is `None` for a miss.
    pub fn read(
        &self,
        entry: Entry,
        cached: usize,
        image: Image,
    ) -> (TransferGuard, flume::Receiver<Option<(Label, u64)>>) {
        let (folder, (guard, target)) = (self.folder.clone(), TransferGuard::new(image));
        (guard, self.reader.start(move |lanes| transfer::read(&folder, &entry, cached / PAGE, &target, lanes)))
    }

    /// Starts to store a checkpoint, and to remove the states that it supersedes. The result is the bytes written.
    pub fn write(
        &self,
        (prompt, length): Prefix,
        image: Image,
        shared: bool,
        used: SystemTime,
        superseded: Vec<Prefix>,
    ) -> (TransferGuard, flume::Receiver<u64>) {
        let (folder, root, model) = (self.folder.clone(), self.root, self.model.clone());
        let (label, is_failing) = (Label { position: image.position, shared }, self.is_failing.clone());
        let (guard, source) = TransferGuard::new(image);
        let job = move |lanes: &mut [Lane]| {
            let state = |(prompt, length): &Prefix| root.entry(prompt, *length).names.pop();
            let superseded = superseded.iter().filter_map(state).collect();
            let (write, mut written) =
                (Write { entry: root.entry(&prompt, length), source, label, used, superseded }, 0);
            match write.run(&folder, &model, &mut lanes[0], &mut written) {
                Ok(()) => is_failing.store(false, Ordering::Relaxed),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) if is_failing.swap(true, Ordering::Relaxed) => {}
                Err(error) => tracing::warn!("not all conversations are saved in {}: {error}", folder.path.display()),
            }
            written
        };
        (guard, self.writer.start(job))
    }
}

type Job = Box<dyn FnOnce(&mut [Lane]) + Send>;

/// A thread that runs jobs in order, with lanes of its own. Dropping it waits for them.
struct Worker(Option<(flume::Sender<Job>, JoinHandle<()>)>);

impl Worker {
    fn new(name: &str, mut lanes: Vec<Lane>) -> io::Result<Self> {
        let (jobs, inbox) = flume::unbounded::<Job>();
        let thread = thread::Builder::new().name(name.into());
        Ok(Self(Some((jobs, thread.spawn(move || inbox.iter().for_each(|job| job(&mut lanes)))?))))
    }

    fn start<T: Send + 'static>(&self, job: impl FnOnce(&mut [Lane]) -> T + Send + 'static) -> flume::Receiver<T> {
        let (sender, result) = flume::bounded(1);
        if let Some((jobs, _)) = &self.0 {
            jobs.send(Box::new(move |lanes| drop(sender.send(job(lanes))))).ok();
        }
        result
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            thread.join().ok();
        }
    }
}
