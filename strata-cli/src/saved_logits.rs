//! Compares a text's logits with those in a NumPy file, a row at a time.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use strata_runtime::score::Agreement;

/// Version 1.0 of the format, which is what NumPy writes for any plain array.
pub const NPY_MAGIC: &[u8] = b"\x93NUMPY\x01\x00";

pub struct SavedLogits<'a> {
    path: &'a Path,
    file: File,
    row: Vec<f32>,
    /// A row's error waits here for `finish`.
    agreement: io::Result<Agreement>,
}

impl<'a> SavedLogits<'a> {
    /// Opens a file that must hold this many rows of f32.
    pub fn open(path: &'a Path, rows: usize, columns: usize) -> Result<Self> {
        let name = path.display();
        let mut file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        let fields = header(&mut file).unwrap_or_default().replace(' ', "");
        ensure!(
            fields.contains("'descr':'<f4'") && fields.contains("'fortran_order':False"),
            "{name} is not a NumPy file of f32 rows; save one with --logits"
        );
        ensure!(
            fields.contains(&format!("'shape':({rows},{columns})")),
            "{name} does not have {rows} rows of {columns} logits; save it from the same tokens and vocabulary"
        );
        let end = file.stream_position()? + (rows * columns * size_of::<f32>()) as u64;
        ensure!(file.metadata()?.len() >= end, "{name} is cut short; save it again");
        Ok(Self { path, file, row: vec![0.0; columns], agreement: Ok(Agreement::default()) })
    }

    pub fn compare(&mut self, logits: &[f32]) {
        let Ok(agreement) = &mut self.agreement else { return };
        match self.file.read_exact(bytemuck::cast_slice_mut(&mut self.row)) {
            Ok(()) => agreement.add(&self.row, logits),
            Err(error) => self.agreement = Err(error),
        }
    }

    pub fn finish(self) -> Result<Agreement> {
        let name = self.path.display();
        let agreement = self.agreement.with_context(|| format!("cannot read {name}"))?;
        ensure!(agreement.kl_divergence().is_finite(), "{name} holds values that are not logits; save it again");
        Ok(agreement)
    }
}

/// The text that describes a NumPy file's array.
fn header(file: &mut File) -> Option<String> {
    let mut start = [0; NPY_MAGIC.len() + size_of::<u16>()];
    file.read_exact(&mut start).ok()?;
    let length = u16::from_le_bytes(start.strip_prefix(NPY_MAGIC)?.try_into().ok()?);
    io::read_to_string(file.take(length.into())).ok()
}
