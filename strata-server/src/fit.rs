//! Fits a conversation to the model, where refusing it would end a session that has no way to take anything back.
//!
//! What the user has just attached can be refused, since they can send something else. What a tool returned or an
//! earlier turn holds comes again with every later request, so the model is shown a note in its place.

use std::fmt::Display;

use strata_model::{Chat, Message, Part, Pixels, Role};
use strata_runtime::{Engine, Input, Request};

use crate::app::App;
use crate::error::Result;

/// The index of the user's message that is being answered. Agents pass on a tool's files in a user's message that
/// follows its result, so such a message is not one.
pub(crate) fn fresh_message(messages: &[Message]) -> Option<usize> {
    let last = messages.iter().rposition(|message| matches!(message.role, Role::User | Role::Tool))?;
    let before = messages[..=last].iter().rfind(|message| matches!(message.role, Role::Assistant | Role::Tool));
    before.is_none_or(|message| message.role == Role::Assistant).then_some(last)
}

/// What the model reads in place of something that it cannot.
pub(crate) fn note(what: &str, reason: impl Display) -> String {
    format!("\n[{what} was left out here: {reason}.]\n")
}

/// The bytes of an input that have to be tokenised.
pub(crate) fn text_bytes(input: &Input) -> usize {
    match input {
        Input::Chat(chat) => chat.text_bytes(),
        Input::Text(text) => text.len(),
        Input::Infill { prefix, suffix } => prefix.len() + suffix.len(),
        _ => 0,
    }
}

pub(crate) fn count_tokens(app: &App, engine: &Engine, input: &Input) -> Result<usize> {
    let _turn = app.turn_to_tokenise(text_bytes(input))?;
    Ok(engine.count_tokens(input)?)
}

/// Replaces the pictures that cannot be read, and drops the oldest turns if `truncates` and the rest leaves no room.
pub(crate) fn fit(app: &App, engine: &Engine, request: &mut Request, truncates: bool) -> Result<()> {
    let Input::Chat(chat) = &mut request.input else { return Ok(()) };
    let has_old_pictures = replace_pictures(chat, |file| match app.has_vision {
        true => Pixels::count_tokens(file, Pixels::USUAL).err().map(|error| error.to_string()),
        false => Some("this model reads only text".into()),
    });
    let length = |chat: &Chat| match count_tokens(app, engine, &chat.clone().into()) {
        Err(error) if error.is_overflow() => Ok(usize::MAX),
        counted => counted,
    };
    if truncates {
        let room_to_answer = request.max_tokens.unwrap_or(usize::MAX).clamp(1, app.context.div_ceil(8));
        truncate(chat, app.context, |chat| Ok(length(chat)? <= app.context - room_to_answer))?;
    }
    // Only decoding shows that a file is cut off, and only the context bounds how many are worth decoding.
    if has_old_pictures && length(chat)? < app.context {
        replace_pictures(chat, |file| engine.check_picture(file).err().map(|error| error.to_string()));
    }
    Ok(())
}

/// Puts notes in place of the pictures outside the fresh message that have a fault, and says whether others are left.
fn replace_pictures(chat: &mut Chat, fault: impl Fn(&[u8]) -> Option<String>) -> bool {
    let (fresh, mut are_left) = (fresh_message(&chat.messages), false);
    let old = chat.messages.iter_mut().enumerate().filter(|&(index, _)| Some(index) != fresh);
    for part in old.flat_map(|(_, message)| &mut message.parts) {
        if let Part::Picture(file) = part {
            match fault(file) {
                Some(reason) => *part = Part::Text(note("A picture", reason)),
                None => are_left = true,
            }
        }
    }
    are_left
}

/// Drops as few of the oldest turns as makes the chat fit. Instructions, the latest question and the last step stay.
fn truncate(chat: &mut Chat, context: usize, fits: impl Fn(&Chat) -> Result<bool>) -> Result<()> {
    if fits(chat)? {
        return Ok(());
    }
    let question = chat.messages.iter().rposition(|message| message.role == Role::User);
    let from = |cut: usize| {
        let is_kept =
            |index: usize, message: &Message| index >= cut || message.role == Role::System || Some(index) == question;
        let kept = chat.messages.iter().enumerate().filter(|&(index, message)| is_kept(index, message));
        let messages = kept.map(|(_, message)| message.clone()).collect();
        Chat {
            messages,
            tools: chat.tools.clone(),
            effort: chat.effort.clone(),
            variables: chat.variables.clone(),
            ..*chat
        }
    };
    let cuts = cuts(&chat.messages, question, context);
    // A failure is the same for every cut, and submitting the request reports it.
    let first_fitting = cuts.partition_point(|&cut| !fits(&from(cut)).unwrap_or(true));
    if let Some(&cut) = cuts.get(first_fitting).or(cuts.last()) {
        *chat = from(cut);
    }
    Ok(())
}

/// Where the kept turns may begin: at a question, or at a step toward the latest one, so that no result loses its call.
///
/// The places lie about an eighth of the context apart, counted from the start. So a growing conversation is cut at the
/// same place for several turns, and the prefix cache still hits.
fn cuts(messages: &[Message], question: Option<usize>, context: usize) -> Vec<usize> {
    let spacing_bytes = context / 2;
    let (mut cuts, mut last_possible, mut bytes) = (Vec::new(), None, 0);
    for (index, message) in messages.iter().enumerate() {
        if message.role == Role::User || (message.role == Role::Assistant && Some(index) > question) {
            last_possible = Some(index);
            if bytes >= spacing_bytes {
                cuts.push(index);
                bytes = 0;
            }
        }
        bytes += message.text_bytes() + message.pictures().count() * spacing_bytes;
    }
    cuts.extend(last_possible);
    cuts
}
