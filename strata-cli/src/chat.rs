//! `strata chat`: a conversation in the terminal.
//!
//! The engine reads each finished turn into its prefix cache, so the next one starts at once.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, bail, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use strata_model::{Chat, Message, Part, Role};

use crate::load::ModelArgs;
use crate::remote::ServerArgs;
use crate::reply::ReplyArgs;
use crate::responder::Responder;
use crate::terminal::{self, dim, note, printable};
use crate::{input, machine, transcript};

const HELP: &str = "/clear         start a new conversation, with the same instructions
/retry         answer the last message again
/think         turn reasoning on or off
/system TEXT   set the instructions; without TEXT, drop them
/file FILE     put a text file before the next message
/image FILE    show a picture with the next message
/save FILE     save the conversation
/load FILE     go on with a saved conversation
/exit          leave, as Ctrl-D does
Begin with // to send a message that starts with a slash.
Alt-Enter starts a new line, Up recalls a message, and Ctrl-C stops an answer.";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub server: ServerArgs,
    #[command(flatten)]
    pub reply: ReplyArgs,
}

struct Session {
    responder: Responder,
    settings: ReplyArgs,
    chat: Chat,
    /// What goes with the next message.
    files: Vec<String>,
    pictures: Vec<Part>,
    /// The last message, if it got no answer and so is not in `chat`.
    left_out: Option<Message>,
}

pub fn run(args: Args) -> Result<()> {
    let responder = Responder::start(&args.server, &args.model, |_| {})?;
    signal_hook::flag::register(signal_hook::consts::SIGINT, &INTERRUPTED)?;
    let mut editor = DefaultEditor::with_config(Config::builder().auto_add_history(true).build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    note!("{}", dim("Type a message, or /help. Ctrl-D leaves."));

    let (chat, settings) = (args.reply.chat(), args.reply);
    let mut session = Session { responder, settings, chat, files: Vec::new(), pictures: Vec::new(), left_out: None };
    loop {
        note!("");
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                note!("{}", dim("Ctrl-D or /exit leaves."));
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                // A person can type the line again, but the rest of a script would go on without it.
                ensure!(io::stdin().is_terminal(), "the input is not UTF-8 text; save it again as UTF-8");
                terminal::report(&anyhow!("that line is not UTF-8, and was not sent; set the terminal to UTF-8"));
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let line = line.trim_start_matches('\u{feff}');
        match split_command(line) {
            Some(("exit" | "quit" | "bye", "")) => return Ok(()),
            Some(("retry", "")) => session.retry()?,
            Some((command, argument)) => match session.obey(command, argument) {
                Ok(outcome) => note!("{}", dim(printable(&outcome))),
                Err(error) => terminal::report(&error),
            },
            None if line.trim().is_empty() => {}
            None => session.say(unescape(line).trim_end())?,
        }
    }
}

/// A line's command and argument. A path such as `/etc/hosts`, or a comment in pasted code, starts a message.
fn split_command(line: &str) -> Option<(&str, &str)> {
    let line = line.trim().strip_prefix('/')?;
    let (command, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    (!command.contains('/') && !command.starts_with('*')).then_some((command, argument.trim()))
}

/// `//word` stands for `/word`. Pasted comments, which have a space there or more slashes, stay as they are.
fn unescape(line: &str) -> &str {
    let is_escaped = line.strip_prefix("//").is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    if is_escaped { &line[1..] } else { line }
}

/// A path as it is typed, or as a terminal quotes a file that is dropped on it.
fn path(argument: &str) -> Result<PathBuf> {
    ensure!(!argument.is_empty() && argument != "-", "give a file's name after the command");
    let within = |quote: char| argument.strip_prefix(quote)?.strip_suffix(quote);
    let text = match (within('\''), within('"')) {
        (Some(text), _) => text.replace(r"'\''", "'"),
        (_, Some(text)) => text.to_owned(),
        _ if cfg!(windows) => argument.to_owned(),
        _ => argument.split(r"\\").map(|part| part.replace('\\', "")).collect::<Vec<_>>().join(r"\"),
    };
    machine::expand_home(text.into())
}

impl Session {
    /// Carries out a command, and says what it did.
    fn obey(&mut self, command: &str, argument: &str) -> Result<String> {
        let messages = &mut self.chat.messages;
        Ok(match (command, argument) {
            ("help" | "?" | "", _) => HELP.to_owned(),
            ("clear", "") => {
                messages.retain(|message| message.role == Role::System);
                (self.files, self.pictures, self.left_out) = Default::default();
                "This is a new conversation.".to_owned()
            }
            ("think", "" | "on" | "off") => {
                let thinking = argument == "on" || (argument.is_empty() && self.chat.thinking == Some(false));
                self.chat.thinking = Some(thinking);
                format!("Reasoning is {}.", if thinking { "on" } else { "off" })
            }
            ("system", text) => {
                messages.retain(|message| message.role != Role::System);
                messages.splice(..0, (!text.is_empty()).then(|| Message::new(Role::System, text)));
                format!("The instructions are {}.", if text.is_empty() { "dropped" } else { "set" })
            }
            ("file", file) => {
                self.files.push(input::text(&path(file)?)?);
                format!("{file} goes before your next message.")
            }
            ("image", file) => {
                self.pictures.push(input::picture(&path(file)?)?);
                format!("{file} goes with your next message.")
            }
            ("save", file) => {
                transcript::save(&path(file)?, messages)?;
                format!("Saved {} messages in {file}.", messages.len())
            }
            ("load", file) => {
                *messages = transcript::load(&path(file)?)?;
                self.left_out = None;
                format!("Going on after the {} messages of {file}.", messages.len())
            }
            ("clear" | "think" | "retry" | "exit" | "quit" | "bye", _) => bail!("/{command} takes no such argument"),
            _ => bail!("there is no command /{command}, and nothing was sent. These are the commands:\n{HELP}"),
        })
    }

    fn say(&mut self, text: &str) -> Result<()> {
        let (mut texts, mut parts) = (std::mem::take(&mut self.files), std::mem::take(&mut self.pictures));
        texts.push(text.to_owned());
        parts.push(Part::Text(texts.join("\n")));
        self.send(Message::with_parts(Role::User, parts))
    }

    fn send(&mut self, message: Message) -> Result<()> {
        let mut chat = self.chat.clone();
        chat.messages.push(message.clone());
        self.left_out = Some(message);
        self.answer(chat)
    }

    fn retry(&mut self) -> Result<()> {
        if let Some(message) = self.left_out.take() {
            return self.send(message);
        }
        let Some(last) = self.chat.messages.iter().rposition(|message| message.role == Role::User) else {
            note!("{}", dim("There is no message to answer yet."));
            return Ok(());
        };
        let mut chat = self.chat.clone();
        chat.messages.truncate(last + 1);
        self.answer(chat)
    }

    /// Takes on `chat` with the model's turn, as far as that got. If there is none, the conversation stays as it was.
    fn answer(&mut self, mut chat: Chat) -> Result<()> {
        INTERRUPTED.store(false, Ordering::Relaxed);
        let reply = match self.responder.answer(self.settings.request(chat.clone().into()), &INTERRUPTED) {
            Err(error) if self.responder.survives(&error) => {
                terminal::report(&error);
                note!(
                    "{}",
                    dim("That message was left out. /retry sends it again, and /clear starts a new conversation.")
                );
                return Ok(());
            }
            reply => reply?,
        };
        if !reply.message.text().is_empty() || !reply.message.reasoning.is_empty() {
            chat.messages.push(reply.message);
            (self.chat, self.left_out) = (chat, None);
            if !reply.is_whole {
                self.responder.remember(&self.chat);
            }
        }
        Ok(())
    }
}
