//! The routes that count, make and spell tokens, and generate none.

use serde_json::{Value, json};
use strata_runtime::Input;

use super::chat::ChatCompletions;
use crate::body::Incoming;
use crate::error::{ApiError, Dialect, Result};
use crate::fit::count_tokens;
use crate::respond::{Protocol, prepare};

/// What an id takes as a JSON value, and then as text.
const LISTED_TOKEN_BYTES: usize = 96;

pub(super) fn count<P: Protocol>(incoming: &Incoming) -> Result<Value> {
    let (_, request, lease) = prepare::<P>(incoming)?;
    let mut count = json!({"input_tokens": count_tokens(incoming.app, lease.engine(), &request.input)?});
    if P::DIALECT == Dialect::OpenAi {
        count["object"] = "response.input_tokens".into();
    }
    Ok(count)
}

/// Takes llama.cpp's `content`, or vLLM's `prompt` or `messages`.
pub(super) fn tokenize(incoming: &Incoming) -> Result<Value> {
    let Incoming { app, body, charge } = incoming;
    let tokens: Vec<u32> = if body.at("messages").is_present() {
        let template = app.template.as_ref().ok_or_else(|| ApiError::invalid("this model has no chat template"))?;
        let (_, request, _) = prepare::<ChatCompletions>(incoming)?;
        let Input::Chat(chat) = request.input else { unreachable!("this protocol reads chats") };
        let _turn = app.turn_to_tokenise(chat.text_bytes())?;
        template.prompt(&app.tokenizer, &chat).map_err(strata_runtime::Error::from)?.tokens
    } else {
        let text: &str = body.any_of(&["content", "prompt"]).required()?;
        let with_bos = body.any_of(&["add_special", "add_special_tokens"]).or_default()?;
        let _turn = app.turn_to_tokenise(text.len())?;
        let tokens = match body.at("parse_special").optional()? {
            Some(false) => app.tokenizer.encode_plain(text),
            _ => app.tokenizer.encode(text),
        };
        app.tokenizer.bos().filter(|_| with_bos).into_iter().chain(tokens).collect()
    };
    let pieces = body.at("with_pieces").or_default()?;
    charge.grow(tokens.len() * LISTED_TOKEN_BYTES * if pieces { 8 } else { 1 })?;
    let listed = tokens.iter().map(|&id| match (pieces, str::from_utf8(app.tokenizer.bytes(id))) {
        (false, _) => id.into(),
        (true, Ok(piece)) => json!({"id": id, "piece": piece}),
        (true, Err(_)) => json!({"id": id, "piece": app.tokenizer.bytes(id)}),
    });
    let mut answer = json!({"count": tokens.len(), "max_model_len": app.context});
    answer["tokens"] = listed.collect();
    Ok(answer)
}

pub(super) fn detokenize(Incoming { app, body, .. }: &Incoming) -> Result<Value> {
    let field = body.at("tokens");
    let tokens: Vec<u32> = field.required()?;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= app.tokenizer.len()) {
        return Err(field.error(format!("{token} is out of range: this model's ids are below {}", app.tokenizer.len())));
    }
    let text = app.tokenizer.decode(&tokens);
    Ok(json!({"content": text, "prompt": text}))
}
