//! A schema as alternatives, each a list of keywords that hold together. This is what a call's raw values need to know.

use std::ops::{BitAnd, BitOr};

use llguidance::derivre::Regex;
use serde_json::Value;

use super::Schema;
use crate::grammar::regex::{self, Texts};

/// Bounds the work on one schema, whose alternatives multiply.
const MAX_STEPS: usize = 100_000;

/// A set of JSON's types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::grammar) struct Kinds(u8);

impl Kinds {
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// A number that is written with a point or an exponent.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(12);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.is_f64() => Self::NUMBER,
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl FromIterator<Self> for Kinds {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        all.into_iter().fold(Self::default(), Self::bitor)
    }
}

/// The values that fit all of some schemas, whose references and alternatives have been followed.
#[derive(Clone, Default)]
pub(in crate::grammar) struct Branch<'a>(Vec<&'a Value>);

impl Schema {
    /// The alternatives of a value that fits all of `parts`. If they are too many, one that allows anything.
    pub fn branches<'a>(&'a self, parts: &[&'a Value]) -> Vec<Branch<'a>> {
        let (mut open, mut found, mut steps) = (vec![(Branch::default(), parts.to_vec())], Vec::new(), 0);
        while let Some((mut branch, mut unread)) = open.pop() {
            steps += 1;
            match unread.pop() {
                _ if steps > MAX_STEPS => {
                    self.is_too_complex.set(true);
                    return vec![Branch::default()];
                }
                None => found.extend(branch.kinds().meets(Kinds::ALL).then_some(branch)),
                Some(Value::Bool(false)) => {}
                Some(schema) if branch.0.iter().any(|&seen| std::ptr::eq(seen, schema)) => open.push((branch, unread)),
                Some(schema) => {
                    branch.0.push(schema);
                    unread.extend(schema["allOf"].as_array().into_iter().flatten().rev());
                    unread.extend(self.referred(&schema["$ref"]).map(|(_, target)| target));
                    match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                        None => open.push((branch, unread)),
                        Some(options) => {
                            steps += options.len() * (branch.0.len() + unread.len()) / 16;
                            let each = |option| (branch.clone(), [&unread[..], &[option]].concat());
                            open.extend(options.iter().rev().take_while(|_| steps <= MAX_STEPS).map(each));
                            open.extend((steps > MAX_STEPS).then(Default::default));
                        }
                    }
                }
            }
        }
        found
    }
}

impl<'a> Branch<'a> {
    /// Every value that this keyword has here.
    pub fn each(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |&schema| schema.get(keyword))
    }

    pub fn has_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.each(keyword).next().is_some())
    }

    pub fn kinds(&self) -> Kinds {
        let named = |names: &Value| strings(names).filter_map(Kinds::named).collect::<Kinds>();
        let listed = self.listed().map(|values| values.into_iter().map(Kinds::of).collect());
        // A listed 1.0 is an integer, and a listed 1 a number.
        self.each("type").map(named).chain(listed).fold(Kinds::ALL, Kinds::bitand)
    }

    /// The only values that it allows, if it lists them.
    pub fn listed(&self) -> Option<Vec<&'a Value>> {
        let mut lists = self.each("enum").filter_map(Value::as_array);
        let mut values = Vec::from_iter(lists.next()?);
        lists.for_each(|list| values.retain(|value| list.iter().any(|other| same(value, other))));
        Some(values)
    }

    /// The kinds of which it allows every value.
    pub fn unlimited(&self) -> Kinds {
        let limits: [(Kinds, &[&str]); 5] = [
            (Kinds::ALL, &["enum"]),
            (Kinds::NUMBER, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
            (Kinds::STRING, &["minLength", "maxLength", "pattern"]),
            (Kinds::ARRAY, &["minItems", "maxItems", "items", "prefixItems"]),
            (Kinds::OBJECT, &["minProperties", "maxProperties", "required", "properties", "patternProperties"]),
        ];
        let limited = limits.into_iter().filter(|(_, keywords)| self.has_any(keywords)).map(|(kinds, _)| kinds);
        let closed = self.each("additionalProperties").any(|rest| !super::allows_all(rest)).then_some(Kinds::OBJECT);
        self.kinds().without(limited.chain(closed).collect())
    }

    /// The least and the most of `Length`, `Items` or `Properties`.
    pub fn bounds(&self, counted: &str) -> (u64, Option<u64>) {
        let [least, most] = ["min", "max"].map(|end| format!("{end}{counted}"));
        let least = self.each(&least).filter_map(Value::as_u64).max();
        (least.unwrap_or(0), self.each(&most).filter_map(Value::as_u64).min())
    }

    /// The strings that it allows, or `None` if its lengths contradict each other.
    pub fn strings(&self) -> Option<Texts> {
        let (least, most) = self.bounds("Length");
        let length = format!("(?s:.){{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default());
        let patterns = self.each("pattern").filter_map(Value::as_str).map(|pattern| body(pattern).into());
        let listed = self.listed().map(|values| regex::one_of(values.into_iter().filter_map(Value::as_str)));
        let all = [length].into_iter().chain(patterns).chain(listed).collect();
        (self.kinds().meets(Kinds::STRING) && most.is_none_or(|most| least <= most))
            .then_some(Texts { all, none: Vec::new() })
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.each("required").flat_map(strings)
    }

    /// The keys that it names, some perhaps twice.
    pub fn declared(&self) -> impl Iterator<Item = &'a str> {
        let properties = self.each("properties").filter_map(Value::as_object).flat_map(|all| all.keys());
        properties.map(String::as_str).chain(self.required())
    }

    /// Whether it invites keys that it does not name. A list of properties with no word on others does not.
    pub fn is_open(&self) -> bool {
        self.each("additionalProperties").any(|rest| *rest != false)
            || self.has_any(&["patternProperties"])
            || !self.has_any(&["properties"])
            || self.bounds("Properties").0 > self.declared().count() as u64
    }

    /// The expressions that whole keys match to fall under `patternProperties`.
    pub fn key_patterns(&self) -> impl Iterator<Item = &'a str> {
        self.each("patternProperties").filter_map(Value::as_object).flat_map(|all| all.keys()).map(|key| body(key))
    }

    /// What the value of `key` must fit.
    pub fn property(&self, key: &str) -> Vec<&'a Value> {
        self.value_of(Some(key), |pattern| Regex::new(pattern).is_ok_and(|mut regex| regex.is_match(key)))
    }

    /// What the value of a key must fit, given its name if it is declared, and which patterns it `matches`.
    pub fn value_of(&self, key: Option<&str>, matches: impl Fn(&str) -> bool) -> Vec<&'a Value> {
        let mut parts = Vec::new();
        for &schema in &self.0 {
            let before = parts.len();
            parts.extend(key.and_then(|key| schema["properties"].get(key)));
            let patterned = schema["patternProperties"].as_object().into_iter().flatten();
            parts.extend(patterned.filter(|(pattern, _)| matches(body(pattern))).map(|(_, value)| value));
            parts.extend(schema.get("additionalProperties").filter(|_| parts.len() == before));
        }
        parts
    }
}

/// Equality as JSON Schema has it, for which 1 is 1.0.
pub(super) fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// A pattern that has been read, without the anchors at its ends.
fn body(pattern: &str) -> &str {
    &pattern[1..pattern.len() - 1]
}
