//! From the flags that commands share to an opened model, and then a loaded one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use strata_model::layers::Ffn;
use strata_model::{ChatTemplate, Companions, Draft, Model, Pixels};
use strata_runtime::runner::{
    CacheFormat, DeviceChoice, HyperFormat, InstructionSet, Runner, RunnerInfo, RunnerOptions,
};
use strata_runtime::{Engine, EngineOptions, LoadProgress};

use crate::choice::default_name;
use crate::hub::names::{self, Name};
use crate::hub::{Hub, ModelFiles};
use crate::terminal::{self, dim, note};

/// Which files to open.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct FileArgs {
    /// A GGUF file, a folder, a name from `strata doctor`, owner/repo[:quant], or an address on the hub
    /// [default: what suits this machine]
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    /// The draft layer's file [default: found beside the model, or by its name]
    #[arg(long, value_name = "FILE")]
    mtp: Option<PathBuf>,
    /// Leave the draft layer out, which saves its memory
    #[arg(long, conflicts_with = "mtp")]
    no_mtp: bool,
    /// The vision tower's file, for pictures [default: found beside the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The n-gram table's file, if it has one of its own [default: found beside the model]
    #[arg(long, value_name = "FILE")]
    ngram_table: Option<PathBuf>,
    /// Do not ask before a large download
    #[arg(short, long)]
    yes: bool,
}

/// Which files to open, and how to run them.
#[derive(clap::Args)]
pub struct ModelArgs {
    #[command(flatten)]
    pub files: FileArgs,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// cpu, cuda, cuda:N, a list such as cuda:0,cuda:1 to split the model, or all for every GPU that helps; auto takes
    /// the GPU with most free memory, or else the CPU
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// How many layers each device of a list takes, such as 20,28 [default: planned from their memory and speed]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = crate::sizes::count,
        action = clap::ArgAction::Set)]
    split: Vec<usize>,
    /// CPU threads [default: all that the process may use; beside a GPU, decode takes those that help and are free]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The most tokens in a conversation, such as 128k [default: the model's native length, or the most that fits]
    #[arg(long, value_name = "N", value_parser = crate::sizes::context)]
    max_context: Option<u32>,
    /// How keys and values are stored: f16, or int8 for half the memory at a slight loss
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    kv: CacheFormat,
    /// How hyper-connections are held: as stored, or int8 for faster decoding at a slight loss
    #[arg(long, value_name = "TYPE", default_value = "stored")]
    hyper: HyperFormat,
    /// The most memory to hold on each GPU, such as 12GiB, or a size for each device of a list [default: what is free]
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = parse_size, action = clap::ArgAction::Set)]
    pub vram: Vec<usize>,
    /// The RAM to plan for; experts beyond it stay on the GPU or on the disk [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ram: Option<usize>,
    /// The most RAM to pin for the GPU; the CPU computes the experts beyond it [default: what the system allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pin: Option<usize>,
    /// Start the GPU's expert cache from this file, and save it there on exit [default: one in your cache folder]
    #[arg(long, value_name = "FILE")]
    expert_profile: Option<PathBuf>,
    /// Start the GPU's expert cache empty, and save nothing
    #[arg(long, conflicts_with = "expert_profile")]
    no_expert_profile: bool,
    /// Record in this file which experts the tokens choose, for `strata bench --replay`
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    record_routing: Option<PathBuf>,
    /// The most rows in a window, a token and its drafts; 1 turns drafts off
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub spec: u8,
    /// Do not draft by copying from the context
    #[arg(long)]
    no_lookup: bool,
    /// Shrink larger pictures to this many pixels, of which 1,024 make a token
    #[arg(long, value_name = "N", default_value_t = Pixels::USUAL)]
    max_picture_pixels: usize,
    /// Use only this many of the GPU's multiprocessors, to imitate a smaller card
    #[arg(long, value_name = "N", hide_short_help = true)]
    multiprocessors: Option<u32>,
    /// Use this instruction set, such as avx2, to imitate an older CPU [default: the fastest that it has]
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    instruction_set: Option<InstructionSet>,
}

pub fn parse_size(text: &str) -> Result<usize> {
    let advice = "expected a size with its unit, such as 12GiB or 500MB";
    ensure!(text == "0" || text.ends_with(char::is_alphabetic), advice);
    Ok(parse_size::parse_size(text).ok().context(advice)?.try_into()?)
}

impl FileArgs {
    /// Downloads the model if need be, and checks its files.
    pub fn open(&self, wants_drafts: bool) -> Result<Model> {
        let draft = match self.mtp.clone() {
            Some(named) => Draft::File(named),
            None if self.no_mtp || !wants_drafts => Draft::None,
            None => Draft::Find,
        };
        let model = self.locate()?.open(Companions { draft, ngram_table: self.ngram_table.clone() })?;
        Ok(match &self.mmproj {
            Some(tower) => model.with_vision(tower)?,
            None => model,
        })
    }

    /// The model that was named, if it is on the disk.
    pub fn find(&self) -> Option<ModelFiles> {
        let named = self.model.as_deref()?;
        if is_path(named) {
            return Some(ModelFiles::at(named));
        }
        Hub::from_env().ok()?.find(&Name::parse(named.to_str()?).ok()?)
    }

    fn locate(&self) -> Result<ModelFiles> {
        if let Some(files) = self.find() {
            return Ok(files);
        }
        let hub = Hub::from_env()?;
        let name = self.model.as_ref().map_or_else(|| default_name(&hub), |name| Ok(name.display().to_string()))?;
        let name = Name::parse(&name).map_err(|error| match names::is_address(&name) {
            true => error,
            false => error.context("there is no such file"),
        })?;
        hub.find(&name).map_or_else(|| hub.pull(&name, self.yes), Ok)
    }
}

/// A mistyped path must be reported as one, and not sent to the hub as `owner/repo`.
fn is_path(path: &Path) -> bool {
    let is_mistyped =
        path.parent().is_some_and(Path::is_dir) || path.extension().is_some_and(|ending| ending == "gguf");
    path.exists() || (is_mistyped && !names::is_address(&path.to_string_lossy()))
}

impl ModelArgs {
    /// Its flags, none of which a running server could obey.
    pub fn ids() -> Vec<clap::Id> {
        let flags = <Self as clap::Args>::augment_args(clap::Command::new("model"));
        flags.get_arguments().map(|flag| flag.get_id().clone()).filter(|id| id != "yes").collect()
    }

    pub fn prepare(&self) -> Result<Prepared> {
        let (vram, vram_each) = match self.vram[..] {
            [one] => (Some(one), Vec::new()),
            _ => (None, self.vram.clone()),
        };
        let runner = RunnerOptions {
            device: self.device,
            threads: self.threads.map_or(0, usize::from),
            max_context: self.max_context.map(|tokens| tokens as usize),
            vram,
            vram_each,
            layers_each: self.split.clone(),
            ram: self.ram,
            pinned_memory: self.pin,
            expert_profile: self.expert_profile.clone(),
            routing_trace: self.record_routing.clone(),
            cache: self.kv,
            hyper: self.hyper,
            multiprocessors: self.multiprocessors,
            instruction_set: self.instruction_set,
            ..RunnerOptions::default()
        };
        let options = EngineOptions {
            runner,
            spec: self.spec.into(),
            lookup: !self.no_lookup,
            max_picture_pixels: self.max_picture_pixels,
            ..Default::default()
        };
        let template = self.chat_template.as_deref().map(read_template).transpose()?;
        let mut model = self.files.open(self.spec > 1)?;
        if let Some(template) = template {
            model = model.with_chat_template(template);
        }
        let cache = crate::machine::user_cache().filter(|_| !self.no_expert_profile);
        Ok(Prepared { model, options, profiles: cache.map(|cache| cache.join("strata").join("expert-profiles")) })
    }
}

fn read_template(path: &Path) -> Result<ChatTemplate> {
    let (text, unusable) = (crate::input::text(path)?, || format!("cannot use {}", path.display()));
    // JSON often compiles as Jinja too, and its quotes and escapes would then go into the prompt.
    let json = serde_json::from_str::<serde_json::Value>(&text).ok();
    let source = json.as_ref().map_or(Some(&*text), |json| json["chat_template"].as_str());
    let source =
        source.context("it is JSON with no `chat_template` text; give a .jinja file").with_context(unusable)?;
    ChatTemplate::new(source).with_context(unusable)
}

/// A model's quantisations route alike, so they share a profile. One with a draft layer has a layer more.
fn profile_name(model: &Model) -> String {
    let counts = model.all_layers().map(|layer| if let Ffn::Moe(moe) = &layer.ffn { moe.count } else { 0 });
    let identity = format!("{} {:?}", model.name, counts.collect::<Vec<_>>());
    hex::encode(&Sha256::digest(identity)[..8]) + ".profile"
}

/// A model that is ready to load.
#[derive(Clone)]
pub struct Prepared {
    pub model: Model,
    pub options: EngineOptions,
    /// The folder of the expert profiles that an engine uses if the options name none. A bare runner never uses them,
    /// since a measurement must not depend on earlier runs, nor fill the profile with its own text.
    pub profiles: Option<PathBuf>,
}

impl Prepared {
    pub fn load(&self) -> Result<Engine> {
        let (mut options, usual) = (self.options.clone(), |folder: &PathBuf| folder.join(profile_name(&self.model)));
        options.runner.expert_profile = options.runner.expert_profile.or(self.profiles.as_ref().map(usual));
        self.with_progress(|progress| Ok(Engine::load(&self.model, &options, progress)?), Engine::info)
    }

    /// Loads the model without a scheduler, for a command that drives it itself.
    pub fn load_runner(&self) -> Result<Runner> {
        self.with_progress(|progress| Ok(Runner::load(&self.model, &self.options.runner, progress)?), Runner::info)
    }

    /// Like [`Self::load_runner`], but leaves the description of the result to the caller.
    pub fn load_quietly(&self) -> Result<Runner> {
        Ok(terminal::with_bytes_bar("Loading", |progress| Runner::load(&self.model, &self.options.runner, progress))?)
    }

    fn with_progress<T>(
        &self,
        load: impl FnOnce(LoadProgress) -> Result<T>,
        info: impl FnOnce(&T) -> &RunnerInfo,
    ) -> Result<T> {
        let started = std::time::Instant::now();
        let loaded = terminal::with_bytes_bar("Loading", load)?;
        let (name, seconds) = (terminal::printable(&self.model.name), started.elapsed().as_secs_f64());
        let info = info(&loaded);
        note!("{}", dim(format_args!("model:   {name}, loaded in {seconds:.1} s\n{info}")));
        let options = &self.options.runner;
        if options.expert_profile.is_some() && info.cache.is_none() {
            note!("No GPU caches experts here, so --expert-profile is neither read nor written.");
        }
        if options.hyper == HyperFormat::Int8 && self.model.architecture.streams() == 1 {
            note!("This model has no hyper-connections, so --hyper changes nothing.");
        }
        if !info.faster_gpus.is_empty() {
            let gpus: Vec<_> = info.faster_gpus.iter().map(|ordinal| format!("cuda:{ordinal}")).collect();
            note!("This model should be faster on {} together. `--device all` uses them.", gpus.join(" and "));
        }
        Ok(loaded)
    }
}

#[cfg(test)]
mod tests {
    use strata_runtime::runner::Misses;
    use strata_runtime::{Input, Request, SamplingOptions};

    use super::*;

    #[test]
    fn an_engine_starts_with_the_experts_of_the_last_and_a_runner_leaves_them_alone() {
        let folder = tempfile::tempdir().unwrap();
        let profiles = folder.path().join("not/made/yet");
        let prepared = |draft| {
            let model = Model::open_with("../tests/fixtures/mini-next/mini-next-q8_0.gguf", draft).unwrap();
            let (device, expert_slots, misses) = (DeviceChoice::LimitedCpu(1 << 30), Some(16), Misses::Fetch);
            let runner = RunnerOptions { device, expert_slots, misses, threads: 2, ..Default::default() };
            let options = EngineOptions { runner, spec: 1, ..Default::default() };
            Prepared { model, options, profiles: Some(profiles.clone()) }
        };
        let fetches = |draft| {
            let (engine, sampling) = (prepared(draft).load().unwrap(), SamplingOptions::greedy());
            let request = Request { max_tokens: Some(3), sampling, ..Request::new(Input::Tokens(vec![5, 6, 7])) };
            engine.submit(request).unwrap().for_each(|event| drop(event.unwrap()));
            engine.stats().experts.unwrap().fetched
        };
        drop(prepared(Draft::Find).load_runner().unwrap());
        assert!(!profiles.exists());
        let counts = [Draft::Find, Draft::None, Draft::Find, Draft::None].map(fetches);
        assert_eq!(counts.map(|count| count > 0), [true, true, false, false]);
    }
}
