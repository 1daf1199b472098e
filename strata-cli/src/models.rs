//! `strata pull`, `list` and `rm`.

use anyhow::{Context, Result, ensure};
use indicatif::{BinaryBytes, DecimalBytes};
use serde_json::{Value, json};
use strata_model::{Chat, Companions, Message, Model, Role};
use strata_runtime::runner::Fit;

use crate::choice;
use crate::hub::names::Name;
use crate::hub::{Hub, ModelFiles};
use crate::machine::Machine;
use crate::terminal::{self, note, out};

#[derive(clap::Args)]
pub struct PullArgs {
    /// A name from `strata doctor`, owner/repo[:quant], or an address on the hub [default: what suits this machine]
    name: Option<String>,
    /// Do not ask before a large download
    #[arg(short, long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// A name from `strata list`
    name: String,
    /// Do not ask, even if the model is one that Strata cannot run
    #[arg(short, long)]
    yes: bool,
}

pub fn pull(args: &PullArgs) -> Result<()> {
    let hub = Hub::from_env()?;
    let name = args.name.clone().map_or_else(|| choice::default_name(&hub), Ok)?;
    // Whoever names a model to pull has agreed to its download.
    let files = hub.pull(&Name::parse(&name)?, args.yes || args.name.is_some())?;
    let model = open_usable(&files).with_context(|| format!("{name} is downloaded, but cannot run"))?;
    out!("{}", files.path().display())?;

    let machine = Machine::probe()?;
    let mut command = if can_chat(&model) { format!("chat -m {name}") } else { format!("run -m {name} --raw TEXT") };
    match choice::fit_model(&model, &machine) {
        Fit::NeedsRam(ram) if !model.is_pack() => {
            let cure = "`strata doctor` says what fits it";
            note!("{name} is downloaded, but needs {} of RAM, which this machine lacks; {cure}.", BinaryBytes(ram));
            return Ok(());
        }
        Fit::GpuAndDisk(ram) => note!("With less than {} of RAM it waits for the disk, and is slow.", BinaryBytes(ram)),
        Fit::Ram if machine.usable_gpu_memory() > 0 => command += " --device cpu",
        _ => {}
    }
    note!("Ready. Try: strata {command}");
    Ok(())
}

/// The model, if its files are whole and Strata can run them.
fn open_usable(files: &ModelFiles) -> Result<Model> {
    let model = files.open(Companions::default())?;
    model.tokenizer()?;
    Ok(model)
}

fn can_chat(model: &Model) -> bool {
    let chat = Chat { messages: vec![Message::new(Role::User, "Hello!")], ..Chat::default() };
    let parts = model.chat_template().ok().flatten().zip(model.tokenizer().ok());
    parts.is_some_and(|(template, tokenizer)| template.prompt(&tokenizer, &chat).is_ok())
}

pub fn list(as_json: bool) -> Result<()> {
    let hub = Hub::from_env()?;
    let (models, unfinished) = (hub.list(), hub.unfinished());
    if as_json {
        let model = |(name, files): &(String, ModelFiles)| json!({"name": name, "bytes": files.bytes(), "path": files.path().to_string_lossy()});
        let models: Value = models.iter().map(model).collect();
        let unfinished: Value = unfinished.iter().map(|(repo, bytes)| json!({"repo": repo, "bytes": bytes})).collect();
        return Ok(out!("{:#}", json!({"version": 1, "models": models, "unfinished": unfinished}))?);
    }
    let width = models.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (name, files) in &models {
        out!("{:width$}  {:>10}", terminal::printable(name), DecimalBytes(files.bytes()).to_string())?;
    }
    if models.is_empty() {
        note!("There are no models in {}. Try: strata pull smollm2", hub.root.display());
    }
    for (repo, bytes) in unfinished {
        note!("An unfinished download of {} is from {repo}.", DecimalBytes(bytes));
        note!("Give the name that you pulled to `strata pull` to resume it, or to `strata rm` to drop it.");
    }
    Ok(())
}

pub fn remove(RemoveArgs { name, yes }: &RemoveArgs) -> Result<()> {
    let (hub, parsed) = (Hub::from_env()?, Name::parse(name)?);
    // Strata downloads only what it can run, so anything else in the shared cache is another program's.
    if let Some(Err(error)) = hub.find_weights(&parsed)?.filter(|_| !yes).map(|files| open_usable(&files)) {
        let fact = format!("Strata cannot run {name}, so another program probably keeps it ({error:#})");
        let agreed = terminal::confirm(&terminal::printable(&format!("{fact}. Delete it?")))?;
        ensure!(agreed, "{fact}. Nothing was deleted; pass --yes to delete it all the same");
    }
    let freed = hub.remove(&parsed)?;
    ensure!(freed > 0, "{name} is not downloaded; `strata list` shows what is");
    note!("Deleted {name}, which frees {}", DecimalBytes(freed));
    Ok(())
}
