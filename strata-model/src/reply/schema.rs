//! Types a parameter's value by its JSON schema: the model writes strings raw and everything else as JSON.

use serde_json::Value;

/// Bounds the walk through references, which may form cycles.
const MAX_ALTERNATIVES: usize = 256;

/// The JSON types that a parameter may have. Empty where the schema does not say.
pub(super) struct Types(Vec<String>);

impl Types {
    pub(super) fn of_parameter(parameters: &Value, key: &str) -> Self {
        let declared = alternatives(parameters, vec![parameters]).into_iter().filter_map(|s| s["properties"].get(key));
        let mut names = Vec::new();
        for schema in alternatives(parameters, declared.collect()) {
            let listed = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            names.extend(listed.iter().filter_map(Value::as_str));
            for value in schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")) {
                names.push(type_name(value));
            }
            names.extend((schema["nullable"] == true).then_some("null"));
        }
        Self(names.into_iter().map(str::to_ascii_lowercase).collect())
    }

    fn allows(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|own| own == name || (own == "number" && name == "integer"))
    }

    /// Whether a value that starts with `text` is a string, however it goes on.
    pub(super) fn is_surely_string(&self, text: &str) -> bool {
        let text = text.trim();
        let may_be = |name, fits: bool| fits && self.allows(name);
        self.allows("string")
            && !text.is_empty()
            && !may_be("null", "null".starts_with(text))
            && !may_be("boolean", "true".starts_with(text) || "false".starts_with(text))
            && !may_be("integer", text.bytes().all(|byte| b"0123456789+-.eE".contains(&byte)))
            && !may_be("object", text.starts_with('{'))
            && !may_be("array", text.starts_with('['))
    }

    /// The JSON for a whole value. One that fits no allowed type becomes a string, for the tool to judge.
    pub(super) fn json(&self, text: &str) -> String {
        let takes_string = self.allows("string");
        let literal = match text.trim() {
            "True" if !takes_string => "true",
            "False" if !takes_string => "false",
            "None" if !takes_string => "null",
            other => other,
        };
        match serde_json::from_str::<Value>(literal) {
            // The model's own spelling is kept, since a long number would not survive a round trip.
            Ok(value) if !takes_string || (!value.is_string() && self.allows(type_name(&value))) => literal.into(),
            _ => Value::from(text).to_string(),
        }
    }
}

/// `schemas` and all that they refer to or combine.
fn alternatives<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let mut next = 0;
    while next < schemas.len().min(MAX_ALTERNATIVES) {
        let schema = schemas[next];
        schemas.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|&key| schema[key].as_array()).flatten());
        next += 1;
    }
    schemas
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
