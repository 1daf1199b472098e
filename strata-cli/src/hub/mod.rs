//! Models by name: found in the Hugging Face cache, or downloaded into it.

mod cache;
mod client;
pub mod names;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;

use self::cache::Repo;
use self::client::{Client, Remote};
use self::names::{Name, Source};
use crate::machine;
use crate::terminal::{self, note};

/// A download past this size waits for a yes.
const LARGE_DOWNLOAD: u64 = 2_000_000_000;

/// Where a model's parts are on disk. Its tower shares its repository, and is found there when it is opened.
pub struct ModelFiles {
    /// A GGUF or a safetensors folder.
    pub model: PathBuf,
    pub draft: Option<PathBuf>,
}

/// The cache and the hub that the standard `HF_*` variables name.
pub struct Hub {
    home: PathBuf,
    pub root: PathBuf,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn total_bytes(files: impl IntoIterator<Item = PathBuf>) -> u64 {
    files.into_iter().filter_map(|file| fs::metadata(file).ok()).map(|metadata| metadata.len()).sum()
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let user_cache = || variable("XDG_CACHE_HOME").map(PathBuf::from).or(Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(user_cache()?.join("huggingface")));
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        Ok(Self { root: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from), home })
    }

    fn repo(&self, repo: &str) -> Repo {
        Repo::new(&self.root, repo)
    }

    fn cached(&self, source: &Source) -> Option<Vec<PathBuf>> {
        self.repo(&source.repo).find(source)
    }

    /// The model, if all of its weights are cached. Touches no network.
    pub fn find(&self, name: &Name) -> Option<ModelFiles> {
        let first = |source: &Source| self.cached(source)?.into_iter().next();
        let file = first(&name.model)?;
        let is_gguf = file.extension().is_some_and(|extension| extension == "gguf");
        Some(ModelFiles {
            model: if is_gguf { file } else { file.parent().map(Path::to_owned)? },
            draft: name.draft.as_ref().and_then(first),
        })
    }

    /// Downloads what the cache lacks. Unless `agreed`, asks before a large download.
    pub fn pull(&self, name: &Name, agreed: bool) -> Result<ModelFiles> {
        let repo = &name.model.repo;
        if is_offline() {
            let missing = || format!("{repo} is not downloaded; unset HF_HUB_OFFLINE to get it");
            return self.find(name).with_context(missing);
        }
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(self.home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let client = Client::new(&endpoint, token.map(|token| token.trim().to_owned()));

        let list = |source: &Source| -> Result<Vec<(Remote, &'static str)>> {
            let files = client.list(&source.repo, source.revision)?;
            let wanted = source.select(&files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>())?;
            let files = files.iter().filter(|file| wanted.contains(&file.path.as_str()));
            Ok(files.map(|file| (file.clone(), source.revision)).collect())
        };
        let mut files = list(&name.model)?;
        for extra in name.extras() {
            match list(extra) {
                Ok(more) => files.extend(more),
                Err(error) => tracing::warn!("going on without an optional file: {error:#}"),
            }
        }
        // With the weights last, a model whose weights are cached has all its smaller files too.
        files.sort_by_key(|(file, _)| file.size);

        self.check_room(repo, files.iter().map(|(file, _)| self.missing_bytes(file)).sum(), agreed)?;
        for ((file, revision), number) in files.iter().zip(1..) {
            let label = format!("File {number} of {}", files.len());
            self.fetch(&client, file, revision, &label).with_context(|| format!("cannot download {}", file.path))?;
        }
        self.find(name).with_context(|| format!("{repo} vanished from {}", self.root.display()))
    }

    fn missing_bytes(&self, file: &Remote) -> u64 {
        let repo = self.repo(&file.repo);
        file.size.saturating_sub(total_bytes([repo.blob(&file.checksum), repo.partial(&file.checksum)]))
    }

    fn check_room(&self, repo: &str, bytes: u64, agreed: bool) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let free = machine::require_room(&self.root, bytes)
            .with_context(|| format!("{repo} does not fit; make room, or set HF_HOME to another disk"))?;
        note!("{repo}: {} to download into {} ({} free)", DecimalBytes(bytes), self.root.display(), DecimalBytes(free));
        if bytes > LARGE_DOWNLOAD && !agreed && !terminal::confirm("Download it?")? {
            bail!("nothing was downloaded; pass --yes to allow it, or try the small `-m smollm2`");
        }
        Ok(())
    }

    fn fetch(&self, client: &Client, file: &Remote, revision: &str, label: &str) -> Result<()> {
        let repo = self.repo(&file.repo);
        let unwritable = || format!("cannot write to {}; set HF_HOME to another folder", self.root.display());
        let lock = repo.lock_file(&file.checksum).with_context(unwritable)?;
        if lock.try_lock().is_err() {
            note!("Waiting for another program that is downloading {}", file.path);
            lock.lock()?;
        }
        let (blob, partial) = (repo.blob(&file.checksum), repo.partial(&file.checksum));
        if !fs::metadata(&blob).is_ok_and(|metadata| metadata.len() == file.size) {
            cache::create_parent(&partial)?;
            client.download(file, &partial, &terminal::bytes_bar(label, file.size))?;
            fs::rename(partial, blob)?;
        }
        repo.link(&file.commit, &file.path, &file.checksum)?;
        Ok(repo.set_ref(revision, &file.commit)?)
    }

    /// The name and size of each cached model.
    pub fn list(&self) -> Vec<(String, u64)> {
        let mut candidates: Vec<_> = names::short_names().collect();
        for repo in cache::repos(&self.root) {
            for snapshot in self.repo(&repo).snapshots("main") {
                candidates.extend(names::quants(&snapshot.paths()).iter().map(|quant| format!("{repo}:{quant}")));
            }
            candidates.push(repo);
        }
        let (mut models, mut seen) = (Vec::new(), Vec::new());
        for text in candidates {
            let Ok(name) = Name::parse(&text) else { continue };
            let Some(files) = self.cached(&name.model).filter(|files| !seen.contains(files)) else { continue };
            seen.push(files.clone());
            let extras = name.extras().filter_map(|extra| self.cached(extra)).flatten();
            models.push((text, total_bytes(files.into_iter().chain(extras))));
        }
        models
    }

    /// The repositories with unfinished downloads, and the bytes that those hold.
    pub fn unfinished(&self) -> Vec<(String, u64)> {
        let sized = cache::repos(&self.root).into_iter().map(|repo| (self.unfinished_bytes(&repo), repo));
        sized.filter(|(bytes, _)| *bytes > 0).map(|(bytes, repo)| (repo, bytes)).collect()
    }

    pub fn unfinished_bytes(&self, repo: &str) -> u64 {
        total_bytes(self.repo(repo).partials())
    }

    /// Deletes a model, keeping what another cached model shares. Returns the bytes freed.
    pub fn remove(&self, name: &Name) -> Result<u64> {
        let mut freed = self.repo(&name.model.repo).remove(&name.model)?;
        let mut others = names::short_names().filter_map(|text| Name::parse(&text).ok());
        if !others.any(|other| other.model.repo == name.model.repo && self.find(&other).is_some()) {
            for extra in name.extras() {
                freed += self.repo(&extra.repo).remove(extra)?;
            }
        }
        Ok(freed)
    }
}
