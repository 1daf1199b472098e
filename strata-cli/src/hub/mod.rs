//! Models by name: found in the Hugging Face cache, or downloaded into it.

mod cache;
pub mod catalog;
mod client;
mod listing;
pub mod names;
mod pull;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use strata_model::{Companions, Draft, FileKind, FileName, Model};

use self::cache::{Repo, Snapshot};
use self::names::{MAIN, Name};

/// Where a model's parts are on disk. Each has its shards in order, and is empty if the model lacks it.
#[derive(Default)]
pub struct ModelFiles {
    weights: Vec<PathBuf>,
    ngram_table: Vec<PathBuf>,
    draft: Vec<PathBuf>,
    tower: Vec<PathBuf>,
}

impl ModelFiles {
    /// A model outside the cache, whose other parts are found beside it.
    pub fn at(path: &Path) -> Self {
        Self { weights: vec![path.to_owned()], ..Self::default() }
    }

    /// The first GGUF, or the folder of a safetensors model.
    pub fn path(&self) -> &Path {
        let is_safetensors = |file: &PathBuf| {
            file.to_str().and_then(FileName::parse).is_some_and(|name| name.kind == FileKind::Safetensors)
        };
        let first = &self.weights[0];
        first.parent().filter(|_| self.weights.len() > 1 && self.weights.iter().any(is_safetensors)).unwrap_or(first)
    }

    pub fn bytes(&self) -> u64 {
        total_bytes(self.all())
    }

    /// Opens the model. What `companions` names must fit, but a draft layer or tower that we chose is only warned of.
    pub fn open(&self, mut companions: Companions) -> Result<Model> {
        let draft = self.draft.first().filter(|_| companions.draft == Draft::Find);
        companions.ngram_table = companions.ngram_table.or(self.ngram_table.first().cloned());
        let mut model = Model::open_with(self.path(), companions)?;
        let has_own_draft = model.draft.is_some() && model.draft_file.is_none();
        if let Some(draft) = draft.filter(|&draft| !has_own_draft && model.draft_file.as_ref() != Some(draft)) {
            match model.with_draft(draft) {
                Ok(with_draft) => model = with_draft,
                Err(error) => tracing::warn!("leaving out a draft layer: {error}"),
            }
        }
        if let Some(tower) = self.tower.first() {
            match model.with_vision(tower) {
                Ok(with_tower) => model = with_tower,
                Err(error) => tracing::warn!("leaving out a vision tower: {error}"),
            }
        }
        Ok(model)
    }

    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.weights, &self.ngram_table, &self.draft, &self.tower].into_iter().flatten()
    }
}

/// The cache and the hub that the standard `HF_*` variables name.
pub struct Hub {
    home: PathBuf,
    pub root: PathBuf,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

fn total_bytes(files: impl IntoIterator<Item = impl AsRef<Path>>) -> u64 {
    files.into_iter().filter_map(|file| fs::metadata(file).ok()).map(|metadata| metadata.len()).sum()
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let in_user_cache = || Some(crate::machine::user_cache()?.join("huggingface"));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(in_user_cache);
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        Ok(Self { root: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from), home })
    }

    fn repo(&self, repo: &str) -> Repo {
        Repo::new(&self.root, repo)
    }

    /// The snapshots that may stand for a name, best first.
    fn snapshots(&self, name: &Name) -> impl Iterator<Item = Snapshot> {
        let snapshots = self.repo(&name.repo).snapshots(&name.revision).into_iter();
        snapshots.filter(|snapshot| snapshot.is_current || !name.is_exact)
    }

    /// The model, if all of its weights are cached. Touches no network.
    pub fn find(&self, name: &Name) -> Option<ModelFiles> {
        self.snapshots(name).find_map(|snapshot| {
            let weights = snapshot.listing(&name.repo).model(&name.pick).ok()?;
            Some(self.with_companions(name, &snapshot, weights))
        })
    }

    /// What `remove` would delete of a model's weights, unless that is only part of an unfinished download.
    pub fn find_weights(&self, name: &Name) -> Result<Option<ModelFiles>> {
        if let Some(whole) = self.find(name) {
            return Ok(Some(ModelFiles { draft: Vec::new(), tower: Vec::new(), ..whole }));
        }
        for snapshot in self.snapshots(name).filter(|_| self.unfinished_bytes(&name.repo) == 0) {
            let weights = snapshot.locate(snapshot.listing(&name.repo).matching(&name.pick)?);
            if !weights.is_empty() {
                return Ok(Some(ModelFiles { weights, ..ModelFiles::default() }));
            }
        }
        Ok(None)
    }

    fn with_companions(&self, name: &Name, snapshot: &Snapshot, weights: Vec<&str>) -> ModelFiles {
        let listing = snapshot.listing(&name.repo);
        // The download of a model's weights begins only after that of its companions.
        let companion = |kind| snapshot.locate(listing.companion(weights.first().unwrap_or(&"model.gguf"), kind));
        let pinned = name.draft.and_then(|draft| {
            let snapshots = self.repo(draft.repo).snapshots(draft.commit);
            snapshots.iter().map(|snapshot| snapshot.folder.join(draft.path)).find(|file| file.is_file())
        });
        ModelFiles {
            ngram_table: companion(FileKind::NgramTable),
            draft: pinned.map_or_else(|| companion(FileKind::Draft), |file| vec![file]),
            tower: companion(FileKind::Tower),
            weights: snapshot.locate(weights),
        }
    }

    /// Each cached model, under its shortest name.
    pub fn list(&self) -> Vec<(String, ModelFiles)> {
        let mut candidates: Vec<_> = catalog::names().collect();
        for repo in cache::repos(&self.root) {
            for snapshot in self.repo(&repo).snapshots(MAIN) {
                candidates.extend(snapshot.listing(&repo).quants().iter().map(|quant| format!("{repo}:{quant}")));
            }
            candidates.push(repo);
        }
        let mut models: Vec<(String, ModelFiles)> = Vec::new();
        for text in candidates {
            let found = Name::parse(&text).ok().and_then(|name| self.find(&name));
            let is_new = |files: &ModelFiles| models.iter().all(|(_, known)| known.weights != files.weights);
            models.extend(found.filter(is_new).map(|files| (text, files)));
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

    /// Deletes a model, whole or unfinished, and keeps what another cached model uses. Returns the bytes freed.
    pub fn remove(&self, name: &Name) -> Result<u64> {
        let repo = self.repo(&name.repo);
        // If the model is whole, the unfinished downloads are another's.
        let mut own: Vec<_> = repo.abandoned().filter(|_| self.find(name).is_none()).collect();
        let mut copies = Vec::new();
        for snapshot in self.snapshots(name) {
            let weights = snapshot.listing(&name.repo).matching(&name.pick)?;
            copies.push(self.with_companions(name, &snapshot, weights));
        }
        own.extend(copies.iter().flat_map(|files| files.weights.clone()));
        if own.is_empty() {
            return Ok(0);
        }
        let mut freed = repo.remove(&own)?;

        let others = self.list();
        let in_use: BTreeSet<_> = others.iter().flat_map(|(_, files)| files.all()).collect();
        let unused = copies.iter().flat_map(ModelFiles::all).filter(|file| !in_use.contains(file));
        let unused: Vec<_> = unused.cloned().collect();
        for repo in name.draft.iter().map(|draft| draft.repo).chain([&*name.repo]) {
            freed += self.repo(repo).remove(&unused)?;
        }
        Ok(freed)
    }
}
