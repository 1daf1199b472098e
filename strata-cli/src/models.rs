//! `strata pull`, `list` and `rm`.

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;

use crate::choice;
use crate::hub::Hub;
use crate::hub::names::Name;
use crate::terminal::{note, out};

#[derive(clap::Args)]
pub struct PullArgs {
    /// flash-next[:q2_0|iq2_xs|iq3_xxs|iq3_s], smollm2, or owner/repo[:quant] [default: what suits this machine]
    name: Option<String>,
    /// Do not ask before a large download
    #[arg(short, long)]
    yes: bool,
}

pub fn pull(args: &PullArgs) -> Result<()> {
    let hub = Hub::from_env()?;
    let name = args.name.clone().map_or_else(|| choice::default_name(&hub), Ok)?;
    // Whoever names a model to pull has agreed to its download.
    let files = hub.pull(&Name::parse(&name)?, args.yes || args.name.is_some())?;
    out!("{}", files.model.display())?;
    note!("Ready. Try: strata chat -m {name}");
    Ok(())
}

pub fn list() -> Result<()> {
    let hub = Hub::from_env()?;
    let models = hub.list();
    let width = models.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (name, bytes) in &models {
        out!("{name:width$}  {:>10}", DecimalBytes(*bytes).to_string())?;
    }
    if models.is_empty() {
        note!("There are no models in {}. Try: strata pull smollm2", hub.root.display());
    }
    for (repo, bytes) in hub.unfinished() {
        note!("An unfinished download of {} is from {repo}.", DecimalBytes(bytes));
        note!("Give the name that you pulled to `strata pull` to resume it, or to `strata rm` to drop it.");
    }
    Ok(())
}

pub fn remove(name: &str) -> Result<()> {
    let freed = Hub::from_env()?.remove(&Name::parse(name)?)?;
    ensure!(freed > 0, "{name} is not downloaded; `strata list` shows what is");
    note!("Deleted {name}, which frees {}", DecimalBytes(freed));
    Ok(())
}
