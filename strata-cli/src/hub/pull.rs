//! Downloads a model with its companions, once their headers have shown that they can run.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{DecimalBytes, ProgressBar};
use strata_model::gguf::{Contents, Header};
use strata_model::{FileKind, FileName, Outline};

use super::client::{Client, Remote};
use super::listing::Listing;
use super::names::Name;
use super::{Hub, ModelFiles, cache, endpoint, total_bytes, variable};
use crate::machine;
use crate::terminal::{self, note};

/// A download past this size waits for a yes.
const LARGE_DOWNLOAD: u64 = 2_000_000_000;

/// The files to fetch.
struct Plan {
    /// The weights, and any n-gram table.
    needed: Vec<Remote>,
    /// The draft layer and the tower, without which the model still runs.
    optional: Vec<Remote>,
}

struct Download<'a> {
    hub: &'a Hub,
    name: &'a Name,
    client: Client,
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

impl Hub {
    /// Downloads what the cache lacks. Unless `agreed`, asks before a large download.
    pub fn pull(&self, name: &Name, agreed: bool) -> Result<ModelFiles> {
        let repo = &name.repo;
        if is_offline() {
            let missing = || format!("{repo} is not downloaded; unset HF_HUB_OFFLINE to get it");
            return self.find(name).with_context(missing);
        }
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(self.home.join("token")).ok());
        let client = Client::new(endpoint(), token.map(|token| token.trim().to_owned()))?;
        let download = Download { hub: self, name, client };
        let Plan { mut needed, optional } = download.plan()?;
        download.settle(needed.iter().chain(&optional).map(|file| download.missing_bytes(file)).sum(), agreed)?;

        // With the weights last, a model whose weights are cached has all its other files too.
        needed.sort_by_key(|file| (kind(file) != Some(FileKind::NgramTable), file.size));
        let count = optional.len() + needed.len();
        for (index, file) in optional.iter().chain(&needed).enumerate() {
            let fetched = download.fetch(file, &format!("File {} of {count}", index + 1));
            match fetched.with_context(|| format!("cannot download {}", file.path)) {
                Err(error) if index < optional.len() => tracing::warn!("going on without an optional file: {error:#}"),
                fetched => fetched?,
            }
        }
        self.find(name).with_context(|| format!("{repo} vanished from {}", self.root.display()))
    }
}

fn kind(file: &Remote) -> Option<FileKind> {
    FileName::parse(&file.path).map(|name| name.kind)
}

impl Download<'_> {
    fn plan(&self) -> Result<Plan> {
        let Name { repo, revision, pick, .. } = self.name;
        let files = self.client.list(repo, revision)?;
        let listing = Listing::new(repo, files.iter().map(|file| file.path.as_str()));
        let remotes = |paths: Vec<&str>| -> Vec<Remote> {
            paths.iter().filter_map(|path| files.iter().find(|file| file.path == *path)).cloned().collect()
        };
        let mut needed = remotes(listing.model(pick)?);
        let first = needed[0].path.clone();
        let refused = || format!("{repo} was not downloaded");
        if needed.iter().any(|file| kind(file) == Some(FileKind::Safetensors)) {
            self.check_folder(&needed).with_context(refused)?;
            return Ok(Plan { needed, optional: Vec::new() });
        }
        let outline = self.outline(&needed).with_context(refused)?;
        if outline.needs_ngram_table() {
            let table = remotes(listing.companion(&first, FileKind::NgramTable));
            ensure!(!table.is_empty(), "{first} needs an n-gram table, and {repo} has none; choose another file");
            outline.check_ngram_table(&self.header(&table[0])?).with_context(refused)?;
            needed.extend(table);
        }

        let mut optional = Vec::new();
        let mut add = |what: &str, files: Result<Vec<Remote>>| match files {
            Ok(files) => optional.extend(files),
            Err(error) => tracing::warn!("going on without a {what}: {error:#}"),
        };
        if !outline.has_draft() {
            let files = self.pinned_draft().unwrap_or_else(|| Ok(remotes(listing.companion(&first, FileKind::Draft))));
            let fits = |headers: &[Header]| outline.check_draft(headers);
            add("draft layer", files.and_then(|files| self.fitting(files, Contents::Draft, fits)));
        }
        let tower = remotes(listing.companion(&first, FileKind::Tower));
        add("vision tower", self.fitting(tower, Contents::Tower, |headers| outline.check_tower(&headers[0])));
        Ok(Plan { needed, optional })
    }

    fn pinned_draft(&self) -> Option<Result<Vec<Remote>>> {
        let draft = self.name.draft?;
        Some(self.client.list(draft.repo, draft.commit).and_then(|files| {
            let file = files.into_iter().find(|file| file.path == draft.path);
            Ok(vec![file.with_context(|| format!("{} has no {}", draft.repo, draft.path))?])
        }))
    }

    fn outline(&self, shards: &[Remote]) -> Result<Outline> {
        let cannot_run = || format!("Strata cannot run {}", shards[0].path);
        let first = self.header(&shards[0])?;
        Outline::check_first(&first).with_context(cannot_run)?;
        let headers = [Ok(first)].into_iter().chain(shards[1..].iter().map(|shard| self.header(shard)));
        Outline::check(&headers.collect::<Result<Vec<_>>>()?).with_context(cannot_run)
    }

    /// Gives back a companion's shards if they hold what their name says, and fit the model.
    fn fitting(
        &self,
        shards: Vec<Remote>,
        expected: Contents,
        fits: impl Fn(&[Header]) -> strata_model::Result<()>,
    ) -> Result<Vec<Remote>> {
        let headers = shards.iter().map(|shard| self.header(shard)).collect::<Result<Vec<_>>>()?;
        if let Some((file, header)) = shards.first().zip(headers.first()) {
            ensure!(header.contents() == expected, "{} holds {}", file.path, header.contents());
            fits(&headers).with_context(|| format!("{} does not fit the model", file.path))?;
        }
        Ok(shards)
    }

    /// Checks a safetensors model's configuration and tokenizer, which leaves nothing in the cache if they are refused.
    fn check_folder(&self, files: &[Remote]) -> Result<()> {
        if files.iter().all(|file| self.is_cached(file)) {
            return Ok(());
        }
        let folder = tempfile::tempdir()?;
        for file in files.iter().filter(|file| kind(file).is_none()) {
            self.client.download(file, &folder.path().join(&file.path), &ProgressBar::hidden())?;
        }
        Outline::check_folder(folder.path()).context("Strata cannot run it")
    }

    fn header(&self, file: &Remote) -> Result<Header> {
        let header = if self.is_cached(file) {
            Header::read(self.hub.repo(&file.repo).blob(&file.checksum)).map_err(Into::into)
        } else {
            self.client.header(file)
        };
        header.with_context(|| format!("cannot read the header of {}", file.path))
    }

    fn is_cached(&self, file: &Remote) -> bool {
        fs::metadata(self.hub.repo(&file.repo).blob(&file.checksum)).is_ok_and(|metadata| metadata.len() == file.size)
    }

    fn missing_bytes(&self, file: &Remote) -> u64 {
        let partial = self.hub.repo(&file.repo).partial(&file.checksum);
        if self.is_cached(file) { 0 } else { file.size.saturating_sub(total_bytes([partial])) }
    }

    /// Makes sure of the room on the disk, and of the user's consent.
    fn settle(&self, bytes: u64, agreed: bool) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (repo, root) = (&self.name.repo, &self.hub.root);
        let free = machine::require_room(root, bytes)
            .with_context(|| format!("{repo} does not fit; make room, or set HF_HOME to another disk"))?;
        note!("{repo}: {} to download into {} ({} free)", DecimalBytes(bytes), root.display(), DecimalBytes(free));
        if bytes > LARGE_DOWNLOAD && !agreed && !terminal::confirm(&format!("Download {}?", DecimalBytes(bytes)))? {
            bail!("nothing was downloaded; pass --yes to allow it, or try the small `-m smollm2`");
        }
        Ok(())
    }

    fn fetch(&self, file: &Remote, label: &str) -> Result<()> {
        let repo = self.hub.repo(&file.repo);
        let unwritable = || format!("cannot write to {}; set HF_HOME to another folder", self.hub.root.display());
        let lock = repo.lock_file(&file.checksum).with_context(unwritable)?;
        if lock.try_lock().is_err() {
            note!("Waiting for another program that is downloading {}", file.path);
            lock.lock()?;
        }
        if !self.is_cached(file) {
            let partial = repo.partial(&file.checksum);
            cache::create_parent(&partial)?;
            self.client.download(file, &partial, &terminal::bytes_bar(label, file.size))?;
            fs::rename(partial, repo.blob(&file.checksum))?;
        }
        repo.link(&file.commit, &file.path, &file.checksum)?;
        if file.repo == self.name.repo {
            repo.set_ref(&self.name.revision, &file.commit)?;
        }
        Ok(())
    }
}
