//! The twin: a model with Flash-Next's tensors, shapes, mix of storage types and routing statistics.
//!
//! Its text means nothing; it is for measuring speed. Under greedy decoding token i is followed by token i + 1, so a
//! prompt for it is a run of consecutive ids.

use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use strata_kernels::Format::{self, *};
use strata_model::gguf::Metadata;

use crate::shape::{Shape, Table, set_all};
use crate::tensors::{self, Role, Tensor};
use crate::walk::{RESIDUAL, Routing, Walk};
use crate::{tokenizer, tower};

/// How many of the published Q2_0 file's dense projections, and its shared experts' second halves, have each type.
const DENSE_MIX: [(Format, usize); 6] = [(Q3_K, 90), (Q2_0, 41), (IQ4_XS, 56), (Q4_K, 38), (Q5_K, 15), (Q6_K, 12)];
const SHARED_DOWN_MIX: [(Format, usize); 5] = [(Q4_0, 16), (Q2_0, 16), (Q5_0, 7), (IQ4_NL, 7), (Q8_0, 2)];
/// Deals those types so that the bytes add up to nearly the published file's.
const MIX_SEED: u64 = 1610;

/// Write a synthetic model with Flash-Next's shapes, storage types and routing
#[derive(clap::Parser)]
#[command(bin_name = "cargo xtask twin")]
pub struct Twin {
    /// Where to write it: 43 GB in all, or 9 GB with four layers
    pub folder: PathBuf,
    /// Layers, a multiple of four
    #[arg(long, default_value_t = 48, value_parser = clap::value_parser!(u32).range(4..=48))]
    pub layers: u32,
    /// Storage type of the experts' gate and up matrices, such as IQ2_XS or IQ3_S
    #[arg(long, default_value = "Q2_0", value_parser = |name: &str| name.parse::<Format>().map_err(|e| e.to_string()))]
    pub experts: Format,
    /// Rows for each head of the n-gram table; the real model has 20,000,000
    #[arg(long, default_value_t = 1_000_000)]
    pub table_rows: u32,
    /// Write the n-gram table there, as on another disk, and link to it
    #[arg(long, value_name = "FOLDER")]
    pub table_folder: Option<PathBuf>,
    /// Also write `wrong-draft`, a draft layer that is always wrong, under a name that only --mtp finds
    #[arg(long)]
    pub wrong_draft: bool,
    /// Join the matrices that read the same input, as llama.cpp's converter does today
    #[arg(long)]
    pub joined: bool,
    /// How tokens choose their experts
    #[arg(long, value_enum, default_value_t = Routing::Plain)]
    pub routing: Routing,
    /// Chooses the weights
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Twin {
    /// Writes the model's two shards, its draft layer and its tower, and prints their sizes.
    pub fn write(&self) -> Result<()> {
        ensure!(self.layers.is_multiple_of(4), "--layers must be a multiple of four");
        fs::create_dir_all(&self.folder).with_context(|| format!("cannot create {}", self.folder.display()))?;
        let table = Table { rows: self.table_rows as usize, ..Shape::FLASH_NEXT.table };
        let shape = Shape { layers: self.layers as usize, table, ..Shape::FLASH_NEXT };
        let walk = Walk::new(self.seed, shape.vocabulary, self.routing);
        let here = |name| self.folder.join(name);
        let write = |path: &Path, metadata, tensors: &[Tensor]| -> Result<()> {
            tensors::write(path, metadata, tensors, |tensor, row, out| walk.fill(tensor, row, out))?;
            let gigabytes = fs::metadata(path)?.len() as f64 / 1e9;
            println!("{}: {} tensors, {gigabytes:.2} GB", path.display(), tensors.len());
            Ok(())
        };

        let lay_out = |tensors| if self.joined { tensors::join(tensors) } else { tensors };
        let body = lay_out(body(&shape, self.experts));
        let shard = |number: u16, mut metadata: Metadata| {
            set_all(&mut metadata, "split", [("no", number), ("count", 2)]);
            metadata.set("split.tensors.count", body.len() as i32 + 1);
            metadata
        };
        let mut metadata = shape.metadata(false);
        metadata.set("general.name", "Flash-Next twin (synthetic)");
        tokenizer::add(&mut metadata, shape.vocabulary);
        write(&here("twin-00001-of-00002.gguf"), shard(0, metadata), &body)?;
        let link = here("twin-00002-of-00002.gguf");
        let table = self.table_folder.as_ref().map_or(link.clone(), |folder| folder.join("twin-table.gguf"));
        write(&table, shard(1, Metadata::default()), &[tensors::table(&shape, IQ4_NL)])?;
        if table != link {
            // An earlier twin's table may be in the way.
            let _ = fs::remove_file(&link);
            symlink::symlink_file(table.canonicalize()?, link)?;
        }
        let draft = lay_out(tensors::draft(&shape, &mut |role, _| if role == Role::Sensitive { BF16 } else { Q8_0 }));
        write(&here("mtp-twin.gguf"), shape.metadata(true), &draft)?;
        if self.wrong_draft {
            let noise = |tensor: &Tensor, row, out: &mut [u8]| tensor.fill(self.seed, row, out);
            tensors::write(&here("wrong-draft"), shape.metadata(true), &draft, noise)?;
        }
        write(&here("mmproj-twin.gguf"), tower::metadata(), &tower::tensors())
    }
}

/// Everything of the main model but its n-gram table, in the published file's types.
pub(crate) fn body(shape: &Shape, experts: Format) -> Vec<Tensor> {
    let deal = |mix: &[(Format, usize)]| {
        let mut formats: Vec<_> = mix.iter().flat_map(|&(format, count)| iter::repeat_n(format, count)).collect();
        fastrand::Rng::with_seed(MIX_SEED).shuffle(&mut formats);
        formats.into_iter()
    };
    let (mut dense, mut shared_down) = (deal(&DENSE_MIX), deal(&SHARED_DOWN_MIX));
    tensors::body(shape, RESIDUAL, &mut |role, _| match role {
        Role::Embedding => Q3_K,
        Role::Head => Q5_K,
        Role::Dense => dense.next().expect("the mix has a type for each projection"),
        Role::Down => shared_down.next().expect("the mix has a type for each layer"),
        Role::Experts => experts,
        Role::ExpertsDown | Role::TableKey => Q2_0,
        Role::Sensitive => BF16,
        Role::Table => IQ4_NL,
    })
}

#[cfg(test)]
mod tests {
    use strata_model::Outline;
    use strata_model::gguf::{Header, TensorInfo};

    use super::*;

    #[test]
    fn sizes_are_those_of_the_published_files() {
        let bytes = |tensor: &Tensor| tensor.format.row_bytes(tensor.shape.iter().product());
        let body = body(&Shape::FLASH_NEXT, Q2_0);
        assert_eq!((body.len(), tower::tensors().len()), (1223, 334));
        // The published shard's header takes about 11 MB.
        let file = body.iter().map(bytes).sum::<usize>() + 11_000_000;
        assert!(file.abs_diff(37_623_740_192) < 1_000_000, "{file}");
        assert_eq!(bytes(&tensors::table(&Shape::FLASH_NEXT, IQ4_NL)) + 192, 28_800_138_432);
    }

    #[test]
    fn the_published_tensors_pass_the_check_of_headers_joined_or_not() {
        let header = |metadata, tensors: Vec<Tensor>| {
            let info =
                |Tensor { name, format, shape, .. }| TensorInfo { name, shape, type_id: format as u32, offset: 0 };
            Header { metadata, tensors: tensors.into_iter().map(info).collect() }
        };
        let shape = Shape { vocabulary: 1024, ..Shape::FLASH_NEXT };
        let mut metadata = shape.metadata(false);
        tokenizer::add(&mut metadata, shape.vocabulary);
        for (lay_out, count) in [(std::convert::identity as fn(_) -> _, 1223), (tensors::join, 1223 - 2 * 48 - 2 * 36)]
        {
            let shards = [
                header(metadata.clone(), lay_out(body(&shape, Q2_0))),
                header(Metadata::default(), vec![tensors::table(&shape, IQ4_NL)]),
            ];
            assert_eq!(shards[0].tensors.len(), count);
            let outline = Outline::check(&shards).unwrap();
            let draft = lay_out(tensors::draft(&shape, &mut |_, _| Q8_0));
            outline.check_draft(&[header(shape.metadata(true), draft)]).unwrap();
            outline.check_tower(&header(tower::metadata(), tower::tensors())).unwrap();
        }
    }
}
