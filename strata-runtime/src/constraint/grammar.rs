//! Writes the grammar of a constrained answer in llguidance's Lark syntax: JSON that fits a schema, tool calls, or either.
//!
//! In a call the model writes strings raw and all other values as JSON. Parameters come in the schema's order.

use serde_json::{Value, json};
use strata_model::Tool;

use crate::{Error, Result};

/// The most text that a grammar may come to.
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// The most subschemas and required names in a request's schemas together. Compiling takes their square in time.
const MAX_SCHEMA_PARTS: usize = 5000;
/// The most references and alternatives that are followed for one value. They may form cycles.
const MAX_ALTERNATIVES: usize = 256;
const VALUE_END: &str = "\n</parameter>\n";

/// The calls that an answer may consist of.
pub(crate) struct Calls<'a> {
    pub tools: Vec<&'a Tool>,
    /// The tokens around each call.
    pub markers: (u32, u32),
}

/// At least one of `schema` and `calls` is given.
pub(super) fn lark(schema: Option<&Value>, calls: Option<&Calls>, after_thinking: bool) -> Result<String> {
    let tools = calls.iter().flat_map(|calls| &calls.tools);
    check_size(schema.into_iter().chain(tools.map(|tool| &tool.parameters)).collect())?;
    let mut rules = Rules::default();
    let mut answers = Vec::new();
    if let Some(schema) = schema {
        // Unlimited white space would let a model that is held to a schema stall for ever.
        answers.push(rules.json(schema.clone(), json!({ "whitespace_pattern": r"[\x20\x0A\x09]{1,40}" }))?);
    }
    if let Some(Calls { tools, markers: (open, close) }) = calls {
        let functions = tools.iter().map(|tool| rules.function(tool)).collect::<Result<Vec<_>>>()?.join(" | ");
        let call = rules.add("", &format!(r#"<[{open}]> "\n<function=" ({functions}) "</function>\n" <[{close}]>"#))?;
        answers.push(format!(r#"{call} ("\n" {call})*"#));
    }
    let gap = if after_thinking { r"/\n{1,2}/?" } else { "" };
    Ok(format!("start: {gap} ({})\n{}", answers.join(" | "), rules.text))
}

fn check_size(mut open: Vec<&Value>) -> Result<()> {
    let mut count = 0;
    while let Some(value) = open.pop() {
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(|object| object.values()));
        let listed = |key| value[key].as_array().map_or(0, Vec::len);
        count += usize::from(value.is_object() || value.is_boolean()) + listed("required") + listed("enum");
        if count > MAX_SCHEMA_PARTS {
            return Err(Error::Schema(format!("it has more than {MAX_SCHEMA_PARTS} parts")));
        }
    }
    Ok(())
}

#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
}

impl Rules {
    /// Adds a rule and returns its name.
    fn add(&mut self, attributes: &str, body: &str) -> Result<String> {
        self.count += 1;
        self.text += &format!("rule{}{attributes}: {body}\n", self.count);
        if self.text.len() > MAX_GRAMMAR_BYTES {
            return Err(Error::Schema(format!("it comes to more than {MAX_GRAMMAR_BYTES} bytes of grammar")));
        }
        Ok(format!("rule{}", self.count))
    }

    fn json(&mut self, schema: Value, mut options: Value) -> Result<String> {
        let mut schema = match schema {
            Value::Object(schema) => schema,
            Value::Bool(true) => Default::default(),
            _ => return Err(Error::Schema("a schema must be a JSON object".into())),
        };
        options["coerce_one_of"] = true.into();
        schema.insert("x-guidance".into(), options);
        self.add("", &format!("%json {}", Value::Object(schema)))
    }

    fn function(&mut self, tool: &Tool) -> Result<String> {
        let root = &tool.parameters;
        let schema = referred(root, root).unwrap_or(root);
        let mut body = literal(&format!("{}>\n", tool.name));
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|listed| listed == key));
            let (opening, value) = (literal(&format!("<parameter={key}>\n")), self.value(root, property)?);
            body += &format!(" ({opening} {value}){}", if required { "" } else { "?" });
        }
        self.add("", &body)
    }

    /// A parameter's value and its closing tag.
    fn value(&mut self, root: &Value, schema: &Value) -> Result<String> {
        let (mut texts, mut others) = (Vec::new(), Vec::new());
        for schema in alternatives(root, schema)? {
            let listed = schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref));
            if let Some(values) = listed {
                texts.extend(values.iter().map(|value| literal(&value.as_str().map_or(value.to_string(), Into::into))));
            } else if schema["type"] == "string" || !["type", "properties", "items", "allOf"].iter().any(has(&schema)) {
                texts.push(string(&schema));
            } else {
                others.push(schema);
            }
        }
        let end = literal(VALUE_END);
        let mut choices = Vec::new();
        if !texts.is_empty() {
            choices.push(self.add("[lazy]", &format!("({}) {end}", texts.join(" | ")))?);
        }
        // Free text covers every other value.
        if !others.is_empty() && !texts.contains(&string(&Value::Null)) {
            let mut schema = json!({ "anyOf": others });
            for key in ["$defs", "definitions"].iter().filter(|key| has(root)(key)) {
                schema[key] = root[key].clone();
            }
            // Lenient, since one keyword that cannot be enforced, in any tool, would otherwise forbid calling them all.
            let options = json!({
                "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": true,
            });
            choices.push(format!("{} {end}", self.json(schema, options)?));
        }
        if choices.is_empty() {
            return Err(Error::Schema("a parameter allows no value".into()));
        }
        Ok(format!("({})", choices.join(" | ")))
    }
}

fn has(schema: &Value) -> impl Fn(&&str) -> bool {
    |key| schema.get(key).is_some()
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A raw string within the schema's lengths and pattern.
fn string(schema: &Value) -> String {
    let [least, most] = ["minLength", "maxLength"].map(|key| schema[key].as_u64());
    let length = format!("/(?s:.){{{},{}}}/", least.unwrap_or(0), most.map_or(String::new(), |most| most.to_string()));
    let Some(pattern) = schema["pattern"].as_str() else { return length };
    let (before, pattern) = pattern.strip_prefix('^').map_or((".*", pattern), |rest| ("", rest));
    let (after, pattern) = pattern.strip_suffix('$').map_or((".*", pattern), |rest| ("", rest));
    format!("({length} & /{before}(?:{}){after}/)", llguidance::regex_to_lark(pattern, "dw"))
}

fn referred<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// Splits a schema into alternatives that each have one type at most.
fn alternatives(root: &Value, schema: &Value) -> Result<Vec<Value>> {
    let (mut open, mut found) = (vec![schema], Vec::new());
    for _ in 0..MAX_ALTERNATIVES {
        let Some(schema) = open.pop() else { return Ok(found) };
        let sole = schema["allOf"].as_array().filter(|parts| parts.len() == 1);
        if let Some(target) = referred(root, schema) {
            open.push(target);
        } else if let Some(parts) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(sole) {
            open.extend(parts);
        } else if let Some(types) = schema["type"].as_array() {
            found.extend(types.iter().map(|name| {
                let mut single = schema.clone();
                single["type"] = name.clone();
                single
            }));
        } else {
            found.push(schema.clone());
        }
    }
    Err(Error::Schema(format!("a parameter has more than {MAX_ALTERNATIVES} alternatives, or refers to itself")))
}
