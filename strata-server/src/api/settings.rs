//! The settings that all protocols share, under the names of OpenAI, Anthropic, vLLM and llama.cpp.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use strata_model::{Chat, Message, Tool};
use strata_runtime::{Input, Request, SamplingOptions};

use crate::body::Field;
use crate::error::Result;

pub(super) fn request(body: &Field, input: Input) -> Result<Request> {
    body.at("n").refuse(1, "one reply is made for each request; send several requests")?;
    let limit = ["max_output_tokens", "max_tokens", "n_predict"].iter();
    let limit = limit.fold(body.at("max_completion_tokens"), |found, name| found.or(body.at(name)));
    let budget = body.at("thinking").at("budget_tokens").or(body.at("thinking_token_budget"));
    Ok(Request {
        max_tokens: count(&limit)?,
        sampling: sampling(body)?,
        stop: stops(&body.at("stop").or(body.at("stop_sequences")))?,
        ignore_eos: body.at("ignore_eos").or_default()?,
        parallel_tool_calls: body.at("parallel_tool_calls").optional()?.unwrap_or(true),
        thinking_budget: count(&budget.or(body.at("thinking_budget_tokens")))?,
        ..Request::new(input)
    })
}

/// Adds the switches for thinking. `thinking` is what the protocol means if the request sets none.
pub(super) fn chat(body: &Field, messages: Vec<Message>, tools: Vec<Tool>, thinking: Option<bool>) -> Result<Chat> {
    let variables = body.at("chat_template_kwargs");
    let switch = variables.at("enable_thinking").or(body.at("enable_thinking")).optional()?;
    let mode = body.at("thinking").at("type").optional::<&str>()?.map(|mode| mode != "disabled");
    let effort = body.at("reasoning_effort").or(body.at("reasoning").at("effort")).or(variables.at("reasoning_effort"));
    let named_effort: Option<String> = effort.optional()?;
    let thinking = switch.or(mode).or(named_effort.as_ref().map(|effort| effort != "none")).or(thinking);
    let effort = named_effort.or(body.at("output_config").at("effort").optional()?);
    let mut variables: serde_json::Map<_, _> = variables.or_default()?;
    variables.retain(|name, _| name != "reasoning_effort" && name != "enable_thinking");
    Ok(Chat { messages, tools, thinking, effort, variables })
}

/// The schema that a `response_format` asks for.
pub(super) fn schema(format: &Field) -> Result<Option<Value>> {
    let schema = format.at("json_schema").at("schema").or(format.at("schema"));
    match format.kind() {
        _ if format.value.is_null() => Ok(None),
        "text" => Ok(None),
        "json_object" => Ok(Some(schema.optional()?.unwrap_or_else(|| json!({"type": "object"})))),
        "json_schema" => schema.required().map(Some),
        _ => Err(format.at("type").error("expected text, json_object or json_schema")),
    }
}

/// A count for which -1 means no limit.
fn count(field: &Field) -> Result<Option<usize>> {
    if *field.value == -1 { Ok(None) } else { field.optional() }
}

fn sampling(body: &Field) -> Result<SamplingOptions> {
    let (top_k, seed, bias) = (body.at("top_k"), body.at("seed"), body.at("logit_bias"));
    let logit_bias = bias
        .or_default::<BTreeMap<&str, f32>>()?
        .into_iter()
        .map(|(token, amount)| Ok((token.parse().map_err(|_| bias.error("its keys must be token ids"))?, amount)));
    Ok(SamplingOptions {
        temperature: body.at("temperature").optional()?,
        top_k: if *top_k.value == -1 { Some(0) } else { top_k.optional()? },
        top_p: body.at("top_p").optional()?,
        min_p: body.at("min_p").optional()?,
        presence_penalty: body.at("presence_penalty").optional()?,
        frequency_penalty: body.at("frequency_penalty").optional()?,
        repetition_penalty: body.at("repetition_penalty").or(body.at("repeat_penalty")).optional()?,
        seed: match seed.value.as_i64() {
            Some(-1) => None,
            Some(signed) => Some(signed.cast_unsigned()),
            None => seed.optional()?,
        },
        logit_bias: logit_bias.collect::<Result<_>>()?,
    })
}

fn stops(field: &Field) -> Result<Vec<String>> {
    field.value.as_str().map_or_else(|| field.or_default(), |stop| Ok(vec![stop.into()]))
}
