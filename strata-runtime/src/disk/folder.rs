//! The cache's folder: which files it has, who may change it, and which files give way to new ones.
//!
//! Only the holder of the lock adds or removes files, and a file gets its name when it is whole. Readers take no lock.
//! A file's modification time says when it was last used. A page is as recent as the latest state that needs it, so
//! removing the oldest files first never takes a page from a state that stays.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use strata_kernels::platform;

use super::keys::Name;

/// The user's folder may hold other things and be open to other people, so the files have one of their own in it.
const SUBFOLDER: &str = "strata-prefix-cache";
const LOCK: &str = "strata.lock";
const UNFINISHED: &str = "strata.unfinished";
/// Files take whole clusters of the disk.
const CLUSTER_BYTES: u64 = 4096;
/// About the most files, which bounds the index and a search.
const MAX_FILES: u64 = 1 << 16;
/// The space that is left to other programs, or a twentieth of the disk if that is less.
const SPARE_BYTES: u64 = 1 << 30;

/// What this process knows of a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Unchecked,
    Sound,
    Damaged,
}

pub(crate) struct Folder {
    pub(super) path: PathBuf,
    budget: u64,
    /// The files as of the last listing, and those written since.
    index: Mutex<HashMap<Name, Condition>>,
}

/// The right to change the folder.
pub(super) struct Locked<'a> {
    folder: &'a Folder,
    files: Vec<Listed>,
    _lock: File,
}

struct Listed {
    name: Name,
    bytes: u64,
    used: SystemTime,
}

impl Folder {
    /// Makes the folder if need be, and brings it within its budget.
    pub fn open(parent: &Path, budget: u64) -> io::Result<Self> {
        let folder = Self { path: std::path::absolute(parent)?.join(SUBFOLDER), budget, index: Mutex::default() };
        let tidy = || match folder.try_lock()? {
            Some(locked) => locked.make_room(&HashMap::new(), SystemTime::now()).map(drop),
            None => folder.list().map(drop),
        };
        match tidy() {
            // There may be room by the time that something is written.
            Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {}
            tidied => tidied?,
        }
        Ok(folder)
    }

    pub(super) fn index(&self) -> MutexGuard<'_, HashMap<Name, Condition>> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    /// `None` while another process has the lock. The system releases it when a process is killed.
    pub(super) fn try_lock(&self) -> io::Result<Option<Locked<'_>>> {
        platform::create_private_folder(&self.path)?;
        let lock = platform::private_file().create(true).open(self.path.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        remove(&self.path.join(UNFINISHED))?;
        Ok(Some(Locked { folder: self, files: self.list()?, _lock: lock }))
    }

    /// Lists our files, and brings the index up to date with what other processes have done.
    fn list(&self) -> io::Result<Vec<Listed>> {
        let listed = |file: fs::DirEntry| {
            let name = Name::parse(file.file_name().to_str()?)?;
            let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
            // A time from a clock that was ahead would keep a file for ever.
            let used = metadata.modified().ok().filter(|&time| time <= SystemTime::now());
            Some(Listed { name, bytes: metadata.len(), used: used.unwrap_or(SystemTime::UNIX_EPOCH) })
        };
        let files: Vec<_> = fs::read_dir(&self.path)?.flatten().filter_map(listed).collect();
        let mut index = self.index();
        let known = |file: &Listed| (file.name, index.get(&file.name).copied().unwrap_or(Condition::Unchecked));
        *index = files.iter().map(known).collect();
        Ok(files)
    }
}

impl Locked<'_> {
    pub fn remove(&self, name: Name) -> io::Result<()> {
        self.folder.index().remove(&name);
        remove(&self.folder.path_of(name))
    }

    /// Removes files last used before `used`, so that these names fit with these sizes. If that would not be enough,
    /// it removes none and says so. It is an error if they would not fit even alone.
    pub fn make_room(&self, wanted: &HashMap<Name, u64>, used: SystemTime) -> io::Result<bool> {
        let mut limit = self.folder.budget;
        if let Some(disk) = fs4::statvfs(&self.folder.path).ok().filter(|disk| disk.total_space() > 0) {
            let within_reach = disk.available_space() + self.files.iter().map(|file| file.bytes).sum::<u64>();
            limit = limit.min(within_reach.saturating_sub(SPARE_BYTES.min(disk.total_space() / 20)));
        }
        let charge = |bytes: u64| bytes.next_multiple_of(CLUSTER_BYTES).max(limit / MAX_FILES);
        let needed: u64 = wanted.values().copied().map(charge).sum();
        if needed > limit {
            let reason =
                format!("one needs {} MiB, and there is room for {} MiB", needed.div_ceil(1 << 20), limit >> 20);
            return Err(io::Error::new(io::ErrorKind::StorageFull, reason));
        }
        let present: HashSet<_> = self.folder.index().keys().copied().collect();
        let is_other = |file: &&Listed| present.contains(&file.name) && !wanted.contains_key(&file.name);
        let mut others: Vec<_> = self.files.iter().filter(is_other).collect();
        others.sort_by_key(|file| (file.used, file.name.length.is_none()));
        let mut total = needed + others.iter().map(|file| charge(file.bytes)).sum::<u64>();
        let mut leaving = Vec::new();
        for file in others.into_iter().take_while(|file| file.used <= used) {
            if total > limit {
                total -= charge(file.bytes);
                leaving.push(file.name);
            }
        }
        if total <= limit {
            leaving.into_iter().try_for_each(|name| self.remove(name))?;
        }
        Ok(total <= limit)
    }

    /// Marks those of these files that exist as used at this time, unless they have been used since.
    pub fn touch(&self, names: &HashMap<Name, u64>, used: SystemTime) -> io::Result<()> {
        let mut stale: Vec<_> =
            self.files.iter().filter(|file| file.used < used && names.contains_key(&file.name)).collect();
        stale.retain(|file| self.folder.index().contains_key(&file.name));
        stale.sort_by_key(|file| file.name.length.is_some());
        let open = |name| File::options().write(true).open(self.folder.path_of(name));
        stale.into_iter().try_for_each(|file| open(file.name)?.set_modified(used))
    }

    /// Has `fill` write a file, which gets its name only if that succeeds.
    pub fn add(&self, name: Name, used: SystemTime, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let unfinished = self.folder.path.join(UNFINISHED);
        // Nothing is synced: what a power cut leaves incomplete fails its checksum.
        let written = platform::private_file().create_new(true).open(&unfinished).and_then(|mut file| {
            fill(&mut file)?;
            file.set_modified(used)
        });
        if let Err(error) = written.and_then(|()| fs::rename(&unfinished, self.folder.path_of(name))) {
            remove(&unfinished)?;
            return Err(error);
        }
        self.folder.index().insert(name, Condition::Sound);
        Ok(())
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
