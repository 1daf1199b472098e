//! The hub's HTTP interface: listings, and downloads that resume and are verified.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sha2::Digest;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

/// A silence this long ends a connection.
const PATIENCE: Duration = Duration::from_secs(60);
/// A download gives up after this many connections in a row that bring nothing.
const FRUITLESS_TRIES: u32 = 5;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
}

/// A file on the hub.
#[derive(Clone)]
pub struct Remote {
    pub repo: String,
    pub commit: String,
    pub path: String,
    pub size: u64,
    /// SHA-256 for a large file, and git's SHA-1 for a small one.
    pub checksum: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            // Large files redirect to a storage host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    /// Every file of a repository at a revision.
    pub fn list(&self, repo: &str, revision: &str) -> Result<Vec<Remote>> {
        let api = |route: &str| {
            let response = self.get(&format!("api/models/{repo}/{route}"), 0).map_err(|cause| {
                anyhow!(
                    "cannot reach {} ({cause}); check the connection, or set HF_ENDPOINT to a mirror",
                    self.endpoint
                )
            })?;
            if response.status().is_success() { Ok(response) } else { Err(refusal(repo, response.status())) }
        };
        let garbled = || format!("{} does not answer as a model hub; check HF_ENDPOINT and any proxy", self.endpoint);
        let Revision { sha } = api(&format!("revision/{revision}"))?.body_mut().read_json().with_context(garbled)?;
        ensure!(is_hex(&sha), garbled());

        let (mut files, mut next) = (Vec::new(), Some("recursive=true".to_owned()));
        while let Some(query) = next {
            let mut page = api(&format!("tree/{sha}?{query}"))?;
            next = next_query(&page).filter(|next| *next != query);
            let entries: Vec<Entry> = page.body_mut().read_json().with_context(garbled)?;
            for Entry { path, size, oid, lfs, .. } in entries.into_iter().filter(|entry| entry.r#type == "file") {
                // Paths and checksums become file names here, so neither may lead out of the cache.
                let checksum = lfs.map_or(oid, |lfs| lfs.oid);
                ensure!(Path::new(&path).components().all(|part| matches!(part, Component::Normal(_))), garbled());
                // The hub masks checksums from those who may not download.
                ensure!(is_hex(&checksum), refusal(repo, StatusCode::FORBIDDEN));
                files.push(Remote { repo: repo.to_owned(), commit: sha.clone(), path, size, checksum });
            }
        }
        Ok(files)
    }

    /// Completes `partial` from wherever it ends, and deletes it if its checksum is then wrong.
    pub fn download(&self, remote: &Remote, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let mut sink = Sink::open(partial, remote, bar)?;
        let route = format!("{}/resolve/{}/{}", remote.repo, remote.commit, utf8_percent_encode(&remote.path, ESCAPED));
        let (mut furthest, mut fruitless) = (sink.written, 0);
        while sink.written < remote.size {
            let cause = match self.get(&route, sink.written) {
                Ok(response) if response.status().is_success() => sink.receive(response)?,
                Ok(response) if is_passing(response.status()) => format!("the server answered {}", response.status()),
                Ok(response) => return Err(refusal(&remote.repo, response.status())),
                Err(error) => error.to_string(),
            };
            if sink.written > furthest {
                (furthest, fruitless) = (sink.written, 0);
                continue;
            }
            fruitless += 1;
            ensure!(fruitless < FRUITLESS_TRIES, "{cause}; run the command again to resume");
            std::thread::sleep(Duration::from_millis(250 << fruitless));
        }
        sink.file.sync_all()?;
        if sink.hasher.finish() != remote.checksum {
            fs::remove_file(partial)?;
            bail!("its checksum is wrong, so it was discarded; run the command again, or try another HF_ENDPOINT");
        }
        Ok(())
    }

    fn get(&self, route: &str, from: u64) -> Result<Response<ureq::Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{route}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        request.call()
    }
}

/// A partial file, with the hash of what it holds.
struct Sink<'a> {
    file: File,
    hasher: Hasher,
    written: u64,
    remote: &'a Remote,
    bar: &'a ProgressBar,
}

impl<'a> Sink<'a> {
    fn open(path: &Path, remote: &'a Remote, bar: &'a ProgressBar) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(file.metadata()?.len().min(remote.size))?;
        let mut hasher = Hasher::new(remote);
        let written = io::copy(&mut io::BufReader::with_capacity(1 << 20, bar.wrap_read(&file)), &mut hasher)?;
        bar.reset_eta();
        Ok(Self { file, hasher, written, remote, bar })
    }

    /// Appends a response's body, and says why it ended. Only the disk's errors are errors.
    fn receive(&mut self, response: Response<ureq::Body>) -> io::Result<String> {
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // The server ignored the range and sends the file from its start.
            self.file.rewind()?;
            (self.hasher, self.written) = (Hasher::new(self.remote), 0);
        }
        let mut body = response.into_body().into_reader().take(self.remote.size - self.written);
        let mut buffer = vec![0; 1 << 20];
        loop {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok("the server sent too little".to_owned()),
                Ok(count) => &buffer[..count],
                Err(error) => return Ok(format!("the connection broke ({error})")),
            };
            self.file.write_all(bytes)?;
            self.hasher.write_all(bytes)?;
            self.written += bytes.len() as u64;
            self.bar.set_position(self.written);
        }
    }
}

enum Hasher {
    Large(sha2::Sha256),
    Git(sha1::Sha1),
}

impl Hasher {
    fn new(remote: &Remote) -> Self {
        match remote.checksum.len() {
            64 => Self::Large(sha2::Sha256::new()),
            _ => Self::Git(sha1::Sha1::new_with_prefix(format!("blob {}\0", remote.size))),
        }
    }

    fn finish(self) -> String {
        match self {
            Self::Large(hasher) => hex::encode(hasher.finalize()),
            Self::Git(hasher) => hex::encode(hasher.finalize()),
        }
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Large(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The query of a listing's next page. The link's host is dropped: behind a mirror it names the hub itself.
fn next_query(page: &Response<ureq::Body>) -> Option<String> {
    let link = page.headers().get("link")?.to_str().ok()?.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn refusal(repo: &str, status: StatusCode) -> anyhow::Error {
    let advice = match status.as_u16() {
        401 | 403 | 404 => "check the name; if it is private or gated, accept its terms and set HF_TOKEN",
        _ => "try again later",
    };
    anyhow!("the hub refused {repo} ({status}); {advice}")
}
