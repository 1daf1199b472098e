//! `strata inspect`: what a model is made of, from its headers alone.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use strata_model::gguf::{Header, Metadata, Value};
use strata_model::layers::{Ffn, Layer, Mixer};
use strata_model::{Model, Tensor};

use crate::load::FileArgs;
use crate::terminal::{self, out, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Also list every tensor
    #[arg(long)]
    tensors: bool,
    /// Also list every metadata key, which works for any GGUF
    #[arg(long)]
    metadata: bool,
    #[command(flatten)]
    files: FileArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let model = match args.files.open(true) {
        Ok(model) => model,
        Err(refusal) => return list_header(args, refusal),
    };
    let mut lines: Vec<_> = facts(&model).iter().map(|(label, fact)| format!("{label:<14}{fact}")).collect();

    lines.push(format!("\n{:<14}{:>8}{:>12}{:>16}", "type", "tensors", "size", "bits a weight"));
    let mut by_format = BTreeMap::<_, Vec<_>>::new();
    model.tensors().iter().for_each(|tensor| by_format.entry(tensor.format().name()).or_default().push(tensor));
    for (format, tensors) in by_format.into_iter().chain([("all", model.tensors().iter().collect())]) {
        let bytes: usize = tensors.iter().map(|tensor| tensor.bytes()).sum();
        let bits = 8.0 * bytes as f64 / tensors.iter().copied().map(weights).sum::<usize>() as f64;
        lines.push(format!("{format:<14}{:>8}{:>12}{bits:>16.2}", tensors.len(), size(bytes)));
    }
    let tensors =
        model.tensors().iter().map(|tensor| (tensor.name(), tensor.format().name().to_owned(), tensor.shape()));
    lines.extend(args.lists(model.metadata(), tensors));
    Ok(out!("{}", printable(&lines.join("\n")))?)
}

/// Lists the keys and tensors of a GGUF that is no model that Strata can run.
fn list_header(args: &Args, refusal: anyhow::Error) -> Result<()> {
    let Some(header) = args.files.find().and_then(|files| Header::read(files.path()).ok()) else { return Err(refusal) };
    let refusal = terminal::describe(&refusal);
    ensure!(args.metadata || args.tensors, "{refusal}; --metadata and --tensors still list what it holds");
    tracing::warn!("this cannot be run: {}", printable(&refusal));
    let tensors = header.tensors.iter().map(|tensor| (&*tensor.name, tensor.type_name(), &*tensor.shape));
    let lines =
        [format!("{:<14}{}", "contents", header.contents())].into_iter().chain(args.lists(&header.metadata, tensors));
    Ok(out!("{}", printable(&lines.collect::<Vec<_>>().join("\n")))?)
}

impl Args {
    /// The lines that the flags ask for. Each tensor comes as its name, type and shape.
    fn lists<'a>(
        &self,
        metadata: &Metadata,
        tensors: impl Iterator<Item = (&'a str, String, &'a [usize])>,
    ) -> Vec<String> {
        let mut lines = Vec::new();
        if self.metadata {
            lines.push(String::new());
            lines.extend(metadata.iter().map(|(key, value)| format!("{key} = {}", brief(value))));
        }
        if self.tensors {
            lines.push(String::new());
            lines.extend(tensors.map(|(name, format, shape)| format!("{name:<48}{format:<9}{shape:?}")));
        }
        lines
    }
}

fn facts(model: &Model) -> Vec<(&'static str, String)> {
    let parameters = model.tensors().iter().map(weights).sum::<usize>() as f64;
    let (scale, unit) = if parameters < 1e9 { (1e6, "M") } else { (1e9, "B") };
    let mut facts = vec![
        ("name", model.name.clone()),
        ("architecture", model.architecture.to_string()),
        ("weights", format!("{:.1} {unit}", parameters / scale)),
        ("width", model.width.to_string()),
        ("vocabulary", model.vocabulary.to_string()),
        ("context", model.context_length.to_string()),
    ];
    let mut kinds = BTreeMap::<_, usize>::new();
    model.layers.iter().for_each(|layer| *kinds.entry(describe(layer)).or_default() += 1);
    facts.extend(kinds.iter().map(|(kind, count)| ("layers", format!("{count} × {kind}"))));
    facts.extend(model.ple().map(|ple| ("n-gram table", format!("{}, read from disk", size(ple.table.bytes())))));
    facts.extend(model.files().iter().map(|file| ("file", file.display().to_string())));
    let draft = match (&model.draft_file, &model.draft) {
        (Some(file), _) => file.display().to_string(),
        (None, Some(_)) => "in the model's file".to_owned(),
        (None, None) => "none".to_owned(),
    };
    let tower = model.vision.as_ref().map_or("none".to_owned(), |tower| tower.file.display().to_string());
    facts.extend([("draft layer", draft), ("vision tower", tower)]);
    facts
}

fn describe(layer: &Layer) -> String {
    let mixer = match &layer.mixer {
        Mixer::Gdn(gdn) => format!("gated delta net ({} key and {} value heads)", gdn.key_heads, gdn.value_heads),
        Mixer::Attention(attention) => {
            let kind = if attention.indexer.is_some() { "sparse attention" } else { "attention" };
            format!("{kind} ({} heads of {}, {} kv)", attention.heads, attention.head_width, attention.kv_heads)
        }
    };
    match &layer.ffn {
        Ffn::Dense(ffn) => format!("{mixer}, feed-forward of {}", ffn.up.outputs()),
        Ffn::Moe(moe) => format!("{mixer}, {} of {} experts", moe.active, moe.count),
    }
}

fn weights(tensor: &Tensor) -> usize {
    tensor.shape().iter().product()
}

fn size(bytes: usize) -> String {
    DecimalBytes(bytes as u64).to_string()
}

/// A value on one line. Vocabularies and templates are too long to be worth printing.
fn brief(value: &Value) -> String {
    match value {
        Value::Array(values) if values.len() > 16 => format!("{} values", values.len()),
        Value::String(text) if text.len() > 200 => format!("{} bytes of text", text.len()),
        _ => format!("{value:?}"),
    }
}
