//! The routes that count, make and spell tokens, and generate none.

use serde_json::{Value, json};
use strata_runtime::Input;

use super::chat;
use crate::app::App;
use crate::body::Field;
use crate::error::{ApiError, Dialect, Result};
use crate::respond::Protocol;

pub(super) fn count<P: Protocol>(app: &App, body: Field) -> Result<Value> {
    let (_, request) = P::read(&body)?;
    app.check_size(&request.input)?;
    let mut count = json!({"input_tokens": app.lease()?.engine().count_tokens(&request.input)?});
    if P::DIALECT == Dialect::OpenAi {
        count["object"] = "response.input_tokens".into();
    }
    Ok(count)
}

/// Takes llama.cpp's `content`, or vLLM's `prompt` or `messages`.
pub(super) fn tokenize(app: &App, body: Field) -> Result<Value> {
    let tokens = if body.at("messages").value.is_null() {
        let text: &str = body.at("content").or(body.at("prompt")).required()?;
        app.check_size(&Input::Text(text.into()))?;
        let with_bos = body.at("add_special").or(body.at("add_special_tokens")).or_default()?;
        let tokens = match body.at("parse_special").optional()? {
            Some(false) => app.tokenizer.encode_plain(text),
            _ => app.tokenizer.encode(text),
        };
        app.tokenizer.bos().filter(|_| with_bos).into_iter().chain(tokens).collect()
    } else {
        let template = app.template.as_ref().ok_or_else(|| ApiError::invalid("this model has no chat template"))?;
        let (chat, ..) = chat::read_chat(&body)?;
        app.check_size(&chat.clone().into())?;
        template.prompt(&app.tokenizer, &chat).map_err(ApiError::invalid)?.tokens
    };
    Ok(json!({"count": tokens.len(), "max_model_len": app.context, "tokens": tokens}))
}

pub(super) fn detokenize(app: &App, body: Field) -> Result<Value> {
    let field = body.at("tokens");
    let tokens: Vec<u32> = field.required()?;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= app.tokenizer.len()) {
        return Err(field.error(format!("{token} is out of range: this model's ids are below {}", app.tokenizer.len())));
    }
    let text = app.tokenizer.decode(&tokens);
    Ok(json!({"content": text, "prompt": text}))
}
