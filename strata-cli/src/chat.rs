//! `strata chat`: a conversation in the terminal.
//!
//! The engine reads each finished turn into its prefix cache, so the next one starts at once.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use strata_model::{Chat, Message, Role};
use strata_runtime::Engine;

use crate::load::ModelArgs;
use crate::reply::{self, ReplyArgs};
use crate::terminal::{self, dim, note};

const HELP: &str = "/clear   start a new conversation
/retry   answer the last message again
/think   turn reasoning on or off
/exit    leave, as Ctrl-D does
Alt-Enter starts a new line, Up recalls a message, and Ctrl-C stops an answer.";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub reply: ReplyArgs,
}

pub fn run(args: Args) -> Result<()> {
    let engine = args.model.prepare()?.load()?;
    signal_hook::flag::register(signal_hook::consts::SIGINT, &INTERRUPTED)?;
    let mut editor = DefaultEditor::with_config(Config::builder().auto_add_history(true).build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    note!("{}", dim("Type a message, or /help. Ctrl-D leaves."));

    let mut chat = args.reply.chat();
    loop {
        note!("");
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                note!("{}", dim("Ctrl-D or /exit leaves."));
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => return Ok(()),
            "/clear" => {
                chat.messages = args.reply.chat().messages;
                note!("{}", dim("This is a new conversation."));
            }
            "/think" => {
                let thinking = chat.thinking == Some(false);
                chat.thinking = Some(thinking);
                note!("{}", dim(if thinking { "Reasoning is on." } else { "Reasoning is off." }));
            }
            "/retry" => match chat.messages.iter().rposition(|message| message.role == Role::User) {
                Some(last) => {
                    chat.messages.truncate(last + 1);
                    answer(&engine, &args.reply, &mut chat)?;
                }
                None => note!("{}", dim("There is no message to answer yet.")),
            },
            command if command.strip_prefix('/').is_some_and(|word| word.chars().all(char::is_alphabetic)) => {
                note!("{}", dim(HELP));
            }
            _ => {
                chat.messages.push(Message::new(Role::User, line.trim_end()));
                answer(&engine, &args.reply, &mut chat)?;
            }
        }
    }
}

/// Adds the model's turn, as far as it got. If there is none, the user's is taken back.
fn answer(engine: &Engine, args: &ReplyArgs, chat: &mut Chat) -> Result<()> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    let mut generation = match engine.submit(args.request(chat.clone().into())) {
        Err(error) if error.is_bad_request() => {
            terminal::report(&error.into());
            note!("{}", dim("That message was left out. /clear starts a new conversation."));
            chat.messages.pop();
            return Ok(());
        }
        submitted => submitted?,
    };
    let is_whole = reply::print(&mut generation, &INTERRUPTED)?;
    let message = generation.message();
    if message.text().is_empty() && message.reasoning.is_empty() {
        chat.messages.pop();
    } else {
        chat.messages.push(message);
    }
    if !is_whole {
        engine.remember(chat.clone());
    }
    Ok(())
}
