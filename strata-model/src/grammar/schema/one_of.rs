//! Restates `oneOf` as `anyOf`, which is all that a grammar can say. That is sound once no value fits two branches.

use serde_json::{Value, json};

use super::branch::same;
use super::{Branch, Kinds, Schema, without};
use crate::grammar::{GrammarError, Result};

/// How far into objects and arrays a difference between two branches is sought.
const MAX_DEPTH: usize = 4;
/// The most work for one schema, in comparisons of two listed values. It takes a few seconds.
const MAX_COMPARING: usize = 30_000_000;

impl Schema {
    /// The same schema with no `oneOf`, or an error if some value could fit two of its branches.
    pub fn without_one_of(self) -> Result<Self> {
        let (mut root, mut definitions) = (self.root.clone(), self.definitions.clone());
        definitions.iter_mut().chain([&mut root]).try_for_each(|schema| self.restate(schema))?;
        Ok(Self { root, definitions, ..self })
    }

    fn restate(&self, schema: &mut Value) -> Result<()> {
        let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(all)) => {
                    all.iter_mut().try_for_each(|inner| self.restate(inner))?;
                }
                ("properties" | "patternProperties", Value::Object(all)) => {
                    all.values_mut().try_for_each(|inner| self.restate(inner))?;
                }
                ("items" | "additionalProperties", inner) => self.restate(inner)?,
                _ => {}
            }
        }
        for at in 0..schema["allOf"].as_array().map_or(0, Vec::len) {
            if schema["allOf"][at]["oneOf"].is_array() {
                // What stands beside the `oneOf` is left in `schema`, and holds for each of its branches.
                let part = std::mem::replace(&mut schema["allOf"][at], true.into());
                let options = part["oneOf"].as_array().map_or(&[][..], Vec::as_slice);
                schema["allOf"][at] = json!({ "anyOf": self.exclusive(schema, options)? });
            }
        }
        Ok(())
    }

    /// `options`, each narrowed until it shares no value with any other.
    fn exclusive(&self, context: &Value, options: &[Value]) -> Result<Vec<Value>> {
        let whole: Vec<_> = options.iter().map(|option| self.branches(&[context, option])).collect();
        let narrow = |(index, option): (usize, &Value)| {
            let mut option = option.clone();
            let mut is_narrowed = false;
            for (_, other) in whole.iter().enumerate().filter(|&(other, _)| other != index) {
                if self.are_disjoint(&whole[index], other, 0)
                    || (is_narrowed && self.are_disjoint(&self.branches(&[context, &option]), other, 0))
                {
                    continue;
                }
                let is_cure = |narrowed: &Value| {
                    let branches = self.branches(&[context, narrowed]);
                    !branches.is_empty() && self.are_disjoint(&branches, other, 0)
                };
                let narrowed = cures(&whole[index], other).into_iter().map(|cure| json!({ "allOf": [option, cure] }));
                (option, is_narrowed) = (Vec::from_iter(narrowed).into_iter().find(is_cure)?, true);
            }
            Some(option)
        };
        options.iter().enumerate().map(narrow).collect::<Option<_>>().ok_or_else(|| match self.is_too_complex.get() {
            true => GrammarError::TooLarge,
            false => GrammarError::Overlap,
        })
    }

    fn can_afford(&self, work: usize) -> bool {
        self.comparing.set(self.comparing.get() + work);
        self.is_too_complex.set(self.is_too_complex.get() || self.comparing.get() > MAX_COMPARING);
        !self.is_too_complex.get()
    }

    /// Whether it is certain that no value fits both.
    fn are_disjoint(&self, left: &[Branch], right: &[Branch], depth: usize) -> bool {
        left.iter().all(|a| right.iter().all(|b| depth <= MAX_DEPTH && self.differ(a, b, depth)))
    }

    fn differ(&self, a: &Branch, b: &Branch, depth: usize) -> bool {
        if let (Some(left), Some(right)) = (a.listed(), b.listed()) {
            return self.can_afford(left.len() * right.len())
                && !left.iter().any(|value| right.iter().any(|other| same(value, other)));
        }
        let inner = |a: &[&Value], b: &[&Value]| {
            self.can_afford(20) && self.are_disjoint(&self.branches(a), &self.branches(b), depth + 1)
        };
        let counts = |counted| {
            let below = |a: &Branch, b: &Branch| a.bounds(counted).1.is_some_and(|most| most < b.bounds(counted).0);
            below(a, b) || below(b, a)
        };
        let strings = || {
            a.strings().zip(b.strings()).is_none_or(|(mut both, other)| {
                both.all.extend(other.all);
                self.can_afford(1000) && both.is_empty()
            })
        };
        let arrays = || {
            let is_filled = a.bounds("Items").0.max(b.bounds("Items").0) > 0;
            counts("Items") || (is_filled && inner(&first_item(a), &first_item(b)))
        };
        let objects = || {
            counts("Properties")
                || a.required().chain(b.required()).any(|key| inner(&a.property(key), &b.property(key)))
        };
        let shared = a.kinds() & b.kinds();
        self.can_afford(20)
            && !shared.meets(Kinds::NULL | Kinds::BOOLEAN)
            && (!shared.meets(Kinds::NUMBER) || lies_below(a, b) || lies_below(b, a))
            && (!shared.meets(Kinds::STRING) || strings())
            && (!shared.meets(Kinds::ARRAY) || arrays())
            && (!shared.meets(Kinds::OBJECT) || objects())
    }
}

/// What might keep the values of `own` out of `other`: lacking a key that only `other` requires, or not being empty.
fn cures(own: &[Branch], other: &[Branch]) -> Vec<Value> {
    let is_needed = |key: &&str| own.iter().any(|branch| branch.required().any(|needed| needed == *key));
    let mut keys: Vec<_> = other.iter().flat_map(Branch::required).filter(|key| !is_needed(key)).collect();
    // Forbidding a key that `own` does not name costs least.
    keys.sort_by_key(|key| own.iter().flat_map(Branch::declared).any(|named| named == *key));
    let lacking = keys.into_iter().take(8).map(|key| json!({ "type": ["object"], "allOf": [without(key)] }));
    let is_list = |branch: &Branch| branch.has_any(&["items"]) && other.iter().all(|other| other.has_any(&["items"]));
    lacking.chain(own.iter().all(is_list).then(|| json!({ "minItems": 1 }))).collect()
}

fn first_item<'a>(array: &Branch<'a>) -> Vec<&'a Value> {
    match array.has_any(&["prefixItems"]) {
        true => array.each("prefixItems").filter_map(|items| items.get(0)).collect(),
        false => array.each("items").collect(),
    }
}

/// Whether every number of `a` is less than every number of `b`.
fn lies_below(a: &Branch, b: &Branch) -> bool {
    let ends = |branch: &Branch, closed, open, outermost: fn(f64, f64) -> f64| {
        let listed = branch.listed().and_then(|all| all.into_iter().filter_map(Value::as_f64).reduce(outermost));
        let closed = branch.each(closed).filter_map(Value::as_f64).chain(listed).map(|end| (end, false));
        Vec::from_iter(closed.chain(branch.each(open).filter_map(Value::as_f64).map(|end| (end, true))))
    };
    let (tops, bottoms) =
        (ends(a, "maximum", "exclusiveMaximum", f64::max), ends(b, "minimum", "exclusiveMinimum", f64::min));
    tops.iter().any(|top| bottoms.iter().any(|bottom| top.0 < bottom.0 || (top.0 == bottom.0 && (top.1 || bottom.1))))
}
