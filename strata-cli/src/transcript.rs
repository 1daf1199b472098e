//! A conversation as OpenAI's JSON, which is what a server is sent and what `/save` keeps.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use strata_model::{Message, Output, Part, Role};

use crate::input;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    strata_chat: u32,
    messages: Vec<Turn>,
}

/// One message.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    role: String,
    content: Vec<Piece>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Piece {
    Text { text: String },
    ImageUrl { image_url: Url },
}

#[derive(Serialize, Deserialize)]
struct Url {
    url: String,
}

const ROLES: [(Role, &str); 3] = [(Role::System, "system"), (Role::User, "user"), (Role::Assistant, "assistant")];

pub fn turns(messages: &[Message]) -> Vec<Turn> {
    let turn = |message: &Message| {
        let role = ROLES.iter().find(|(role, _)| *role == message.role).map_or("user", |(_, name)| name);
        // A picture's format is told by its bytes, whatever the type says.
        let url = |file: &[u8]| Url { url: format!("data:image/*;base64,{}", BASE64_STANDARD.encode(file)) };
        let pictures = message.pictures().map(|file| Piece::ImageUrl { image_url: url(file) });
        let content = pictures.chain([Piece::Text { text: message.text() }]).collect();
        Turn { role: role.to_owned(), content, reasoning_content: message.reasoning.clone() }
    };
    messages.iter().map(turn).collect()
}

impl Turn {
    fn into_message(self) -> Result<Message> {
        let Some(&(role, _)) = ROLES.iter().find(|(_, name)| *name == self.role) else {
            bail!("a message has the role `{}`", self.role)
        };
        let part = |piece| match piece {
            Piece::Text { text } => Ok(Part::Text(text)),
            Piece::ImageUrl { image_url: Url { url } } => {
                let file = url.split_once(";base64,").and_then(|(_, data)| BASE64_STANDARD.decode(data).ok());
                Ok(Part::Picture(file.context("a picture is not base64 data")?.into()))
            }
        };
        let mut message = Message::with_parts(role, self.content.into_iter().map(part).collect::<Result<_>>()?);
        message.reasoning = self.reasoning_content;
        Ok(message)
    }
}

/// Writes a conversation. It replaces no file but another saved conversation.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let saved = serde_json::to_vec_pretty(&Saved { strata_chat: VERSION, messages: turns(messages) })?;
    ensure!(saved.len() as u64 <= input::MOST_BYTES, "the conversation is over 64 MiB, which /load would refuse");
    let mut output = Output::create(path, std::iter::empty::<&Path>(), |old: &Path| load(old).is_ok())?;
    std::io::Write::write_all(&mut output, &saved).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(output.commit()?)
}

pub fn load(path: &Path) -> Result<Vec<Message>> {
    let unusable = || format!("{} is not a conversation that /save wrote", path.display());
    let json: serde_json::Value = serde_json::from_str(&input::text(path)?).with_context(unusable)?;
    let version = json["strata_chat"].as_u64().with_context(unusable)?;
    ensure!(version == u64::from(VERSION), "{} was saved by a newer Strata; upgrade to read it", path.display());
    let saved: Saved = serde_json::from_value(json).with_context(unusable)?;
    saved.messages.into_iter().map(Turn::into_message).collect::<Result<_>>().with_context(unusable)
}
