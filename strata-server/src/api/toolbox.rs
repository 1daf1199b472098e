//! The tools of a request, in the one form that the model knows: functions with unique names.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use strata_model::Tool;
use strata_runtime::ToolChoice;

use crate::body::Field;
use crate::error::Result;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;
/// The one parameter of a custom tool, whose input is free text.
pub(super) const CUSTOM_INPUT: &str = "input";

/// How the client knows a tool.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model uses.
    origins: HashMap<String, Origin>,
}

impl Toolbox {
    /// Reads a list in any protocol's spelling. Tools that a provider would run itself are left out.
    pub fn read(list: &Field) -> Result<Self> {
        let mut toolbox = Self::default();
        // Tools outside any namespace go first, so that they keep their names.
        for tool in list.items()?.filter(|tool| tool.kind() != "namespace") {
            toolbox.add(&tool, None)?;
        }
        for namespace in list.items()?.filter(|tool| tool.kind() == "namespace") {
            for (index, tool) in namespace.at("tools").items()?.enumerate() {
                let about: &str = if index == 0 { namespace.at("description").or_default()? } else { "" };
                toolbox.add(&tool, Some((namespace.at("name").required()?, about)))?;
            }
        }
        Ok(toolbox)
    }

    fn add(&mut self, entry: &Field, namespace: Option<(&str, &str)>) -> Result<()> {
        if !matches!(entry.kind(), "" | "function" | "custom") {
            return Ok(());
        }
        let tool = definition(entry);
        let name: String = tool.at("name").required()?;
        let schema = tool.at("parameters").or(tool.at("input_schema"));
        let mut description: String = tool.at("description").or_default()?;
        let mut parameters = schema.optional::<Map<_, _>>()?.map_or(Value::Null, Value::from);

        // Anthropic's `custom` is an ordinary function, and has a schema.
        let is_custom = entry.kind() == "custom" && parameters.is_null();
        if is_custom {
            let properties = json!({CUSTOM_INPUT: {"type": "string"}});
            parameters = json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]});
            let grammar = tool.at("format").at("grammar").or(tool.at("format"));
            if let Some(rules) = grammar.at("definition").optional::<&str>()? {
                description += &format!("\n\nThe input must follow this grammar:\n{rules}");
            }
        }
        let mut own_name = name.clone();
        if let Some((namespace, about)) = namespace {
            description = format!("{description} (Part of {namespace}. {about}").trim().to_owned() + ")";
            if self.origins.contains_key(&name) {
                own_name = format!("{namespace}.{name}");
            }
        }
        if name.is_empty() || own_name.len() > MAX_NAME_BYTES || own_name.contains(['<', '>', '\n']) {
            let problem = format!("expected 1 to {MAX_NAME_BYTES} bytes without <, > or newlines");
            return Err(tool.at("name").error(problem));
        }
        if self.tools.len() == MAX_TOOLS {
            return Err(entry.error(format!("at most {MAX_TOOLS} tools are allowed")));
        }
        let origin = Origin { name, namespace: namespace.map(|(name, _)| name.into()), is_custom };
        self.origins.insert(own_name.clone(), origin);
        self.tools.push(Tool { name: own_name, description, parameters });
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
        self.origins.get(own_name).cloned().unwrap_or_else(|| Origin { name: own_name.into(), ..Origin::default() })
    }

    /// Reads `tool_choice` in any protocol's spelling, and drops the tools that it rules out.
    pub fn choose(&mut self, choice: &Field) -> Result<ToolChoice> {
        match choice.value.as_str().unwrap_or(choice.kind()) {
            _ if choice.value.is_null() => Ok(ToolChoice::Auto),
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" | "any" => Ok(ToolChoice::Required),
            "function" | "custom" | "tool" => self.own_name(&definition(choice)).map(ToolChoice::Named),
            "allowed_tools" => {
                let subset = choice.at("allowed_tools").or(choice.clone());
                let allowed: Vec<_> =
                    subset.at("tools").items()?.filter_map(|entry| self.own_name(&definition(&entry)).ok()).collect();
                self.tools.retain(|tool| allowed.contains(&tool.name));
                self.choose(&subset.at("mode"))
            }
            _ => Err(choice.error("expected auto, none, required, or one of the request's functions")),
        }
    }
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
