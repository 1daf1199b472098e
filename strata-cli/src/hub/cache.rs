//! The standard Hugging Face cache, which other programs share.
//!
//! A repository's folder holds `blobs/<checksum>`, `snapshots/<commit>/<path>` linking to them, and `refs/<branch>`.
//! A link appears only once its blob is verified, and files with equal bytes share one blob.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::listing::Listing;

const PARTIAL: &str = "incomplete";

/// One repository's folder.
pub struct Repo {
    root: PathBuf,
    folder: String,
}

/// The files of one commit that are on disk.
pub struct Snapshot {
    pub folder: PathBuf,
    /// Whether it is the revision that was asked for.
    pub is_current: bool,
    files: Vec<String>,
}

impl Snapshot {
    pub fn listing<'a>(&'a self, repo: &'a str) -> Listing<'a> {
        Listing::new(repo, self.files.iter().map(String::as_str))
    }

    /// Where some of its files are.
    pub fn locate(&self, files: Vec<&str>) -> Vec<PathBuf> {
        files.into_iter().map(|file| self.folder.join(file)).collect()
    }
}

/// The names of the repositories cached under `root`.
pub fn repos(root: &Path) -> Vec<String> {
    let name = |path: PathBuf| Some(path.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1));
    entries(root, 1).filter_map(name).collect()
}

impl Repo {
    pub fn new(root: &Path, repo: &str) -> Self {
        Self { root: root.to_owned(), folder: format!("models--{}", repo.replace('/', "--")) }
    }

    fn path(&self, part: &str) -> PathBuf {
        self.root.join(&self.folder).join(part)
    }

    pub fn blob(&self, checksum: &str) -> PathBuf {
        self.path("blobs").join(checksum)
    }

    /// Where a blob grows until it is verified.
    pub fn partial(&self, checksum: &str) -> PathBuf {
        self.blob(checksum).with_extension(PARTIAL)
    }

    /// Every download that was begun and not finished.
    pub fn partials(&self) -> impl Iterator<Item = PathBuf> + use<> {
        entries(&self.path("blobs"), 1).filter(|path| path.extension().is_some_and(|extension| extension == PARTIAL))
    }

    /// Opens the file that a writer of this blob must lock.
    pub fn lock_file(&self, checksum: &str) -> io::Result<File> {
        let path = self.root.join(".locks").join(&self.folder).join(checksum).with_extension("lock");
        create_parent(&path)?;
        File::create(path)
    }

    /// Makes `path` of `commit` name a blob.
    pub fn link(&self, commit: &str, path: &str, checksum: &str) -> io::Result<()> {
        let link = self.path("snapshots").join(commit).join(path);
        if link.exists() {
            return Ok(());
        }
        create_parent(&link)?;
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        let up = "../".repeat(2 + path.matches('/').count());
        symlink::symlink_file(Path::new(&up).join("blobs").join(checksum), &link)
    }

    /// Records the commit that a branch stands at.
    pub fn set_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        let path = self.path("refs").join(revision);
        create_parent(&path)?;
        fs::write(path, commit)
    }

    /// All snapshots, that of `revision` first: a model pulled before the branch moved is still usable.
    pub fn snapshots(&self, revision: &str) -> Vec<Snapshot> {
        let commit = fs::read_to_string(self.path("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
        let snapshot = |folder: PathBuf| {
            let relative = |path: PathBuf| Some(path.strip_prefix(&folder).ok()?.to_str()?.replace('\\', "/"));
            let files = entries(&folder, usize::MAX).filter(|path| path.is_file()).filter_map(relative).collect();
            Snapshot { is_current: folder.ends_with(commit.trim()), folder, files }
        };
        let mut snapshots: Vec<_> = entries(&self.path("snapshots"), 1).map(snapshot).collect();
        snapshots.sort_by_key(|snapshot| !snapshot.is_current);
        snapshots
    }

    /// The unfinished downloads that no program is working on.
    pub fn abandoned(&self) -> impl Iterator<Item = PathBuf> {
        self.partials().filter(|partial| {
            let checksum = partial.file_stem().unwrap_or_default().to_string_lossy();
            self.lock_file(&checksum).is_ok_and(|lock| lock.try_lock().is_ok())
        })
    }

    /// Deletes those of `files` that are this repository's, and the blobs that only they link to. Returns the bytes freed.
    pub fn remove(&self, files: &[PathBuf]) -> Result<u64> {
        let (mut unwanted, mut kept) = (Vec::new(), Vec::new());
        for link in entries(&self.path("snapshots"), usize::MAX).filter(|path| path.is_file()) {
            let list = if files.contains(&link) { &mut unwanted } else { &mut kept };
            list.extend(fs::read_link(&link).ok().and_then(|blob| Some(self.blob(blob.file_name()?.to_str()?))));
            list.push(link);
        }
        unwanted.extend(self.partials().filter(|partial| files.contains(partial)));
        unwanted.retain(|path| !kept.contains(path));
        let mut freed = 0;
        for path in &unwanted {
            // A blob with two links is listed twice.
            let Ok(metadata) = path.symlink_metadata() else { continue };
            freed += metadata.len();
            fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
        if !unwanted.is_empty() && kept.is_empty() && entries(&self.path("blobs"), 1).next().is_none() {
            fs::remove_dir_all(self.path(""))?;
        }
        Ok(freed)
    }
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// What `folder` holds, down to `depth`; nothing if it does not exist.
fn entries(folder: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).sort_by_file_name();
    walk.into_iter().filter_map(|entry| Some(entry.ok()?.into_path()))
}
