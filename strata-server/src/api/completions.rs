//! OpenAI's Completions: a raw prompt, continued.

use serde_json::{Map, Value, json};
use strata_runtime::{Finish, Input, Request};

use super::{openai, settings};
use crate::body::Incoming;
use crate::error::{Dialect, Result};
use crate::field::Field;
use crate::reply::{Kind, Reply, Step};
use crate::respond::Protocol;

/// This API's documented limit for a request that names none.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct Completions {
    include_usage: bool,
    wants_logprobs: bool,
    /// How many tokens' log probabilities have been streamed.
    logprobs_sent: usize,
    /// How many characters those tokens have.
    characters_sent: usize,
}

impl Protocol for Completions {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = false;

    fn read(incoming: &Incoming) -> Result<(Self, Request)> {
        let body = &incoming.body;
        body.at("echo").refuse(false, "the prompt cannot be echoed; `strata score` gives its log probabilities")?;
        body.at("suffix").refuse("", "write the model's fill-in-the-middle tokens into the prompt instead")?;
        body.at("prompt_logprobs").refuse(Value::Null, "`strata score` gives a prompt's log probabilities")?;
        body.at("tools").refuse(json!([]), "a raw prompt has no tools: use /v1/chat/completions")?;
        if incoming.app.tokenizer.bos().is_some() {
            body.at("add_special_tokens").refuse(true, "text always gets the model's first token: send token ids")?;
        }
        let mut request = settings::request(incoming, input(&body.at("prompt"))?)?;
        request.logprobs = settings::logprobs(body)?;
        if !settings::max_tokens(body).is_present() {
            request.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.max(request.min_tokens));
        }
        let include_usage = body.at("stream_options").at("include_usage").or_default()?;
        Ok((
            Self { include_usage, wants_logprobs: request.logprobs.is_some(), logprobs_sent: 0, characters_sent: 0 },
            request,
        ))
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        let (text, finish) = match step {
            Step::Append(text) => (text, None),
            Step::Finish(finish) => ("", Some(finish)),
            _ => return Vec::new(),
        };
        let (chunk, characters) = self.completion(reply, text, finish);
        (self.logprobs_sent, self.characters_sent) = (reply.logprobs.len(), characters);
        match finish {
            Some(finish) => openai::final_chunks(chunk, finish, self.include_usage),
            None => vec![chunk],
        }
    }

    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value {
        openai::with_usage(self.completion(reply, &reply.joined(Kind::Text), Some(finish)).0, finish)
    }
}

impl Completions {
    /// `text` with the log probabilities not yet sent, and the offset at which their tokens end.
    fn completion(&self, reply: &Reply, text: &str, finish: Option<&Finish>) -> (Value, usize) {
        let (unsent, mut offset) = (&reply.logprobs[self.logprobs_sent..], self.characters_sent);
        let (mut tokens, mut chosen, mut top, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for entry in unsent {
            let spell = |token| reply.tokenizer.decode(&[token]);
            offsets.push(offset);
            offset += spell(entry.token).chars().count();
            tokens.push(spell(entry.token));
            chosen.push(openai::finite(entry.logprob));
            let listed = entry.top.iter().copied().chain([(entry.token, entry.logprob)]);
            top.push(Map::from_iter(listed.map(|(token, logprob)| (spell(token), openai::finite(logprob).into()))));
        }
        let logprobs = self
            .wants_logprobs
            .then(|| json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": top, "text_offset": offsets}));
        let reason = finish.map(openai::finish_reason);
        let choices = json!([{"index": 0, "text": text, "logprobs": logprobs, "finish_reason": reason}]);
        (openai::envelope(reply, "cmpl", "text_completion", choices), offset)
    }
}

fn input(prompt: &Field) -> Result<Input> {
    match prompt.value.as_array().map(Vec::as_slice) {
        None => prompt.required().map(Input::Text),
        Some([] | [Value::Number(_), ..]) => prompt.required().map(Input::Tokens),
        Some([_]) => input(&prompt.items()?.next().expect("the list has one item")),
        Some(_) => Err(prompt.error("one prompt is taken for each request; requests sent together are batched")),
    }
}
