//! The names of the cache's files. A name is a hash of everything that decides the file's contents, so a file of
//! another model, build, device or prompt is never even opened.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use positioned_io::ReadAt;
use rayon::prelude::*;
use sha2::{Digest as _, Sha256};
use strata_kernels::ops::PAGE_TOKENS;
use strata_kernels::platform;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::blocks::VERSION;
use crate::EngineOptions;
use crate::prompt::Prompt;
use crate::runner::{Runner, RunnerInfo};

pub(super) const PAGE: usize = PAGE_TOKENS as usize;
/// A file up to this size is hashed whole. Reading all of a large model would add a minute to every start.
const WHOLE_FILE: u64 = 256 << 20;
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 64 << 10;

/// A SHA-256. One user must not be able to make a prompt that passes for another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(pub [u8; 32]);

/// A file of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub key: Key,
    /// The tokens of the checkpoint whose state it holds. A full page has none.
    pub length: Option<usize>,
}

/// A checkpoint's files.
pub(crate) struct Entry {
    pub length: usize,
    /// One for each piece of its image.
    pub(super) names: Vec<Name>,
}

impl Key {
    /// The key of the empty prompt, from which all others follow.
    pub fn root(runner: &Runner, options: &EngineOptions) -> io::Result<Self> {
        let (model, info) = (runner.model(), runner.info());
        let describe = |part: &RunnerInfo| match &part.gpu {
            Some(gpu) => {
                let (driver, code) = (strata_kernels::driver_version().ok(), part.code_architecture);
                format!("{:?}", (&gpu.name, gpu.architecture, gpu.multiprocessors, driver, code))
            }
            None => {
                let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
                format!("{:?}", system.ok().and_then(|system| Some(system.cpus().first()?.brand().to_owned())))
            }
        };
        // Where a split is cut matters only between devices of different kinds.
        let mut device: Vec<_> = info.devices().iter().map(|part| (part.layers.start, describe(part))).collect();
        device.dedup_by(|later, earlier| later.1 == earlier.1);
        // A safetensors model has its settings in a file that holds no weights.
        let described = (model.folder().map(|_| model.metadata()), &model.rope, model.draft.is_some());
        let settings = (info.context, options.runner.cache, options.runner.hyper, options.max_picture_pixels);
        let build = (VERSION, env!("CARGO_PKG_VERSION"), Self::of_program()?);
        let files: Vec<_> = model.open_files().collect();
        let files = files.into_par_iter().map(Self::of_file).collect::<io::Result<Vec<_>>>()?;
        Ok(Self(Sha256::digest(format!("{:?}", (build, device, files, described, settings))).into()))
    }

    /// It is remembered, since an upgrade may replace the program's file before an engine is loaded again.
    fn of_program() -> io::Result<Self> {
        static KEY: OnceLock<Key> = OnceLock::new();
        if let Some(&key) = KEY.get() {
            return Ok(key);
        }
        let key = Self::of_file(&File::open(std::env::current_exe()?)?)?;
        Ok(*KEY.get_or_init(|| key))
    }

    /// A large file is known by samples of its contents and by its times, of which no write leaves both as they were.
    fn of_file(file: &File) -> io::Result<Self> {
        let (metadata, mut hasher) = (file.metadata()?, Sha256::new());
        let length = metadata.len();
        let mut stride = SAMPLE_BYTES;
        if length > WHOLE_FILE {
            stride = length / SAMPLES;
            hasher.update(format!("{:?}", (length, metadata.modified()?, platform::change_time(&metadata))));
        }
        let mut sample = vec![0; SAMPLE_BYTES as usize];
        for offset in (0..length).step_by(stride as usize) {
            let sample = &mut sample[..SAMPLE_BYTES.min(length - offset) as usize];
            file.read_exact_at(offset, sample)?;
            hasher.update(sample);
        }
        Ok(Self(hasher.finalize().into()))
    }

    /// The key of a prompt's start up to the end of `rows`, if this is the key up to their start.
    fn then(self, prompt: &Prompt, rows: Range<usize>) -> Self {
        let mut hasher = Sha256::new_with_prefix(self.0);
        hasher.update(rows.len().to_le_bytes());
        hasher.update(bytemuck::cast_slice::<_, u8>(&prompt.tokens[rows.clone()]));
        for picture in prompt.pictures.iter().filter(|picture| rows.contains(&picture.start)) {
            hasher.update(picture.start.to_le_bytes());
            hasher.update(picture.digest);
        }
        Self(hasher.finalize().into())
    }

    /// The full pages among the first `length` tokens of a prompt, if this is the root.
    pub fn pages(self, prompt: &Prompt, length: usize) -> impl Iterator<Item = Name> {
        (0..length / PAGE).scan(self, move |key, page| {
            *key = key.then(prompt, page * PAGE..(page + 1) * PAGE);
            Some(Name { key: *key, length: None })
        })
    }

    /// The state after `length` tokens, if this is the root. `pages` has at least the full pages before it.
    pub fn state(self, prompt: &Prompt, length: usize, pages: &[Name]) -> Name {
        let before = pages[..length / PAGE].last().map_or(self, |page| page.key);
        Name { key: before.then(prompt, length / PAGE * PAGE..length), length: Some(length) }
    }

    pub fn entry(self, prompt: &Prompt, length: usize) -> Entry {
        let mut names: Vec<_> = self.pages(prompt, length).collect();
        names.push(self.state(prompt, length, &names));
        Entry { length, names }
    }
}

impl Name {
    /// Only the exact spelling is taken, so that no other file passes for ours.
    pub fn parse(text: &str) -> Option<Self> {
        let (digits, rest) = text.split_once('.')?;
        let mut name = Self { key: Key([0; 32]), length: rest.strip_suffix(".state").and_then(|n| n.parse().ok()) };
        hex::decode_to_slice(digits, &mut name.key.0).ok()?;
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.length {
            Some(length) => write!(f, "{}.{length}.state", hex::encode(self.key.0)),
            None => write!(f, "{}.page", hex::encode(self.key.0)),
        }
    }
}
