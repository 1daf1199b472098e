//! A model hub on loopback that can misbehave. Like the real one, it redirects large files to another host name.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha2::Digest;

/// Flash-Next's name pins this commit, so it serves for every repository.
pub const COMMIT: &str = "ed59f92082b1e93c0e96d60a8b11aab089b52f09";
const PAGE_ENTRIES: usize = 3;

/// What happens to one request for the rest of a large file.
pub enum Fault {
    CutAfter(usize),
    WrongBytes,
    IgnoreRange,
    Status(u16),
    /// A 200 with these headers and this body.
    Page(&'static str, &'static str),
}

pub struct File {
    pub repo: String,
    pub path: String,
    pub bytes: Vec<u8>,
    /// The size that listings give.
    pub size: u64,
    checksum: String,
}

/// A request that the hub has seen.
#[derive(Debug)]
pub struct Seen {
    pub path: String,
    pub from: usize,
    /// The last byte, if the range has one, as it does for a header.
    pub last: Option<usize>,
    pub token: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<File>,
    pub faults: VecDeque<Fault>,
    pub seen: Vec<Seen>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(State::default())));
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| state.lock().unwrap().answer(stream.unwrap()))
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn add(&self, repo: &str, path: &str, bytes: &[u8]) {
        let (size, checksum) = (bytes.len() as u64, hex::encode(sha2::Sha256::digest(bytes)));
        self.state().files.push(File { repo: repo.into(), path: path.into(), bytes: bytes.into(), size, checksum });
    }

    /// The offset that each request for the rest of a large file has asked for.
    pub fn offsets(&self) -> Vec<usize> {
        let is_download = |seen: &&Seen| seen.path.starts_with("/storage/") && seen.last.is_none();
        self.state().seen.iter().filter(is_download).map(|seen| seen.from).collect()
    }
}

impl File {
    fn is_large(&self) -> bool {
        !self.path.ends_with(".json")
    }

    fn entry(&self) -> serde_json::Value {
        let small = if self.is_large() { &[] } else { &self.bytes[..] };
        let oid = sha1::Sha1::digest([format!("blob {}\0", self.size).as_bytes(), small].concat());
        let lfs = self.is_large().then(|| json!({"oid": self.checksum}));
        json!({"type": "file", "path": self.path, "size": self.size, "oid": hex::encode(oid), "lfs": lfs})
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let lines: Vec<_> = lines.collect();
        let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let path = lines[0].split(' ').nth(1).unwrap();
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let (from, last) = range.map_or((0, None), |(from, last)| (from.parse().unwrap(), last.parse().ok()));
        let token = header("authorization: Bearer ").map(String::from);
        self.seen.push(Seen { path: path.into(), from, last, token });

        let port = stream.local_addr().unwrap().port();
        let mut send = |status: u16, headers: &str, body: &[u8], sent: usize| {
            let head =
                format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
        };
        let in_repo = |file: &&File| path.starts_with(&format!("/api/models/{}/", file.repo));
        let entries: Vec<_> = self.files.iter().filter(in_repo).map(File::entry).collect();
        let wanted =
            self.files.iter().find(|file| path.ends_with(&format!("/{}/resolve/{COMMIT}/{}", file.repo, file.path)));
        match wanted {
            None if entries.is_empty() => send(404, "", b"", 0),
            None if path.contains("/revision/") => {
                send(200, "", json!({"sha": COMMIT}).to_string().as_bytes(), usize::MAX)
            }
            None => {
                let start = path.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
                let end = entries.len().min(start + PAGE_ENTRIES);
                let link = format!("link: <http://localhost:{port}/?recursive=true&cursor={end}>; rel=\"next\"\r\n");
                let page = json!(entries[start..end]).to_string();
                send(200, if end < entries.len() { &link } else { "" }, page.as_bytes(), usize::MAX);
            }
            Some(file) if !file.is_large() => send(200, "", &file.bytes, usize::MAX),
            Some(_) if !path.starts_with("/storage/") => {
                send(302, &format!("location: http://localhost:{port}/storage{path}\r\n"), b"", 0);
            }
            Some(File { bytes, .. }) => {
                let end = last.map_or(bytes.len(), |last: usize| bytes.len().min(last + 1));
                let (status, rest) = (if range.is_some() { 206 } else { 200 }, &bytes[from..end]);
                let sent_range = format!("content-range: bytes {from}-{}/{}\r\n", end - 1, bytes.len());
                match self.faults.pop_front_if(|_| last.is_none()) {
                    None => send(status, if range.is_some() { &sent_range } else { "" }, rest, usize::MAX),
                    Some(Fault::Page(headers, body)) => send(200, headers, body.as_bytes(), usize::MAX),
                    Some(Fault::CutAfter(sent)) => send(status, "", rest, sent),
                    Some(Fault::WrongBytes) => send(status, "", &vec![b'?'; rest.len()], usize::MAX),
                    Some(Fault::IgnoreRange) => send(200, "", bytes, usize::MAX),
                    Some(Fault::Status(status)) => send(status, "", b"", 0),
                }
            }
        }
    }
}
