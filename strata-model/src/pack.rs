//! Pack files: a model whose routed experts are stored as the kernels read them, so that they can be mapped.
//!
//! A pack file is one GGUF. Each layer's three stacks of experts give way to one tensor with a *blob* in each row,
//! and everything else is copied. Each blob and each row of the n-gram table ends with its own checksum, which is
//! checked when it is read. One more covers the metadata and the other tensors.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use strata_kernels::matmul::ExpertShape;
use strata_kernels::ops::ExpertMatrix;
use strata_kernels::{Format, pack};

use crate::error::{Error, Result, ensure};
use crate::gguf::{Header, Metadata, Writer};
use crate::layers::{Ffn, Moe, Routed, Swiglu};
use crate::model::Model;
use crate::ngram;
use crate::output::Output;
use crate::tensor::Tensor;

/// Changes whenever the layout of a strip or of a blob does.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "strata.pack.version";
const CHECKSUM_KEY: &str = "strata.pack.checksum";
pub(crate) const TABLE_FORMAT_KEY: &str = "strata.pack.table_format";
const BLOBS: &str = "ffn_packed_exps.weight";
const BLOB_CHECKSUM_BYTES: usize = 4;
/// A row of the table has only 90 bytes, so four would make it over 4% larger.
pub(crate) const TABLE_CHECKSUM_BYTES: usize = 2;
const ALIGNMENT: usize = 256;
/// Tensors start on pages of their own, so that each layer's blobs can be pinned alone.
const PAGE_BYTES: u32 = 4096;

impl Moe {
    /// Where an expert's matrices are in its blob, and the blob's size. Its last four bytes are for a checksum.
    pub fn blob_layout(&self) -> (ExpertShape, usize) {
        self.blob_layout_in(self.formats)
    }

    /// The same if its gate, up and down were stored in these formats.
    pub fn blob_layout_in(&self, formats: [Format; 3]) -> (ExpertShape, usize) {
        let (width, hidden, mut end) = (self.router.inputs(), self.hidden, 0_usize);
        let [gate, up, down] = [0, 1, 2].map(|index| {
            let (inputs, outputs) = if index < 2 { (width, hidden) } else { (hidden, width) };
            let (format, offset) = (formats[index], end.next_multiple_of(ALIGNMENT));
            end = offset + pack::packed_bytes(format, inputs, outputs);
            ExpertMatrix { offset: offset as u32, format, strip_bytes: pack::strip_bytes(format, inputs) as u32 }
        });
        (ExpertShape { width, hidden, gate, up, down }, (end + BLOB_CHECKSUM_BYTES).next_multiple_of(ALIGNMENT))
    }
}

/// One layer's experts in a pack file.
#[derive(Clone, Debug)]
pub struct Blobs(pub(crate) Tensor);

impl Blobs {
    /// An expert's blob in the file's mapping. Each is followed by the next.
    pub fn mapped(&self, expert: usize) -> &[u8] {
        self.0.row(expert)
    }

    /// Starts reading an expert's blob from the disk.
    pub fn prefetch(&self, expert: usize) {
        self.0.prefetch_rows(expert..expert + 1);
    }

    /// Copies an expert's blob and checks it.
    pub fn read(&self, expert: usize, blob: &mut [u8]) -> Result<()> {
        self.0.read_rows(expert..expert + 1, blob)?;
        self.check(expert, blob)
    }

    /// Checks an expert's blob against its checksum.
    pub fn check(&self, expert: usize, blob: &[u8]) -> Result<()> {
        check_row::<BLOB_CHECKSUM_BYTES>(&self.0, "expert", expert, blob)
    }
}

/// All of the layer's blobs, in the file's mapping.
impl AsRef<[u8]> for Blobs {
    fn as_ref(&self) -> &[u8] {
        self.0.mapped()
    }
}

/// The checksum of a row but for its last `N` bytes, which hold it. It covers where the row belongs, too.
fn row_checksum<const N: usize>(tensor: &str, index: usize, row: &[u8]) -> [u8; N] {
    let mut hasher = crc32fast::Hasher::new();
    [tensor.as_bytes(), &(index as u32).to_le_bytes(), &row[..row.len() - N]]
        .iter()
        .for_each(|bytes| hasher.update(bytes));
    let checksum = hasher.finalize().to_le_bytes();
    std::array::from_fn(|byte| checksum[byte])
}

fn seal_row<const N: usize>(tensor: &str, index: usize, row: &mut [u8]) {
    let (checksum, start) = (row_checksum::<N>(tensor, index, row), row.len() - N);
    row[start..].copy_from_slice(&checksum);
}

pub(crate) fn check_row<const N: usize>(tensor: &Tensor, noun: &str, index: usize, row: &[u8]) -> Result<()> {
    let (name, file) = (tensor.name(), tensor.file());
    if row.len() >= N && row.ends_with(&row_checksum::<N>(name, index, row)) {
        return Ok(());
    }
    file.check_unchanged()?;
    Err(Error::BadPack(format!("{noun} {index} of {name} fails its checksum")).in_file(&file.path))
}

/// The length of a row of the n-gram table with its checksum. GGUF has no type for plain bytes, so it is listed as F16.
pub(crate) fn table_row_halves(format: Format, width: usize) -> usize {
    (format.row_bytes(width) + TABLE_CHECKSUM_BYTES).div_ceil(size_of::<u16>())
}

/// The name of a layer's blobs, and of the key that lists their three formats.
pub(crate) fn blob_names(prefix: &str) -> (String, String) {
    (format!("{prefix}{BLOBS}"), format!("strata.pack.{prefix}formats"))
}

pub(crate) fn check_version(metadata: &Metadata) -> Result<()> {
    let version: u32 = metadata.require(VERSION_KEY)?;
    if version != VERSION {
        return Err(Error::BadPack(format!("the pack has version {version}, and this build reads {VERSION}")));
    }
    Ok(())
}

pub(crate) fn is_pack(metadata: &Metadata) -> bool {
    matches!(metadata.get::<u32>(VERSION_KEY), Ok(Some(_)))
}

/// The checksum of everything in a pack but its blobs and its n-gram table.
fn checksum<'a>(metadata: &Metadata, tensors: impl Iterator<Item = &'a Tensor>) -> Result<u32> {
    const PIECE_BYTES: usize = 1 << 20;
    let mut hasher = crc32fast::Hasher::new();
    metadata.iter().filter(|(key, _)| *key != CHECKSUM_KEY).for_each(|(key, value)| hasher.update(&value.encode(key)));
    let has_row_checksums = |tensor: &Tensor| tensor.name().ends_with(BLOBS) || tensor.name().starts_with(ngram::TABLE);
    for tensor in tensors.filter(|tensor| !has_row_checksums(tensor)) {
        let (rows, step) = (tensor.outputs(), PIECE_BYTES.div_ceil(tensor.row_bytes()));
        let pieces = (0..rows).into_par_iter().step_by(step).map_init(Vec::new, |bytes, first| {
            bytes.resize(step.min(rows - first) * tensor.row_bytes(), 0);
            tensor.read_rows(first..rows.min(first + step), bytes).map(|()| crc32fast::hash(bytes))
        });
        hasher.update(format!("{} {}", tensor.name(), tensor.format()).as_bytes());
        pieces.collect::<Result<Vec<_>>>()?.iter().for_each(|piece| hasher.update(&piece.to_le_bytes()));
    }
    Ok(hasher.finalize())
}

impl Model {
    /// Whether the model is a pack file.
    pub fn is_pack(&self) -> bool {
        is_pack(self.metadata())
    }

    /// If this is a pack, checks all of it but the blobs and the n-gram table, which are checked as they are read.
    pub fn check_pack(&self) -> Result<()> {
        let stored = self.metadata().get::<u32>(CHECKSUM_KEY)?;
        if self.is_pack() && stored != Some(checksum(self.metadata(), self.tensors().iter())?) {
            self.check_unchanged()?;
            return Err(Error::BadPack(format!("{} fails its checksum", self.files()[0].display())));
        }
        Ok(())
    }

    /// Writes the model as a pack file, which appears only once it is whole. `progress` is told the bytes done and
    /// the bytes in all. The only file that it replaces is an older pack of the same model.
    pub fn write_pack(&self, path: &Path, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<()> {
        ensure!(!self.is_pack(), "{} is a pack already", self.files()[0].display());
        let own_layers = self.all_layers().take(if self.draft_file.is_some() { self.layers.len() } else { usize::MAX });
        let layers: Vec<_> = (own_layers.enumerate())
            .filter_map(|(index, layer)| match &layer.ffn {
                Ffn::Moe(moe) => Some((blob_names(&format!("blk.{index}.")), &**moe, moe.stacks()?)),
                Ffn::Dense(_) => None,
            })
            .collect();
        ensure!(!layers.is_empty(), "{} has no routed experts, so a pack would gain nothing", self.name);
        let mut output = Output::create(path, self.all_files(), |old| {
            let Ok(Header { metadata, .. }) = Header::read(old) else { return false };
            is_pack(&metadata) && metadata.require("general.name").is_ok_and(|name: &str| name == self.name)
        })?;
        self.check_unchanged()?;
        let is_packed = |tensor: &Tensor| {
            // The blobs hold the experts' scales too.
            let weights = tensor.name().replace(".scale", ".weight");
            layers
                .iter()
                .any(|(_, _, stacks)| [&stacks.gate, &stacks.up, &stacks.down].iter().any(|own| own.name() == weights))
        };
        let table = self.ple().map(|ple| &ple.table.stored);
        let copied: Vec<_> =
            self.tensors().iter().filter(|&tensor| !is_packed(tensor) && Some(tensor) != table).collect();

        let mut metadata = Metadata::default();
        (self.metadata().iter().filter(|(key, _)| !key.starts_with("split.")))
            .for_each(|(key, value)| metadata.set(key, value.clone()));
        metadata.set("general.name", self.name.as_str());
        metadata.set("general.alignment", PAGE_BYTES);
        metadata.set(VERSION_KEY, VERSION);
        layers
            .iter()
            .for_each(|((_, key), moe, _)| metadata.set(key, moe.formats.map(|format| format as u32).to_vec()));
        table.iter().for_each(|table| metadata.set(TABLE_FORMAT_KEY, table.format() as u32));
        metadata.set(CHECKSUM_KEY, checksum(&metadata, copied.iter().copied())?);

        let packed_bytes: usize = layers.iter().map(|(_, moe, _)| moe.count * moe.blob_layout().1).sum();
        let (done, total) = (
            AtomicUsize::new(0),
            packed_bytes + copied.iter().chain(&table).map(|tensor| tensor.bytes()).sum::<usize>(),
        );
        let advance = |bytes: usize| progress((done.fetch_add(bytes, Ordering::Relaxed) + bytes) as u64, total as u64);
        let mut writer = Writer::new(metadata);
        for tensor in copied {
            writer.tensor(tensor.name(), tensor.format(), tensor.shape(), move |row, bytes| {
                bytes.copy_from_slice(tensor.stored(row * tensor.row_bytes(), bytes.len()));
                advance(bytes.len());
            });
        }
        if let Some(table) = table {
            let halves = table_row_halves(table.format(), table.inputs());
            writer.tensor(table.name(), Format::F16, &[halves, table.outputs()], move |first, rows| {
                fill_table(table, first, rows);
                advance(rows.len() / (halves * size_of::<u16>()) * table.row_bytes());
            });
        }
        for ((name, _), moe, stacks) in &layers {
            let (shape, blob_bytes) = moe.blob_layout();
            writer.tensor(name, Format::F32, &[blob_bytes / size_of::<f32>(), moe.count], move |first, blobs| {
                (first..)
                    .zip(blobs.chunks_mut(blob_bytes))
                    .for_each(|(expert, blob)| fill_blob(name, stacks, shape, expert, blob));
                advance(blobs.len());
            });
        }
        writer.fill(&mut output)?;
        self.check_unchanged()?;
        output.commit()
    }
}

impl Moe {
    fn stacks(&self) -> Option<&Swiglu> {
        if let Routed::Stacks(stacks) = &self.experts { Some(&**stacks) } else { None }
    }
}

fn fill_blob(name: &str, stacks: &Swiglu, shape: ExpertShape, expert: usize, blob: &mut [u8]) {
    for (stack, place) in [(&stacks.gate, shape.gate), (&stacks.up, shape.up), (&stacks.down, shape.down)] {
        let (matrix, bytes) = (stack.matrix(expert), pack::packed_bytes(place.format, stack.inputs(), stack.outputs()));
        let target = &mut blob[place.offset as usize..][..bytes];
        matrix.pack(matrix.outputs(), |row| matrix.row(row), target);
    }
    seal_row::<BLOB_CHECKSUM_BYTES>(name, expert, blob);
}

/// Fills rows of the pack's n-gram table, from `first` on.
fn fill_table(table: &Tensor, first: usize, rows: &mut [u8]) {
    let row_bytes = table.row_bytes();
    let rows = rows.chunks_mut(table_row_halves(table.format(), table.inputs()) * size_of::<u16>());
    let sources = table.stored(first * row_bytes, rows.len() * row_bytes).chunks(row_bytes);
    for (index, (row, source)) in (first..).zip(rows.zip(sources)) {
        row[..row_bytes].copy_from_slice(source);
        seal_row::<TABLE_CHECKSUM_BYTES>(table.name(), index, row);
    }
}
