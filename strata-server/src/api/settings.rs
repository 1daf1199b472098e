//! The settings that all protocols share, under the names of OpenAI, Anthropic, vLLM and llama.cpp.

use serde_json::{Map, Value, json};
use strata_model::{Chat, Message, Role};
use strata_runtime::{Input, Request, SamplingOptions};

use super::history::Conversation;
use super::thinking::{self, Thinking};
use super::toolbox::Toolbox;
use super::unsupported::refuse_fields;
use crate::body::Incoming;
use crate::error::{ApiError, Result};
use crate::field::Field;

const MAX_VARIABLES_BYTES: usize = 1 << 20;

/// The field that limits the reply's tokens.
pub(super) fn max_tokens<'a>(body: &Field<'a>) -> Field<'a> {
    body.any_of(&["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", "max_new_tokens"])
}

/// The blocks of system text that stand outside the conversation.
pub(super) fn system<'a>(body: &Field<'a>) -> Vec<Field<'a>> {
    let fields = ["system", "instructions"].map(|key| body.at(key));
    fields.iter().find(|field| !field.is_blank()).map(Field::one_or_many).unwrap_or_default()
}

pub(super) fn request(incoming: &Incoming, input: Input) -> Result<Request> {
    let (body, defaults) = (&incoming.body, &incoming.app.options.defaults);
    refuse_fields(body, matches!(input, Input::Chat(_)))?;
    let limit = |field: Field, default| if field.is_present() { field.limit() } else { Ok(default) };
    let stops = body.any_of(&["stop", "stop_sequences"]).one_or_many();
    let (guide, choices) =
        (body.at("structured_outputs"), body.any_of(&["guided_choice", "structured_outputs.choice"]));
    Ok(Request {
        max_tokens: limit(max_tokens(body), defaults.max_tokens)?,
        min_tokens: body.at("min_tokens").or_default()?,
        sampling: sampling(body, &defaults.sampling, incoming.app.context)?,
        stop: stops.iter().filter(|stop| !stop.is_blank()).map(Field::required).collect::<Result<_>>()?,
        stop_tokens: body.at("stop_token_ids").tokens()?,
        ignore_eos: body.at("ignore_eos").or_default()?,
        json_schema: schema(body)?,
        choices: choices.items()?.map(|choice| choice.required()).collect::<Result<_>>()?,
        regex: body.at("guided_regex").or(guide.at("regex")).optional()?.filter(|regex: &String| !regex.is_empty()),
        thinking_budget: limit(thinking::budget(body), defaults.thinking_budget)?,
        // A salt is there to keep other clients from a prompt, which a prompt outside the cache is.
        prefix_cache: body.at("cache_prompt").optional()?.unwrap_or(true) && body.at("cache_salt").is_blank(),
        ..Request::new(input)
    })
}

/// A request for a conversation's next turn. `thinking` is what the protocol and its items have to say on that.
pub(super) fn chat_request(
    incoming: &Incoming,
    conversation: Conversation,
    toolbox: &mut Toolbox,
    thinking: impl FnOnce(Thinking) -> Thinking,
) -> Result<Request> {
    let (body, defaults) = (&incoming.body, &incoming.app.options.defaults);
    let Conversation { mut messages, skips_thinking } = conversation;
    thinking::forget(body, &mut messages)?;
    if let Some(system) = defaults.system.as_ref().filter(|_| messages.iter().all(|turn| turn.role != Role::System)) {
        messages.insert(0, Message::new(Role::System, system));
    }
    if let Some(instruction) = verbosity(&body.any_of(&["verbosity", "text.verbosity"]))? {
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.insert(leading, Message::new(Role::System, instruction));
    }
    end_turn(body, &mut messages)?;

    let prefill = Thinking { is_on: skips_thinking.then_some(false), effort: None };
    let Thinking { is_on, effort } = prefill.or(thinking(Thinking::read(body)?)).or(Thinking::of_server(defaults));
    let choice = body.any_of(&["tool_choice", "function_call"]);
    let (tool_choice, (tools, strict_tools)) = (toolbox.choose(&choice)?, toolbox.take_tools());
    let chat =
        Chat { messages, tools, thinking: is_on, effort, variables: variables(&body.at("chat_template_kwargs"))? };
    let is_serial: bool = choice.at("disable_parallel_tool_use").or_default()?;
    Ok(Request {
        tool_choice,
        strict_tools,
        parallel_tool_calls: body.at("parallel_tool_calls").optional()?.unwrap_or(!is_serial),
        ..request(incoming, chat.into())?
    })
}

/// How many alternatives are to come with each token's log probability, if the request wants those.
pub(super) fn logprobs(body: &Field) -> Result<Option<usize>> {
    let (switch, alternatives) = (body.at("logprobs"), body.any_of(&["top_logprobs", "n_probs"]));
    let count: Option<usize> = alternatives.optional()?;
    Ok(match switch.value {
        Value::Null => count.filter(|&count| count > 0),
        Value::Number(_) => count.or(switch.optional()?),
        _ => switch.or_default::<bool>()?.then(|| count.unwrap_or(0)),
    })
}

/// The model was not trained on such a setting, so it is told in words.
fn verbosity(field: &Field) -> Result<Option<&'static str>> {
    match field.or_default()? {
        "" | "medium" => Ok(None),
        "low" => Ok(Some("Keep your answers brief.")),
        "high" => Ok(Some("Give full and detailed answers.")),
        _ => Err(field.error("expected low, medium or high")),
    }
}

/// An assistant's text at the end is continued, unless the request asks for a new turn after it.
fn end_turn(body: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let (continues, asks) = (body.at("continue_final_message"), body.at("add_generation_prompt"));
    let is_open = messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    match continues.optional()?.or(asks.optional::<bool>()?.map(|asks| !asks)) {
        Some(false) if is_open => messages.push(Message::with_parts(Role::Assistant, Vec::new())),
        Some(true) if !is_open && !ends_with_assistant(body) => {
            return Err(continues.or(asks).error("only an assistant's text can be continued"));
        }
        _ => {}
    }
    Ok(())
}

/// An empty turn is left out of the conversation, and continuing it is the same as starting one.
fn ends_with_assistant(body: &Field) -> bool {
    body.at("messages").value.as_array().and_then(|list| list.last()).is_some_and(|last| last["role"] == "assistant")
}

fn variables(field: &Field) -> Result<Map<String, Value>> {
    if field.value.to_string().len() > MAX_VARIABLES_BYTES {
        return Err(field.error(format!("at most {} MiB of variables are allowed", MAX_VARIABLES_BYTES >> 20)));
    }
    let mut variables: Map<_, _> = field.or_default()?;
    variables.retain(|name, _| name != "reasoning_effort" && name != "enable_thinking");
    Ok(variables)
}

/// The schema that the answer is held to. Clients that serve several engines send it in several spellings at once.
fn schema(body: &Field) -> Result<Option<Value>> {
    let any_object = json!({"type": "object"});
    let mut found = Vec::new();
    for format in ["response_format", "text.format", "output_config.format", "output_format"].map(|keys| body.at(keys))
    {
        let schema = format.any_of(&["json_schema.schema", "schema"]);
        match format.value.as_str().unwrap_or(format.kind()) {
            "text" => {}
            "" if format.is_blank() => {}
            "json_object" | "json" if !schema.is_present() => found.push((format, any_object.clone())),
            "json_object" | "json_schema" => {
                // Some clients leave out the wrapper that holds the schema's name.
                let bare = format.at("json_schema");
                let schema = if schema.is_present() || bare.kind().is_empty() { schema } else { bare };
                found.push((format, parse_schema(&schema)?));
            }
            _ => return Err(format.at("type").error("expected text, json_object or json_schema")),
        }
    }
    for field in ["guided_json", "structured_outputs.json", "json_schema"].map(|keys| body.at(keys)) {
        if field.is_present() && *field.value != "" {
            found.push((field.clone(), parse_schema(&field)?));
        }
    }
    let switch = body.at("structured_outputs.json_object");
    found.extend(switch.or_default::<bool>()?.then(|| (switch, any_object.clone())));

    found.sort_by_key(|(_, schema)| *schema == any_object);
    let mut found = found.into_iter();
    let Some((_, first)) = found.next() else { return Ok(None) };
    match found.find(|(_, other)| *other != first && *other != any_object) {
        Some((field, _)) => Err(field.error("the request gives two different schemas")),
        None => Ok(Some(first)),
    }
}

/// vLLM also takes a schema as JSON text.
fn parse_schema(field: &Field) -> Result<Value> {
    match field.value {
        Value::String(text) => serde_json::from_str(text).map_err(|error| field.error(format!("not JSON: {error}"))),
        _ => field.required(),
    }
}

fn sampling(body: &Field, defaults: &SamplingOptions, context: usize) -> Result<SamplingOptions> {
    let number = |names: &[&str], default: Option<f32>| Ok::<_, ApiError>(body.any_of(names).optional()?.or(default));
    let (top_k, seed) = (body.at("top_k"), body.at("seed"));
    let sampling = SamplingOptions {
        temperature: number(&["temperature"], defaults.temperature)?,
        top_k: match top_k.is_present() {
            true => Some(top_k.limit()?.and_then(|count| count.try_into().ok()).unwrap_or(0)),
            false => defaults.top_k,
        },
        top_p: number(&["top_p"], defaults.top_p)?,
        min_p: number(&["min_p"], defaults.min_p)?,
        presence_penalty: number(&["presence_penalty"], defaults.presence_penalty)?,
        frequency_penalty: number(&["frequency_penalty"], defaults.frequency_penalty)?,
        repetition_penalty: number(&["repetition_penalty", "repeat_penalty"], defaults.repetition_penalty)?,
        seed: match seed.value.as_u64() {
            Some(seed) => Some(seed),
            None => seed.optional()?.map_or(defaults.seed, |seed: i64| (seed != -1).then_some(seed.cast_unsigned())),
        },
        logit_bias: logit_bias(&body.at("logit_bias"))?.unwrap_or_else(|| defaults.logit_bias.clone()),
    };
    let span = body.at("repeat_last_n");
    let penalises = sampling.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
        || [sampling.presence_penalty, sampling.frequency_penalty].iter().flatten().any(|&penalty| penalty != 0.0);
    if penalises && span.limit()?.is_some_and(|tokens| tokens < context) {
        return Err(span.error("penalties cannot be limited to the latest tokens"));
    }
    Ok(sampling)
}

/// OpenAI's object from token ids to amounts, or llama.cpp's list of pairs. An amount of false forbids its token.
fn logit_bias(field: &Field) -> Result<Option<Vec<(u32, f32)>>> {
    let pair = |token: Option<u32>, amount: &Value| {
        let amount = if *amount == false { f32::NEG_INFINITY } else { Field::new(amount, "logit_bias").required()? };
        Ok((token.ok_or_else(|| field.error("its keys must be token ids"))?, amount))
    };
    let pairs: Result<_> = match field.value {
        Value::Null => return Ok(None),
        Value::Object(amounts) => amounts.iter().map(|(token, amount)| pair(token.parse().ok(), amount)).collect(),
        _ => field
            .items()?
            .map(|item| pair(item.value[0].as_u64().and_then(|id| id.try_into().ok()), &item.value[1]))
            .collect(),
    };
    pairs.map(Some)
}
