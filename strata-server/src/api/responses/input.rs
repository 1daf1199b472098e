//! The conversation of a Responses request: its own items, after those that the store has for it.

use std::borrow::Cow;
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};
use strata_model::Role;

use crate::api::content::{Content, trace};
use crate::api::history::{Conversation, History, MAX_MESSAGES, arguments};
use crate::api::settings;
use crate::api::thinking::{self, Thinking};
use crate::api::toolbox::{TOOL_SEARCH, Toolbox, custom_arguments};
use crate::body::Incoming;
use crate::budget::{BODY_COPIES, structure_bytes};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::fit::note;
use crate::store::Item;

const NOT_STORED: &str = "nothing is stored under this id. It may have been made with `store: false`, before a \
                          restart, or so long ago that newer responses needed its room: send the whole conversation";

/// A request's items, with references resolved.
pub(super) struct Items<'a>(Vec<Entry<'a>>);

struct Entry<'a> {
    value: Cow<'a, Value>,
    /// Where the request has it, for errors.
    path: String,
    stored: Option<Arc<Item>>,
}

impl<'a> Items<'a> {
    pub fn resolve(incoming: &Incoming<'a>) -> Result<Self> {
        let Incoming { app, body, charge } = incoming;
        // A few bytes of a request can stand for megabytes here.
        let load = |item: Arc<Item>, path: String| {
            charge.grow(BODY_COPIES * item.json.len() + structure_bytes(item.json.as_bytes()))?;
            let value = serde_json::from_str(&item.json).map_err(ApiError::invalid)?;
            Ok::<_, ApiError>(Entry { value: Cow::Owned(value), path, stored: Some(item) })
        };
        let (previous, input) = (body.at("previous_response_id"), body.at("input"));
        let mut entries = Vec::new();
        if !previous.is_blank() {
            let unknown = || previous.error(NOT_STORED).with_code("previous_response_not_found");
            for item in &app.store.response(previous.required()?).ok_or_else(unknown)?.conversation {
                entries.push(load(item.clone(), "previous_response_id".into())?);
            }
        }
        if let Some(text) = input.value.as_str() {
            let value = Cow::Owned(json!({"role": "user", "content": text}));
            entries.push(Entry { value, path: "input".into(), stored: None });
        } else if entries.is_empty() || !input.is_blank() {
            for (index, item) in History::entries(&input)?.enumerate() {
                let (path, id) = (format!("input[{index}]"), item.at("id"));
                if item.kind() == "item_reference"
                    || (item.kind().is_empty() && id.is_present() && !item.at("role").is_present())
                {
                    let unknown = || id.error(NOT_STORED).with_status(StatusCode::NOT_FOUND);
                    entries.push(load(app.store.item(id.required()?).ok_or_else(unknown)?, path)?);
                } else {
                    entries.push(Entry { value: Cow::Borrowed(item.value), path, stored: None });
                }
            }
        }
        if entries.len() > MAX_MESSAGES {
            return Err(previous.error(format!("the conversation has grown beyond {MAX_MESSAGES} items")));
        }
        Ok(Self(entries))
    }

    fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        self.0.iter().map(|entry| Field::new(&entry.value, &entry.path))
    }

    /// The items as the store keeps them.
    pub fn to_store(&self) -> Vec<Arc<Item>> {
        self.0.iter().map(|entry| entry.stored.clone().unwrap_or_else(|| Item::input(&entry.value))).collect()
    }

    /// The request's own tools, and those that its items bring.
    pub fn toolbox(&self, body: &Field) -> Result<Toolbox> {
        let mut tools: Vec<_> = body.at("tools").items()?.collect();
        for item in self.fields().filter(|item| matches!(item.kind(), "additional_tools" | "tool_search_output")) {
            tools.extend(item.at("tools").items()?);
        }
        Toolbox::read(&tools)
    }

    /// The effort that the latest change of settings asks for.
    pub fn thinking(&self) -> Result<Thinking> {
        let mut updates = self.fields().filter(|item| item.kind() == "configuration_update");
        updates.try_fold(Thinking::default(), |earlier, update| {
            match [update.at("text"), update.at("tools")].iter().find(|field| !field.is_blank()) {
                Some(field) => Err(field.error("only the effort can be changed here: set this in the request itself")),
                None => Ok(Thinking::of(&update.at("reasoning.effort"))?.or(earlier)),
            }
        })
    }

    pub fn conversation(&self, body: &Field, toolbox: &Toolbox) -> Result<Conversation> {
        let mut history = History::default();
        history.instruct(settings::system(body))?;
        for item in self.fields() {
            let id = item.at("call_id");
            match item.kind() {
                "" | "message" => history.say(&item.at("role"), &item.at("content"))?,
                "reasoning" => history.answer(&thinking::of_block(&item)?, Content::default()),
                "function_call" => history.call(id.text(), &toolbox.own_name(&item)?, arguments(&item.at("arguments"))),
                "custom_tool_call" => {
                    history.call(id.text(), &toolbox.own_name(&item)?, custom_arguments(&item.at("input"))?);
                }
                "function_call_output" | "custom_tool_call_output" => {
                    history.result(&id, Content::read_result(&item.at("output"))?)?;
                }
                "tool_search_call" => history.call(id.text(), TOOL_SEARCH, arguments(&item.at("arguments"))),
                "tool_search_output" => history.result(&id, found_tools(&item, toolbox)?.into())?,
                "additional_tools" | "configuration_update" => {}
                "agent_message" => {
                    let mut content = Content::from(format!("From {}:\n", item.at("author").text()));
                    item.at("content").one_or_many().iter().try_for_each(|block| content.add(block))?;
                    history.push(Role::User, content.parts);
                }
                "compaction" | "context_compaction" => {
                    let note = note("A summary of the earlier turns", "another provider has encrypted it");
                    history.push(Role::User, Content::from(note).parts);
                }
                "compaction_trigger" | "mcp_approval_response" => {
                    return Err(item.at("type").error("the server neither summarises nor runs tools itself"));
                }
                // The rest are traces of tools that this server does not offer, in a session that began elsewhere.
                kind if id.is_present() && kind.ends_with("_output") => {
                    history.result(&id, trace(item.value).into())?
                }
                kind if id.is_present() => {
                    let traced = Value::String(trace(item.value));
                    history.call(id.text(), kind.trim_end_matches("_call"), arguments(&Field::new(&traced, "")));
                }
                _ => history.push(Role::System, Content::from(trace(item.value)).parts),
            }
        }
        history.finish()
    }
}

fn found_tools(output: &Field, toolbox: &Toolbox) -> Result<String> {
    let mut names = Vec::new();
    for entry in output.at("tools").items()? {
        let namespace = entry.at("name").value.clone();
        let members = if entry.kind() == "namespace" { entry.at("tools").items()?.collect() } else { vec![entry] };
        for member in members {
            let reference = json!({"name": member.at("name").text(), "namespace": namespace});
            names.push(toolbox.own_name(&Field::new(&reference, "tools"))?);
        }
    }
    Ok(if names.is_empty() { "No tool was found.".into() } else { format!("You can now call: {}", names.join(", ")) })
}
