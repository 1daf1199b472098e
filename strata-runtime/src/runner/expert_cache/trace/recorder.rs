//! Writes a routing trace while a model runs. Each record is written at once, so a killed process leaves a whole trace.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use positioned_io::WriteAt;
use strata_kernels::ops::Served;

use super::{Kind, MOST_BYTES, ROWS_BITS, TAG, Trace, TraceError, VERSION, encode_record, read_bytes};
use crate::runner::expert_cache::directory::LayerSize;

/// By default it records nothing.
#[derive(Default)]
pub(crate) struct TraceRecorder {
    file: Option<File>,
    path: PathBuf,
    written: u64,
}

impl TraceRecorder {
    /// The file may be new or empty, or a trace of the same layers, which is then continued.
    pub(in crate::runner::expert_cache) fn open(path: &Path, layers: &[LayerSize]) -> Result<Self, TraceError> {
        let occupied = || TraceError::Occupied { path: path.to_owned() };
        // Asked before opening, since reading a pipe would wait for ever.
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(occupied());
        }
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let mut file = file.map_err(TraceError::io(path))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(TraceError::InUse { path: path.to_owned() });
        }
        let sizes: Vec<_> = layers.iter().flat_map(|layer| [layer.count, layer.active, layer.blob_bytes]).collect();
        let layers = encode_record(Kind::Layers, sizes.into_iter().map(|size| size as u32));
        let header = [&TAG[..], &VERSION.to_le_bytes(), &layers].concat();
        let older = read_bytes(&file).map_err(TraceError::io(path))?;
        match &older[..] {
            [] => file.write_all_at(0, &header).map_err(TraceError::io(path))?,
            older if older.starts_with(&header) => drop(Trace::decode(older, path)?),
            _ => return Err(occupied()),
        }
        Ok(Self { file: Some(file), path: path.to_owned(), written: older.len().max(header.len()) as u64 })
    }

    pub fn window(&mut self, journal: &[Served]) {
        self.record(Kind::Window, journal.iter().map(|served| served.expert << ROWS_BITS | u32::from(served.rows)));
    }

    pub fn kept(&mut self, tokens: usize) {
        self.record(Kind::Kept, [tokens as u32].into_iter());
    }

    pub fn chunk(&mut self, rows: usize) {
        self.record(Kind::Chunk, [rows as u32].into_iter());
    }

    /// Those of a chunk's last rows, in the layer that starts at `first`.
    pub fn choices(&mut self, first: usize, choices: &[u16]) {
        self.record(Kind::Choices, choices.iter().map(|&expert| (first as u32 + u32::from(expert)) << ROWS_BITS | 1));
    }

    /// A trace that cannot go on is no reason to fail a request.
    fn record(&mut self, kind: Kind, words: impl ExactSizeIterator<Item = u32>) {
        let Some(file) = &mut self.file else { return };
        let bytes = encode_record(kind, words);
        let end = self.written + bytes.len() as u64;
        let result = match end {
            ..=MOST_BYTES => file.write_all_at(self.written, &bytes),
            _ => Err(io::Error::other(format!("a trace holds at most {} MiB", MOST_BYTES >> 20))),
        };
        match result {
            Ok(()) => self.written = end,
            Err(error) => {
                tracing::warn!("the routing trace {} ends here: {error}", self.path.display());
                // Half a record would spoil the rest.
                let _ = file.set_len(self.written);
                self.file = None;
            }
        }
    }
}
