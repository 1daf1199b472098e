//! `strata run`: one prompt in, its answer out.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use strata_model::{Message, Part, Role};
use strata_runtime::{Input, Request};

use crate::input;
use crate::load::ModelArgs;
use crate::reply::{self, ReplyArgs};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: stdin]
    prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF picture to show with the prompt (repeatable)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "tokens"])]
    image: Vec<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think"])]
    raw: bool,
    /// Continue the token ids in this JSON array
    #[arg(long, value_name = "IDS.json", conflicts_with_all = ["prompt", "system", "no_think"])]
    tokens: Option<PathBuf>,
    /// Go on when the model ends its turn, to measure speed
    #[arg(long, requires = "max_tokens")]
    ignore_eos: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn run(args: Args) -> Result<()> {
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
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None if io::stdin().is_terminal() => String::new(),
            None => input::text(Path::new("-"))?,
        };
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
}
