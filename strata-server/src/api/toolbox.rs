//! The tools of a request, in the one form that the model knows: functions with unique names.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};
use strata_model::Tool;
use strata_runtime::ToolChoice;

use super::typed_tools;
use crate::error::Result;
use crate::field::Field;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;
/// The one parameter of a custom tool, whose input is free text.
pub(super) const CUSTOM_INPUT: &str = "input";
/// The type, and our name, of the tool with which a model asks its client for further tools.
pub(super) const TOOL_SEARCH: &str = "tool_search";
/// Where Codex puts the tools that belong to no group.
const PLAIN_NAMESPACE: &str = "functions";

/// How the client knows a tool.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub form: Form,
}

/// The kind of call that a client expects of a tool.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Form {
    #[default]
    Function,
    Custom,
    ToolSearch,
}

#[derive(Clone, Default)]
pub(super) struct Toolbox {
    /// Each with whether it is strict.
    tools: Vec<(Tool, bool)>,
    /// By the name that the model uses, with the tool's place while the list is read.
    origins: HashMap<String, (Origin, usize)>,
}

impl Toolbox {
    /// Reads tools in any protocol's spelling. One that is defined again replaces the earlier.
    pub fn read(entries: &[Field]) -> Result<Self> {
        let mut toolbox = Self::default();
        // Tools outside any namespace go first, so that they keep their names.
        for tool in entries.iter().filter(|tool| tool.kind() != "namespace") {
            toolbox.add(tool, None)?;
        }
        for namespace in entries.iter().filter(|tool| tool.kind() == "namespace") {
            for (index, tool) in namespace.at("tools").items()?.enumerate() {
                let about: &str = if index == 0 { namespace.at("description").or_default()? } else { "" };
                toolbox.add(&tool, Some((namespace.at("name").required()?, about)))?;
            }
        }
        // Agents offer a search beside their own tools, whatever the server. Offered alone, it is the request's purpose.
        match entries.iter().find(|tool| is_web_search(tool.kind())) {
            Some(search) if toolbox.tools.is_empty() => {
                Err(search.at("type").error("the server cannot search the web"))
            }
            _ => Ok(toolbox),
        }
    }

    fn add(&mut self, entry: &Field, namespace: Option<(&str, &str)>) -> Result<()> {
        let tool = definition(entry);
        let mut description: String = tool.at("description").or_default()?;
        let mut parameters: Option<Map<_, _>> = tool.any_of(&["parameters", "input_schema"]).optional()?;
        let form = match entry.kind() {
            // Anthropic's `custom` is an ordinary function, and has a schema.
            "custom" if parameters.is_none() => {
                let schema = json!({"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]});
                parameters = schema.as_object().cloned();
                if let Some(rules) =
                    tool.any_of(&["format.grammar.definition", "format.definition"]).optional::<&str>()?
                {
                    description += &format!("\n\nThe input must follow this grammar:\n{rules}");
                }
                Form::Custom
            }
            "" | "function" | "custom" => Form::Function,
            TOOL_SEARCH if entry.at("execution").text() == "client" => Form::ToolSearch,
            // Deferred tools are all offered from the start, which leaves the server none to search for.
            kind if kind.starts_with(TOOL_SEARCH) || is_web_search(kind) => return Ok(()),
            kind => {
                let unknown = || entry.at("type").error("no tool of this type is known: define it as a function");
                let (about, schema) = typed_tools::define(kind).ok_or_else(unknown)?;
                (description, parameters) = (about.into(), Some(schema));
                Form::Function
            }
        };
        for example in tool.at("input_examples").items()? {
            description += &format!("\nExample: {}", example.value);
        }
        let name: String = if form == Form::ToolSearch { TOOL_SEARCH.into() } else { tool.at("name").required()? };
        let origin = Origin { name: name.clone(), namespace: namespace.map(|(name, _)| name.into()), form };
        let mut own_name = name;
        if let Some((namespace, about)) = namespace {
            if namespace != PLAIN_NAMESPACE || !about.is_empty() {
                description = format!("{description} (Part of {namespace}. {about}").trim().to_owned() + ")";
            }
            if self.origins.get(&own_name).is_some_and(|(other, _)| other.namespace != origin.namespace) {
                own_name = format!("{namespace}.{own_name}");
            }
        }
        if origin.name.is_empty() || own_name.len() > MAX_NAME_BYTES || own_name.contains(['<', '>', '\n']) {
            let problem = format!("expected 1 to {MAX_NAME_BYTES} bytes without <, > or newlines");
            return Err(tool.at("name").error(problem));
        }
        let place = self.origins.get(&own_name).map_or(self.tools.len(), |&(_, place)| place);
        if place == MAX_TOOLS {
            return Err(entry.error(format!("at most {MAX_TOOLS} tools are allowed")));
        }
        self.origins.insert(own_name.clone(), (origin, place));
        let is_strict = tool.at("strict").or(entry.at("strict")).or_default()?;
        let tool = Tool { name: own_name, description, parameters: parameters.map_or(Value::Null, Value::from) };
        self.tools.splice(place..self.tools.len().min(place + 1), [(tool, is_strict)]);
        Ok(())
    }

    /// The model's name for the tool that a call or a choice refers to.
    pub fn own_name(&self, reference: &Field) -> Result<String> {
        let name: &str = reference.at("name").required()?;
        let qualified = reference.at("namespace").optional::<&str>()?.map(|namespace| format!("{namespace}.{name}"));
        Ok(qualified.filter(|qualified| self.origins.contains_key(qualified)).unwrap_or_else(|| name.into()))
    }

    /// A tool that the model made up is passed on as a function, for the client to answer.
    pub fn origin(&self, own_name: &str) -> Origin {
        let known = self.origins.get(own_name).map(|(origin, _)| origin.clone());
        known.unwrap_or_else(|| Origin { name: own_name.into(), ..Origin::default() })
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.tools.retain(|(tool, _)| is_kept(&tool.name));
    }

    /// Reads `tool_choice` in any protocol's spelling, and drops the tools that it rules out.
    pub fn choose(&mut self, choice: &Field) -> Result<ToolChoice> {
        match choice.value.as_str().unwrap_or(choice.kind()) {
            _ if choice.is_blank() => Ok(ToolChoice::Auto),
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" | "any" => Ok(ToolChoice::Required),
            "" | "function" | "custom" | "tool" => self.own_name(&definition(choice)).map(ToolChoice::Named),
            "allowed_tools" => {
                let subset = choice.at("allowed_tools").or(choice.clone());
                let allowed: HashSet<_> =
                    subset.at("tools").items()?.filter_map(|entry| self.own_name(&definition(&entry)).ok()).collect();
                self.retain(|name| allowed.contains(name));
                self.choose(&subset.at("mode"))
            }
            _ => Err(choice.error("expected auto, none, required, or one of the request's functions")),
        }
    }

    /// Gives the tools away, with the names of the strict ones.
    pub fn take_tools(&mut self) -> (Vec<Tool>, Vec<String>) {
        let strict =
            self.tools.iter().filter(|&&(_, is_strict)| is_strict).map(|(tool, _)| tool.name.clone()).collect();
        (self.tools.drain(..).map(|(tool, _)| tool).collect(), strict)
    }
}

fn is_web_search(kind: &str) -> bool {
    kind.starts_with("web_search") || kind.starts_with("web_fetch")
}

/// Chat Completions nests a tool's fields under its type, and the other protocols do not.
fn definition<'a>(entry: &Field<'a>) -> Field<'a> {
    entry.at("function").or(entry.at("custom")).or(entry.clone())
}

/// The text for a custom tool, from the arguments that the model wrote.
pub(super) fn custom_input(arguments: &str) -> String {
    let parsed: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    parsed.get(CUSTOM_INPUT).or(parsed.values().next_back()).and_then(Value::as_str).unwrap_or(arguments).into()
}

/// The arguments that the model would have written for a custom tool's text.
pub(super) fn custom_arguments(input: &Field) -> Result<Map<String, Value>> {
    Ok(Map::from_iter([(CUSTOM_INPUT.into(), input.required::<&str>()?.into())]))
}
