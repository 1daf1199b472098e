//! The hub's HTTP interface: listings, headers, and downloads that resume and are verified.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::path::{Component, Path};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sha2::Digest;
use strata_model::gguf::Header;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};

/// A silence this long ends a connection.
const PATIENCE: Duration = Duration::from_secs(60);
/// A download gives up after this many connections in a row that bring nothing.
const FRUITLESS_TRIES: u32 = 5;
/// A shard without a vocabulary has a header of less than this.
const FIRST_RANGE: u64 = 256 << 10;
const BUFFER_BYTES: usize = 1 << 20;
const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const IN_PATH: &AsciiSet = &IN_SEGMENT.remove(b'/');
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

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
    pub fn new(endpoint: String, token: Option<String>) -> Result<Self> {
        // The HTTP library would pass over such a proxy, and connect directly.
        let is_unusable = |name: &&str| super::variable(name).is_some_and(|url| ureq::Proxy::new(&url).is_err());
        if let Some(name) = PROXY_VARIABLES.into_iter().find(is_unusable) {
            bail!("{name} is not a proxy's address; write it as http://HOST:PORT or socks5h://HOST:PORT, or unset it");
        }
        let config = crate::http::config()
            // Large files redirect to a storage host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_per_read(Some(PATIENCE));
        Ok(Self { agent: config.build().into(), endpoint, token })
    }

    /// Every file of a repository at a revision.
    pub fn list(&self, repo: &str, revision: &str) -> Result<Vec<Remote>> {
        let api = |route: &str| {
            let response = self.get(&format!("api/models/{repo}/{route}"), None).map_err(|cause| {
                anyhow!(
                    "cannot reach {} ({cause}); check the connection, or set HF_ENDPOINT to a mirror",
                    self.endpoint
                )
            })?;
            if response.status().is_success() { Ok(response) } else { Err(refusal(repo, response.status())) }
        };
        let garbled = || format!("{} does not answer as a model hub; check HF_ENDPOINT and any proxy", self.endpoint);
        let revision = utf8_percent_encode(revision, IN_SEGMENT);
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

    /// A GGUF's header, read by range requests that grow until it is whole.
    pub fn header(&self, remote: &Remote) -> Result<Header> {
        let mut start = Vec::new();
        loop {
            let range = start.len() as u64..(4 * start.len() as u64).max(FIRST_RANGE).min(remote.size);
            let sent = self.transfer(remote, range.clone(), &mut start);
            if let Some(header) = Header::parse(&start)? {
                header.check_length(remote.size)?;
                return Ok(header);
            }
            sent?;
            ensure!(range.end < remote.size, "the file ends inside its header");
        }
    }

    /// Completes `partial` from wherever it ends, and deletes it if its checksum is then wrong.
    pub fn download(&self, remote: &Remote, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(partial)?;
        file.set_len(file.metadata()?.len().min(remote.size))?;
        let mut hasher = Hasher::new(remote);
        let written = io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, bar.wrap_read(&file)), &mut hasher)?;
        bar.reset_eta();
        self.transfer(remote, written..remote.size, &mut bar.wrap_write(Hashed { file: &file, hasher: &mut hasher }))?;
        file.sync_all()?;
        if hasher.finish() != remote.checksum {
            fs::remove_file(partial)?;
            bail!("its checksum is wrong, so it was discarded; run the command again, or try another HF_ENDPOINT");
        }
        Ok(())
    }

    /// Writes a range of a file to `sink`, over as many connections as that takes.
    fn transfer(&self, remote: &Remote, mut range: Range<u64>, sink: &mut dyn Write) -> Result<()> {
        let route = format!("{}/resolve/{}/{}", remote.repo, remote.commit, utf8_percent_encode(&remote.path, IN_PATH));
        let mut fruitless = 0;
        while !range.is_empty() {
            let Range { start, end } = range;
            let wanted = if end < remote.size { Some(format!("{start}-{}", end - 1)) } else { None };
            let cause = match self.get(&route, wanted.or((start > 0).then(|| format!("{start}-")))) {
                Ok(response) if response.status().is_success() => receive(response, remote.size, &mut range, sink)?,
                Ok(response) if is_passing(response.status()) => format!("the server answered {}", response.status()),
                Ok(response) => return Err(refusal(&remote.repo, response.status())),
                Err(error) => error.to_string(),
            };
            if range.start > start {
                fruitless = 0;
                continue;
            }
            fruitless += 1;
            ensure!(fruitless < FRUITLESS_TRIES, "{cause}; run the command again to resume");
            std::thread::sleep(Duration::from_millis(250 << fruitless));
        }
        Ok(())
    }

    fn get(&self, route: &str, range: Option<String>) -> Result<Response<ureq::Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{route}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={range}"));
        }
        request.call()
    }
}

/// Passes on what a response holds of `range`, which shrinks, and says why it ended. Only the sink's errors are errors.
///
/// A proxy or a Wi-Fi portal may answer with a page of its own and a 200. Nothing of that must reach a partial file.
fn receive(
    response: Response<ureq::Body>,
    size: u64,
    range: &mut Range<u64>,
    sink: &mut dyn Write,
) -> io::Result<String> {
    let (head, body) = response.into_parts();
    let (is_html, length) = (body.mime_type() == Some("text/html"), body.content_length());
    let mut body = BufReader::with_capacity(BUFFER_BYTES, body.into_reader());
    if is_html || body.fill_buf().is_ok_and(starts_as_html) {
        return Ok("a web page came in place of the file; sign in to the network, or check the proxy".to_owned());
    }
    let is_wanted = match (head.status, head.headers.get("content-range")) {
        (StatusCode::PARTIAL_CONTENT, Some(sent)) => {
            sent.as_bytes().starts_with(format!("bytes {}-", range.start).as_bytes())
        }
        (StatusCode::PARTIAL_CONTENT, None) => true,
        _ => range.end < size || length.is_none_or(|length| length == size),
    };
    if !is_wanted {
        return Ok("the server sent something other than the file; check HF_ENDPOINT and any proxy".to_owned());
    }
    // A server that ignores ranges sends the file from its start.
    let known = if head.status == StatusCode::PARTIAL_CONTENT { 0 } else { range.start };
    if let Err(error) = io::copy(&mut body.by_ref().take(known), &mut io::sink()) {
        return Ok(format!("the connection broke ({error})"));
    }
    let mut body = body.take(range.end - range.start);
    loop {
        let bytes = match body.fill_buf() {
            Ok([]) => return Ok("the server sent too little".to_owned()),
            Ok(bytes) => bytes,
            Err(error) => return Ok(format!("the connection broke ({error})")),
        };
        sink.write_all(bytes)?;
        let count = bytes.len();
        body.consume(count);
        range.start += count as u64;
    }
}

fn starts_as_html(bytes: &[u8]) -> bool {
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    start.starts_with(b"<!doctype") || start.starts_with(b"<html")
}

/// Hashes what it writes to a file.
struct Hashed<'a> {
    file: &'a File,
    hasher: &'a mut Hasher,
}

impl Write for Hashed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.hasher.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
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
