//! Reads a JSON Schema once, into the few keywords that llguidance enforces. Grammars and the parser see only those.
//!
//! What merely describes a value is left out, what forbids something is restated where it can be, and every reference
//! is made to point into one list.

mod branch;
mod one_of;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};

pub(super) use branch::{Branch, Kinds};
use serde_json::{Map, Value, json};

use super::regex;

const REFERENCE: &str = "#/$defs/";
/// No reply comes near a greater length or count, and llguidance refuses some of them.
const UNREACHABLE: f64 = 1e7;
/// llguidance counts in 64 bits, so wider bounds, such as those of a whole `double`, are narrowed to this.
const WIDEST: f64 = 9e18;
/// Each dependency doubles the branches of its object.
const MAX_DEPENDENCIES: usize = 6;
/// Each key of an object is tried against each of its patterns.
const MAX_KEY_PATTERNS: usize = 16;

pub(super) struct Schema {
    pub root: Value,
    definitions: Vec<Value>,
    /// Its subschemas, required names and enum values.
    pub parts: usize,
    /// The first keyword that was left out although it forbids something.
    pub unenforced: Option<String>,
    /// Set once a question about it has been given up as too much work.
    pub is_too_complex: Cell<bool>,
    /// The work spent on telling the branches of each `oneOf` apart.
    comparing: Cell<usize>,
}

impl Schema {
    pub fn read(document: &Value) -> Self {
        let mut reader = Reader { document, numbers: HashMap::new(), targets: Vec::new(), parts: 0, unenforced: None };
        let (root, mut definitions) = (reader.schema(document), Vec::new());
        while let Some(&(target, subject)) = reader.targets.get(definitions.len()) {
            definitions.push(match subject {
                Subject::Value => reader.schema(target),
                Subject::Keys => {
                    let objects = reader.property_names(target);
                    if objects.is_none() {
                        reader.unenforced.get_or_insert("propertyNames".into());
                    }
                    objects.flatten().unwrap_or(true.into())
                }
            });
        }
        let Reader { parts, unenforced, .. } = reader;
        Self { root, definitions, parts, unenforced, is_too_complex: false.into(), comparing: 0.into() }
    }

    /// A document for llguidance: the values that fit all of `parts`, with the definitions that they reach.
    pub fn standalone(&self, parts: Vec<Value>, options: Value) -> Value {
        let mut document = json!({ "allOf": parts, "x-guidance": options });
        let (mut open, mut reached) = (vec![&document], BTreeMap::new());
        while let Some(value) = open.pop() {
            open.extend(value.as_array().into_iter().flatten());
            open.extend(value.as_object().into_iter().flat_map(Map::values));
            if let Some((number, target)) = self.referred(&value["$ref"]) {
                open.extend(reached.insert(number, target).is_none().then_some(target));
            }
        }
        let definitions = reached.into_iter().map(|(number, target)| (number.to_string(), target.clone())).collect();
        document["$defs"] = Value::Object(definitions);
        document
    }

    fn referred(&self, reference: &Value) -> Option<(usize, &Value)> {
        let number = reference.as_str()?.strip_prefix(REFERENCE)?.parse().ok()?;
        Some((number, self.definitions.get(number)?))
    }
}

/// What a schema that is referred to describes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Value,
    Keys,
}

struct Reader<'a> {
    document: &'a Value,
    /// Each reference's place in `targets`.
    numbers: HashMap<(&'a str, Subject), Option<usize>>,
    targets: Vec<(&'a Value, Subject)>,
    parts: usize,
    unenforced: Option<String>,
}

impl<'a> Reader<'a> {
    fn schema(&mut self, schema: &'a Value) -> Value {
        self.parts += 1;
        let Some(keywords) = schema.as_object() else {
            if !schema.is_boolean() {
                self.unenforced.get_or_insert("schema".into());
            }
            return (*schema != false).into();
        };
        // llguidance reads keywords that stand apart as separate schemas, so those that combine others come last.
        let (mut plain, mut combined) = (Map::new(), Vec::new());
        // Typed clients write null for a keyword that they do not use.
        for (keyword, value) in keywords.iter().filter(|(keyword, value)| !value.is_null() || *keyword == "const") {
            if self.keyword(schema, keyword, value, &mut plain, &mut combined).is_none() && applies(schema, keyword) {
                self.unenforced.get_or_insert(keyword.clone());
            }
        }
        if !combined.is_empty() {
            plain.insert("allOf".into(), combined.into());
        }
        plain.into()
    }

    /// Restates a keyword of `schema` in `plain` or `combined`. `None` if that is not possible.
    fn keyword(
        &mut self,
        schema: &'a Value,
        keyword: &str,
        value: &'a Value,
        plain: &mut Map<String, Value>,
        combined: &mut Vec<Value>,
    ) -> Option<()> {
        let has = |other: &str| !schema[other].is_null();
        let mut keep = |keyword: &str, value: Value| drop(plain.insert(keyword.into(), value));
        match keyword {
            "type" => {
                let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
                let names: Option<Vec<_>> = names.map(|name| Some(name.as_str()?.to_ascii_lowercase())).collect();
                keep(keyword, names.filter(|names| names.iter().all(|name| Kinds::named(name).is_some()))?.into());
            }
            "nullable" if has("type") => keep(keyword, value.clone()),
            "const" => combined.push(json!({ "enum": [value] })),
            "enum" => {
                self.parts += value.as_array()?.len();
                combined.push(json!({ "enum": value }));
            }
            "allOf" => combined.extend(self.list(value)?),
            "anyOf" | "oneOf" => combined.push(json!({ keyword: self.list(value)? })),
            "$ref" => combined.push(self.refer(value.as_str()?, Subject::Value)?),
            "not" => match (self.schema(value), value["required"].as_array().map(Vec::as_slice)) {
                (Value::Bool(false), _) => {}
                (inner, _) if allows_all(&inner) => combined.push(false.into()),
                (Value::Object(inner), Some([key])) if inner.len() == 1 => combined.push(without(key.as_str()?)),
                _ => return None,
            },

            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0)?;
                if if keyword.starts_with("min") { count > 0.0 } else { count < UNREACHABLE } {
                    keep(keyword, (count as u64).into());
                }
            }
            // Draft 4 marks a bound as exclusive with a flag.
            "exclusiveMinimum" if *value == true => keep(keyword, bound(&schema["minimum"], -1.0)?),
            "exclusiveMaximum" if *value == true => keep(keyword, bound(&schema["maximum"], 1.0)?),
            "exclusiveMinimum" | "exclusiveMaximum" if *value == false => {}
            "minimum" | "exclusiveMinimum" => keep(keyword, bound(value, -1.0)?),
            "maximum" | "exclusiveMaximum" => keep(keyword, bound(value, 1.0)?),
            "multipleOf" => keep(keyword, value.as_number()?.clone().into()),
            "pattern" => {
                // A tool is still held to the rest of a pattern that looks around.
                let (pattern, whole) = (value.as_str()?, anchored(value.as_str()?));
                keep(keyword, whole.clone().or_else(|| anchored(&regex::without_lookarounds(pattern)))?.into());
                whole?;
            }
            "format" => {
                let strings = value.as_str().and_then(regex::format);
                combined.extend(strings.map(|strings| json!({ "pattern": format!("^(?:{strings})$") })));
            }

            "prefixItems" => keep(keyword, self.list(value)?.into()),
            "items" if value.is_array() => keep("prefixItems", self.list(value)?.into()),
            "items" => keep(keyword, self.schema(value)),
            "additionalItems" if schema["items"].is_array() => keep("items", self.schema(value)),
            "uniqueItems" if *value == true && !matches!(schema["maxItems"].as_u64(), Some(0 | 1)) => return None,
            "contains" if schema["minContains"] != 0 || has("maxContains") => return None,

            "required" if !value.is_boolean() => {
                self.parts += value.as_array().filter(|keys| keys.iter().all(Value::is_string))?.len();
                keep(keyword, value.clone());
            }
            // PHP and Lua write an empty object as a list.
            "properties" if *value == json!([]) => keep(keyword, json!({})),
            "properties" => {
                keep(keyword, value.as_object()?.iter().map(|(key, value)| (key, self.schema(value))).collect());
            }
            "patternProperties" => {
                let each = |(pattern, value): (&String, _)| Some((anchored(pattern)?, self.schema(value)));
                let patterns = value.as_object().filter(|all| all.len() <= MAX_KEY_PATTERNS)?;
                keep(keyword, patterns.iter().map(each).collect::<Option<Value>>()?);
            }
            "additionalProperties" => keep(keyword, self.schema(value)),
            "propertyNames" => combined.extend(self.property_names(value)?),
            "dependentRequired" | "dependentSchemas" | "dependencies" => {
                for (key, needed) in value.as_object().filter(|all| all.len() <= MAX_DEPENDENCIES)? {
                    let needed = if needed.is_array() { json!({ "required": needed }) } else { self.schema(needed) };
                    combined.push(json!({ "anyOf": [without(key), needed] }));
                }
            }
            "unevaluatedProperties" | "unevaluatedItems" => {
                let rest = if keyword == "unevaluatedItems" { "items" } else { "additionalProperties" };
                let value = self.schema(value);
                match ["allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"].into_iter().any(has) {
                    _ if allows_all(&value) || has(rest) => {}
                    false => keep(rest, value),
                    true => return None,
                }
            }

            "if" if ["then", "else"].iter().any(|arm| has(arm) && !allows_all(&schema[arm])) => {
                return None;
            }
            "$dynamicRef" | "$recursiveRef" => return None,
            _ => {}
        }
        Some(())
    }

    fn list(&mut self, schemas: &'a Value) -> Option<Vec<Value>> {
        Some(schemas.as_array()?.iter().map(|schema| self.schema(schema)).collect())
    }

    /// The objects whose keys all fit `names`, or nothing if any key does.
    fn property_names(&mut self, names: &'a Value) -> Option<Option<Value>> {
        // pydantic refers to the enum of a dictionary's keys.
        if let Some(reference) = names["$ref"].as_str().filter(|_| names.as_object().is_some_and(|all| all.len() == 1))
        {
            return self.refer(reference, Subject::Keys).map(Some);
        }
        let has_format = names["format"].as_str().and_then(regex::format).is_some();
        let names = self.schema(names);
        let rules = names.as_object().into_iter().flat_map(Map::keys).filter(|keyword| *keyword != "type");
        let rules = Vec::from_iter(rules.map(String::as_str));
        let pattern = |pattern: &Value| ("patternProperties", vec![pattern.clone()]);
        let (keyword, keys) = match (&rules[..], names["allOf"].as_array().map(Vec::as_slice)) {
            ([], _) if names == false => ("properties", Vec::new()),
            ([], _) => return Some(None),
            (["pattern"], _) => pattern(&names["pattern"]),
            // zod spells a format out in a pattern beside it.
            (["pattern", "allOf"] | ["allOf", "pattern"], Some([_])) if has_format => pattern(&names["pattern"]),
            (["allOf"], Some([format])) if has_format => pattern(&format["pattern"]),
            (["allOf"], Some([listed])) => ("properties", listed["enum"].as_array()?.clone()),
            _ if rules.iter().all(|rule| rule.ends_with("Length")) => {
                let least = names["minLength"].as_u64().unwrap_or(0);
                let most = names.get("maxLength").map(Value::to_string).unwrap_or_default();
                pattern(&anchored(&format!("^(?s:.){{{least},{most}}}$"))?.into())
            }
            _ => return None,
        };
        let keys: Value = keys.iter().filter_map(Value::as_str).map(|key| (key, true)).collect();
        Some(Some(json!({ keyword: keys, "additionalProperties": false })))
    }

    fn refer(&mut self, reference: &'a str, subject: Subject) -> Option<Value> {
        let number = self.numbers.entry((reference, subject)).or_insert_with(|| {
            self.targets.push((resolve(self.document, reference)?, subject));
            Some(self.targets.len() - 1)
        });
        number.map(|number| json!({ "$ref": format!("{REFERENCE}{number}") }))
    }
}

/// A bound that llguidance can follow. `side` is 1 for an upper one, and -1 for a lower.
fn bound(value: &Value, side: f64) -> Option<Value> {
    Some(if value.as_f64()? * side > WIDEST { (WIDEST * side).into() } else { value.clone() })
}

/// A pattern that finds the same texts, and is anchored at its two ends only.
fn anchored(pattern: &str) -> Option<String> {
    Some(format!("^{}$", regex::search(pattern)?))
}

/// The objects that lack `key`.
fn without(key: &str) -> Value {
    json!({ "properties": { key: false } })
}

fn allows_all(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

/// False if `keyword` concerns only values of another type than that of `schema`.
fn applies(schema: &Value, keyword: &str) -> bool {
    let concerned = match keyword {
        "pattern" => "string",
        "uniqueItems" | "contains" | "unevaluatedItems" => "array",
        "propertyNames" | "patternProperties" | "unevaluatedProperties" => "object",
        _ => return true,
    };
    schema["type"].as_str().is_none_or(|name| name == concerned)
}

/// The part of `document` that a reference names: by a JSON pointer, an `$id` or an anchor. Nothing is fetched.
fn resolve<'a>(document: &'a Value, reference: &str) -> Option<&'a Value> {
    let (id, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
    let base = if id.is_empty() { document } else { find(document, &|schema| schema["$id"] == id)? };
    base.pointer(&fragment)
        .or_else(|| find(base, &|schema| schema["$anchor"] == *fragment || schema["$id"] == reference))
}

fn find<'a>(value: &'a Value, is_wanted: &dyn Fn(&Value) -> bool) -> Option<&'a Value> {
    let mut inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    Some(value).filter(|value| is_wanted(value)).or_else(|| inner.find_map(|value| find(value, is_wanted)))
}
