//! `strata run`: one prompt in, its answer out.

use std::fs::ReadDir;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use strata_model::{FileName, Message, Part, Role};
use strata_runtime::{Input, Request};

use crate::hub::names::Name;
use crate::load::ModelArgs;
use crate::remote::ServerArgs;
use crate::reply::ReplyArgs;
use crate::responder::Responder;
use crate::terminal::{self, Verbosity};
use crate::{chat, input};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask; anything that is piped in goes before it [default: with neither, a chat starts]
    prompt: Vec<String>,
    /// A text file to put before the prompt; - reads stdin (repeatable)
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// A PNG, JPEG, WebP or GIF picture to show with the prompt (repeatable)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "tokens"])]
    image: Vec<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think"])]
    raw: bool,
    /// Continue the token ids in this JSON array
    #[arg(long, value_name = "IDS.json", conflicts_with_all = ["prompt", "file", "system", "no_think"])]
    tokens: Option<PathBuf>,
    /// Go on when the model ends its turn, to measure speed
    #[arg(long, requires = "max_tokens")]
    ignore_eos: bool,
    /// Hold the answer to a JSON schema, which is written out here or is in this file
    #[arg(long, value_name = "SCHEMA|FILE")]
    json_schema: Option<String>,
    /// Print only the answer, warnings and errors
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let model_word = args.take_model_from_prompt()?;
    let as_model = |error: anyhow::Error| match &model_word {
        Some(word) => {
            error.context(format!("`{word}` was read as the model (to ask about it, quote the whole prompt)"))
        }
        None => error,
    };
    let is_for_one_reply = args.raw || args.ignore_eos || args.quiet || args.json_schema.is_some();
    let has_input = !args.prompt.is_empty() || args.files().next().is_some();
    if !has_input && !is_for_one_reply && io::stdin().is_terminal() {
        return chat::run(chat::Args { model: args.model, server: args.server, reply: args.reply });
    }
    if args.quiet {
        terminal::set_verbosity(Verbosity::Warnings);
    }
    let (ignore_eos, json_schema) = (args.ignore_eos, args.json_schema.as_deref().map(schema).transpose()?);
    let request = Request { ignore_eos, json_schema, ..args.reply.request(args.input().map_err(as_model)?) };
    // Nothing follows this request, so nothing is kept for later ones.
    let responder =
        Responder::start(&args.server, &args.model, |options| (options.parallel, options.cache_bytes) = (1, 0));
    let reply = responder.map_err(as_model)?.answer(request, &AtomicBool::new(false))?;
    ensure!(reply.is_whole || args.json_schema.is_none(), "the answer is not whole JSON; raise -n or --max-context");
    Ok(())
}

fn schema(argument: &str) -> Result<Value> {
    let is_inline = argument.trim_start().starts_with('{');
    let text = if is_inline { argument.to_owned() } else { input::text(Path::new(argument))? };
    serde_json::from_str(&text)
        .context("--json-schema is not JSON; give a schema such as '{\"type\": \"object\"}', or its file")
}

/// Whether a word names a model that Strata could open or download. `stands_apart` says that it is in a model's place.
fn is_model(word: &str, stands_apart: bool) -> bool {
    let (path, is_bare) = (Path::new(word), !word.contains(std::path::is_separator));
    let is_weights = |name: &str| FileName::parse(name).is_some();
    let holds_weights =
        |folder: ReadDir| folder.flatten().any(|entry| is_weights(&entry.file_name().to_string_lossy()));
    // A folder's bare name may well be the first word of a sentence.
    let is_folder = (stands_apart || !is_bare) && path.read_dir().is_ok_and(holds_weights);
    let is_file = is_weights(word) && (path.exists() || !word.contains(' '));
    is_folder || is_file || (Name::parse(word).is_ok() && (is_bare || !path.exists()))
}

/// Whether a word is written as other programs name their models, such as `llama3.2` or `mistral:7b`, or as a path.
fn looks_like_name(word: &str) -> bool {
    let is_tagged = word.split_once(':').is_some_and(|(_, tag)| !tag.is_empty());
    let is_marked = is_tagged || word.contains(|c: char| c.is_ascii_digit() || c == '/');
    let is_word = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
    is_word && is_marked && word.contains(|c: char| c.is_ascii_alphabetic()) && !word.contains("://")
}

impl Args {
    /// Reads `strata run MODEL PROMPT`, as other programs have it. A model's name never ends up in a prompt unasked.
    fn take_model_from_prompt(&mut self) -> Result<Option<String>> {
        let Some(first) = self.prompt.first().filter(|_| self.model.files.model.is_none()) else { return Ok(None) };
        // One word, alone or before one quoted phrase, is the shape of `MODEL "question"`.
        let stands_apart = self.prompt.len() <= 2;
        match (is_model(first, stands_apart), self.server.is_named()) {
            (true, false) => {
                let word = self.prompt.remove(0);
                self.model.files.model = Some(word.clone().into());
                Ok(Some(word))
            }
            (true, true) => {
                bail!(
                    "`{first}` names a model, but a server answers with its own; leave it out, or quote the whole prompt"
                )
            }
            (false, false) if stands_apart && looks_like_name(first) => bail!(
                "`{first}` is not a model that Strata knows. Name one with -m (`strata doctor` lists them), after which \
                 every word is the prompt's; -f reads a file"
            ),
            (false, _) => Ok(None),
        }
    }

    /// Every file that was named as input.
    fn files(&self) -> impl Iterator<Item = &Path> {
        self.file.iter().chain(&self.image).chain(&self.tokens).map(PathBuf::as_path)
    }

    fn input(&self) -> Result<Input> {
        if let Some(path) = &self.tokens {
            return Ok(Input::Tokens(input::tokens(path)?));
        }
        let text = self.text()?;
        if self.raw && !text.is_empty() {
            return Ok(Input::Text(text));
        }
        ensure!(!text.trim().is_empty(), "there is no prompt; give one in quotes, pipe one in, or use `strata chat`");
        let mut chat = self.reply.chat();
        let pictures = self.image.iter().map(|path| input::picture(path));
        let parts = pictures.chain([Ok(Part::Text(text.trim_end().to_owned()))]).collect::<Result<_>>()?;
        chat.messages.push(Message::with_parts(Role::User, parts));
        Ok(Input::Chat(chat))
    }

    /// What is piped in, unless a flag gives it another place, then the files, and then the prompt.
    fn text(&self) -> Result<String> {
        let is_placed = self.files().chain(self.json_schema.as_deref().map(Path::new)).any(input::is_stdin);
        let piped = if is_placed { None } else { input::piped()? };
        let files = self.file.iter().map(|path| input::text(path));
        let prompt = (!self.prompt.is_empty()).then(|| self.prompt.join(" "));
        Ok(piped.map(Ok).into_iter().chain(files).chain(prompt.map(Ok)).collect::<Result<Vec<_>>>()?.join("\n"))
    }
}
