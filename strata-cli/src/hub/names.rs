//! What a model's name stands for: a repository, a revision, and which of its models is meant.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;

use super::catalog::{self, FLASH_NEXT, PinnedFile, SMOLLM2, SMOLLM2_REPO};
use super::listing::Pick;

pub const MAIN: &str = "main";
const HUB_HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];

/// A model on the hub.
pub struct Name {
    pub repo: String,
    pub revision: String,
    /// Whether the user named the revision, so that a cached copy of another one will not do.
    pub is_exact: bool,
    pub pick: Pick,
    /// The draft layer to take in place of the repository's own.
    pub draft: Option<PinnedFile>,
}

impl Name {
    /// Reads a short name or `owner/repo`, either with `:quant`, or the address of a page or file on the hub.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(address) = hub_address(text) {
            let advice = || format!("`{text}` is not a model's address; paste that of its page or of its .gguf file");
            return Self::from_address(&address).with_context(advice);
        }
        ensure!(!text.contains("://"), "`{text}` is not on the Hugging Face hub; download the file and give its path");
        let (base, quant) = split_quant(text);
        if let Some(entry) = catalog::family(base).next() {
            let quant = quant.unwrap_or_else(|| entry.quant.to_owned());
            let known: Vec<_> = catalog::family(base).map(|entry| entry.quant).collect();
            let is_known = base != FLASH_NEXT || known.contains(&&*quant);
            ensure!(is_known, "{base} has no `{quant}`; choose from {}", known.join(", "));
            let name = Self::latest(entry.repo, Pick::Quant(quant));
            return Ok(Self { revision: entry.commit.to_owned(), draft: entry.draft, ..name });
        }
        let repo = if base == SMOLLM2 { SMOLLM2_REPO } else { base };
        if !is_repo(repo) {
            let names: Vec<_> = catalog::names().collect();
            bail!("`{text}` is not a model's name; give owner/repo:quant, or one of {}", names.join(", "));
        }
        Ok(Self::latest(repo, quant.map_or(Pick::Only, Pick::Quant)))
    }

    fn latest(repo: &str, pick: Pick) -> Self {
        Self { repo: repo.to_owned(), revision: MAIN.to_owned(), is_exact: false, pick, draft: None }
    }

    /// Reads `owner/repo[:quant][/tree|blob|raw|resolve/REVISION[/PATH]][?QUERY]`.
    fn from_address(address: &str) -> Option<Self> {
        let address = address.split('#').next()?;
        let (route, query) = address.split_once('?').unwrap_or((address, ""));
        let parts: Vec<_> = route.trim_end_matches('/').splitn(5, '/').map(decode).collect::<Option<_>>()?;
        let [owner, repo, rest @ ..] = &parts[..] else { return None };
        let (repo, quant) = split_quant(repo);
        let repo = format!("{owner}/{repo}");
        let (revision, path) = match rest {
            [] => (MAIN, None),
            [view, revision, path @ ..] if ["tree", "blob", "raw", "resolve"].contains(&&**view) => {
                (&**revision, path.first().cloned())
            }
            _ => return None,
        };
        // A model's page shows a file's details under this query.
        let shown = query.split('&').find_map(|pair| decode(pair.strip_prefix("show_file_info=")?));
        let pick = path.or(shown).map(Pick::Path).or(quant.map(Pick::Quant)).unwrap_or(Pick::Only);
        // A revision becomes a path in the cache.
        let is_model =
            is_repo(&repo) && !["datasets", "spaces"].contains(&&**owner) && revision.split('/').all(is_word);
        is_model.then(|| Self {
            revision: revision.to_owned(),
            is_exact: revision != MAIN,
            ..Self::latest(&repo, pick)
        })
    }
}

/// Whether `text` is written as an address on the web, and so is no path.
pub fn is_address(text: &str) -> bool {
    text.contains("://") || hub_address(text).is_some()
}

/// What follows the host, if `text` leads to the hub or to its mirror.
fn hub_address(text: &str) -> Option<String> {
    if let Some(rest) = text.strip_prefix("hf://") {
        let mut parts = rest.strip_prefix("models/").unwrap_or(rest).splitn(3, '/');
        let (owner, repo) = (parts.next()?, parts.next()?);
        let (repo, revision) = repo.split_once('@').unwrap_or((repo, MAIN));
        return Some(format!("{owner}/{repo}/tree/{revision}/{}", parts.next().unwrap_or_default()));
    }
    let on_mirror = text.strip_prefix(&format!("{}/", super::endpoint()));
    let bare = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let on_hub = bare.split_once('/').filter(|(host, _)| HUB_HOSTS.contains(host)).map(|(_, rest)| rest);
    on_mirror.or(on_hub).map(str::to_owned)
}

/// Ollama writes `:latest` where no quantisation is named, and takes a file's whole name for one.
fn split_quant(text: &str) -> (&str, Option<String>) {
    let (base, quant) = text.split_once(':').unwrap_or((text, "latest"));
    (base, Some(quant.to_ascii_lowercase().trim_end_matches(".gguf").to_owned()).filter(|quant| quant != "latest"))
}

fn decode(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned())
}

fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_repo(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, repo)| is_word(owner) && is_word(repo) && !repo.ends_with(".gguf"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_other_sites_are_not_names() {
        for text in ["../x", "a/b/c", "models/x.gguf", "/x", "llama", "flash-next:q9", "https://example.com/o/r"] {
            assert!(Name::parse(text).is_err(), "{text}");
        }
        for route in ["o", "datasets/o", "datasets/o/r", "o/r/discussions/1", "o/r/tree/..%2F..%2Fx"] {
            assert!(Name::parse(&format!("https://huggingface.co/{route}")).is_err(), "{route}");
        }
    }

    #[test]
    fn pasted_addresses_give_the_repository_revision_and_file() {
        let (quant, path) = (|quant: &str| Pick::Quant(quant.into()), |path: &str| Pick::Path(path.into()));
        for (text, revision, pick) in [
            ("https://huggingface.co/o/r", "main", Pick::Only),
            ("huggingface.co/o/r/", "main", Pick::Only),
            ("https://huggingface.co/o/r/tree/main#files", "main", Pick::Only),
            ("hf.co/o/r:latest", "main", Pick::Only),
            ("hf.co/o/r:Q4_K_M", "main", quant("q4_k_m")),
            ("hf.co/o/r:M-Q4_K_M.gguf", "main", quant("m-q4_k_m")),
            ("https://huggingface.co/o/r/raw/main/m.gguf", "main", path("m.gguf")),
            ("https://huggingface.co/o/r/tree/main/Q2_0", "main", path("Q2_0")),
            ("https://huggingface.co/o/r/blob/v2/a/m%20x.gguf", "v2", path("a/m x.gguf")),
            ("https://hf.co/o/r/resolve/refs%2Fpr%2F1/m.gguf?download=true", "refs/pr/1", path("m.gguf")),
            ("https://huggingface.co/o/r?show_file_info=a%2Fm.gguf", "main", path("a/m.gguf")),
            ("hf://o/r@abc/m.gguf", "abc", path("m.gguf")),
            ("hf://o/r:q8_0", "main", quant("q8_0")),
        ] {
            let name = Name::parse(text).unwrap();
            assert_eq!((&*name.repo, &*name.revision, name.pick), ("o/r", revision, pick), "{text}");
        }
    }
}
