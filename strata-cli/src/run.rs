//! `strata run`: one prompt in, its answer out.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use strata_model::{Message, Part, Role};
use strata_runtime::{Input, Request};

use crate::hub::names::Name;
use crate::load::ModelArgs;
use crate::reply::{self, ReplyArgs};
use crate::{chat, input};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: what is piped in, or else a chat starts]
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
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

/// Whether the first word after `run` is a short name or a GGUF's path, which nobody would ask as a question.
pub fn is_model_rather_than_prompt(word: &str) -> bool {
    let is_short_name = !word.contains('/') && Name::parse(word).is_ok();
    is_short_name || (word.ends_with(".gguf") && !word.contains(' '))
}

pub fn run(args: Args) -> Result<()> {
    let is_for_one_reply = args.raw || args.ignore_eos || args.tokens.is_some() || !args.image.is_empty();
    if args.prompt.is_empty() && args.file.is_empty() && !is_for_one_reply && io::stdin().is_terminal() {
        return chat::run(chat::Args { model: args.model, reply: args.reply });
    }
    let request = Request { ignore_eos: args.ignore_eos, ..args.reply.request(args.input()?) };
    let mut prepared = args.model.prepare()?;
    // Nothing follows this request, so nothing is kept for later ones.
    (prepared.options.parallel, prepared.options.cache_bytes) = (1, 0);
    let engine = prepared.load()?;
    reply::print(&mut engine.submit(request)?, &AtomicBool::new(false)).map(drop)
}

impl Args {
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
        let pictures = self.image.iter().map(|path| Ok(Part::Picture(input::bytes(path)?.into())));
        let parts = pictures.chain([Ok(Part::Text(text.trim_end().to_owned()))]).collect::<Result<_>>()?;
        chat.messages.push(Message::with_parts(Role::User, parts));
        Ok(Input::Chat(chat))
    }

    /// The files and then the prompt, or with neither, what is piped in.
    fn text(&self) -> Result<String> {
        let mut texts = self.file.iter().map(|path| input::text(path)).collect::<Result<Vec<_>>>()?;
        if !self.prompt.is_empty() {
            texts.push(self.prompt.join(" "));
        } else if texts.is_empty() && !io::stdin().is_terminal() {
            texts.push(input::text(Path::new("-"))?);
        }
        Ok(texts.join("\n"))
    }
}
