//! OpenAI's Completions: raw prompts, continued, filled in or echoed with their log probabilities.

use serde::Serialize;
use serde_json::{Map, Value, json};
use strata_model::Tokenizer;
use strata_runtime::{Finish, FinishReason, Input, Request, TokenLogprobs};

use super::unsupported::refuse_stored;
use super::{openai, settings};
use crate::body::Incoming;
use crate::error::{Dialect, Result};
use crate::field::Field;
use crate::reply::{Kind, Reply, Step};
use crate::respond::Protocol;

/// This API's documented limit for a request that names none.
const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 2048;

#[derive(Clone)]
pub(super) struct Completions {
    /// The prompt, until it has been sent, if the reply is to start with it.
    echo: Option<Echo>,
    /// Whether only the echo was asked for. The engine still makes a token, which is left out.
    is_echo_only: bool,
    include_usage: bool,
    wants_logprobs: bool,
    /// How many tokens' log probabilities have been streamed.
    logprobs_sent: usize,
    /// How many characters those tokens have.
    characters_sent: usize,
}

#[derive(Clone)]
struct Echo {
    text: String,
    /// The one token that has no log probability.
    first: Option<u32>,
}

impl Protocol for Completions {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = false;

    fn read(incoming: &Incoming) -> Result<(Self, Request)> {
        let body = &incoming.body;
        body.at("prompt_logprobs").refuse(Value::Null, "send `echo` and `logprobs` instead")?;
        body.at("tools").refuse(json!([]), "a raw prompt has no tools: use /v1/chat/completions")?;
        if let Some(system) = settings::system(body).first() {
            return Err(system.error("a raw prompt has no system message: use /v1/chat/completions"));
        }
        refuse_stored(body)?;
        if incoming.app.tokenizer.bos().is_some() {
            body.at("add_special_tokens").refuse(true, "text always gets the model's first token: send token ids")?;
        }
        let (input, echo) = read_prompt(incoming, &prompts(&body.at("prompt"))[0])?;
        let mut request = settings::request(incoming, input)?;
        request.logprobs = settings::logprobs(body)?;
        if !settings::max_tokens(body).is_present() {
            request.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.max(request.min_tokens));
        }
        request.prompt_logprobs = request.logprobs.filter(|_| echo.is_some());
        let is_echo_only = echo.is_some() && request.max_tokens == Some(0);
        request.max_tokens = if is_echo_only { Some(1) } else { request.max_tokens };
        let protocol = Self {
            echo,
            is_echo_only,
            include_usage: body.at("stream_options").at("include_usage").or_default()?,
            wants_logprobs: request.logprobs.is_some(),
            logprobs_sent: 0,
            characters_sent: 0,
        };
        Ok((protocol, request))
    }

    fn more_prompts(&self, incoming: &Incoming, first: &Request) -> Result<Vec<(Self, Request)>> {
        // Copies of the first prompt would take its length times the count.
        let (protocol, settings) =
            (Self { echo: None, ..*self }, Request { input: Input::Tokens(Vec::new()), ..first.clone() });
        let each = |prompt| {
            let (input, echo) = read_prompt(incoming, prompt)?;
            Ok((Self { echo, ..protocol }, Request { input, ..settings.clone() }))
        };
        let list = incoming.body.at("prompt");
        if list.value.get(MAX_PROMPTS).is_some_and(|item| !item.is_number()) {
            return Err(list.error(format!("a request may have {MAX_PROMPTS} prompts at most")));
        }
        prompts(&list)[1..].iter().map(each).collect()
    }

    fn another_choice(&self) -> Option<Self> {
        Some(self.clone())
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        match step {
            Step::Append(text) if !self.is_echo_only => vec![self.completion(reply, text, None)],
            Step::Finish(finish) => {
                let finish = self.as_asked(finish);
                openai::final_chunks(self.completion(reply, "", Some(&finish)), &finish, self.include_usage)
            }
            _ => Vec::new(),
        }
    }

    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value {
        let (text, finish) =
            (if self.is_echo_only { String::new() } else { reply.joined(Kind::Text) }, self.as_asked(finish));
        openai::with_usage(self.completion(reply, &text, Some(&finish)), &finish)
    }
}

impl Completions {
    fn as_asked(&self, finish: &Finish) -> Finish {
        let mut finish = finish.clone();
        if self.is_echo_only {
            (finish.reason, finish.usage.output_tokens) = (FinishReason::Length, 0);
        }
        finish
    }

    /// `text`, after the echo and with the log probabilities that have not yet been sent.
    fn completion(&mut self, reply: &Reply, text: &str, finish: Option<&Finish>) -> Value {
        let (mut list, echo) = (LogprobList { offset: self.characters_sent, ..Default::default() }, self.echo.take());
        if let (Some(Echo { text, first: Some(first) }), Some(scored)) = (&echo, &reply.prompt_logprobs) {
            list.add(&reply.tokenizer, *first, None);
            // A first token that the model asks for is not in the text.
            list.offset *= usize::from(text.starts_with(&list.tokens[0]) || reply.tokenizer.bos() != Some(*first));
            scored.iter().for_each(|entry| list.add(&reply.tokenizer, entry.token, Some(entry)));
            list.offset = text.chars().count();
        }
        for entry in reply.logprobs[self.logprobs_sent..].iter().filter(|_| !self.is_echo_only) {
            list.add(&reply.tokenizer, entry.token, Some(entry));
        }
        (self.logprobs_sent, self.characters_sent) = (reply.logprobs.len(), list.offset);
        let text = echo.map(|echo| echo.text).unwrap_or_default() + text;
        let (logprobs, reason) = (self.wants_logprobs.then_some(list), finish.map(openai::finish_reason));
        let choices = json!([{"index": 0, "text": text, "logprobs": logprobs, "finish_reason": reason}]);
        openai::envelope(reply, "cmpl", "text_completion", choices)
    }
}

/// Log probabilities as this API lists them.
#[derive(Default, Serialize)]
struct LogprobList {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
    /// In characters, where the next token starts.
    #[serde(skip)]
    offset: usize,
}

impl LogprobList {
    fn add(&mut self, tokenizer: &Tokenizer, token: u32, entry: Option<&TokenLogprobs>) {
        let spell = |token| tokenizer.decode(&[token]);
        // A token may start in the middle of a character, which has been counted already.
        let (bytes, continues) = (tokenizer.bytes(token), |byte: &u8| byte & 0xC0 == 0x80);
        self.text_offset.push(self.offset.saturating_sub(bytes.first().is_some_and(continues).into()));
        self.offset += bytes.iter().filter(|byte| !continues(byte)).count();
        self.tokens.push(spell(token));
        self.token_logprobs.push(entry.map(|entry| openai::finite(entry.logprob)));
        self.top_logprobs.push(entry.map(|entry| {
            let mut top = Map::new();
            // Parts of characters are all spelt alike, and the likeliest must not be hidden by another.
            for &(token, logprob) in entry.top.iter().chain(&[(token, entry.logprob)]) {
                top.entry(spell(token)).or_insert(openai::finite(logprob).into());
            }
            top
        }));
    }
}

/// A text, a list of token ids, or a list of either.
fn prompts<'a>(prompt: &Field<'a>) -> Vec<Field<'a>> {
    match prompt.value.get(0) {
        None | Some(Value::Number(_)) => vec![prompt.clone()],
        Some(_) => prompt.items().into_iter().flatten().take(MAX_PROMPTS).collect(),
    }
}

fn read_prompt(incoming: &Incoming, prompt: &Field) -> Result<(Input, Option<Echo>)> {
    let Incoming { app, body, .. } = incoming;
    let (suffix, echoes) = (body.at("suffix"), body.at("echo").or_default::<bool>()?);
    let after: String = suffix.or_default()?;
    match prompt.value.is_array() {
        is_tokens if !after.is_empty() && (is_tokens || echoes) => {
            Err(suffix.error("this needs a prompt of text, and no `echo`"))
        }
        true => {
            let tokens = prompt.tokens()?;
            // Longer ones are refused, and their text could be far larger than the request.
            let text = || app.tokenizer.decode(&tokens[..tokens.len().min(app.context)]);
            let echo = echoes.then(|| Echo { text: text(), first: tokens.first().copied() });
            Ok((Input::Tokens(tokens), echo))
        }
        false if !after.is_empty() => Ok((Input::Infill { prefix: prompt.required()?, suffix: after }, None)),
        false if echoes => {
            let text: String = prompt.required()?;
            let _turn = app.turn_to_tokenise(text.len())?;
            let tokens = app.tokenizer.encode_prompt(&text);
            let first = tokens.first().copied();
            Ok((Input::Tokens(tokens), Some(Echo { text, first })))
        }
        false => Ok((Input::Text(prompt.required()?), None)),
    }
}
