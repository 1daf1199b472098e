//! Writes the grammar of a call: a declared name, then its parameters in any order, each once.
//!
//! Values that are JSON are left to llguidance. Its lexer is greedy and never backs up, so a raw string is one
//! terminal together with its closing tag, and ends as soon as it could be taken for JSON.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Value, json};

use super::{
    Callable, FUNCTION, FUNCTION_END, MAX_GAP, MAX_TRACKED_KEYS, PARAMETER, PARAMETER_END, Parameters, is_spellable,
};
use crate::Tool;
use crate::grammar::regex::{self, ANY, Texts};
use crate::grammar::schema::{Branch, Kinds};
use crate::grammar::{GrammarError, MAX_BYTES, MAX_PARTS, Result, limits, literal};

/// A value's closing tag on a line of its own, and the first character of the tag that must follow it.
const VALUE_END: &str = "\n</parameter>\n<";
/// A key that the schema does not name. It has no more bytes than the parser takes.
const OTHER_KEY: &str = r"[^<>\s](?:[^<>\n]{0,60}[^<>\s])?";

/// Each key of each shape is looked up in every shape.
const MAX_LOOKUPS: usize = 1 << 20;

// A rule's parameter is 64 bits: one for each tracked key, and then these two counts.
/// The required keys written beyond the tracked ones. Those come in the schema's order.
const ORDERED: &str = "[40:53]";
/// The optional keys written, where the schema limits the number of properties.
const OPTIONAL: &str = "[53:64]";
const MAX_OPTIONAL: u64 = (1 << 11) - 1;
const _: () = assert!(MAX_TRACKED_KEYS <= 40 && MAX_PARTS < 1 << 13);
const ALWAYS: &str = "ge(_, 0)";
const NEVER: &str = "lt(_, 0)";

pub(super) fn write(tools: &[Callable]) -> Result<String> {
    let mut rules = Rules { text: free_text(), ..Rules::default() };
    let (mut strict_parts, mut parts, mut seen) = (0, 0, BTreeSet::new());
    let mut names: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let open = Parameters::of(&Tool { parameters: true.into(), ..Tool::default() });
    // The parser takes the first tool of a name.
    for &Callable { tool, strict } in tools.iter().filter(|callable| seen.insert(&callable.tool.name)) {
        let parameters = Parameters::of(tool);
        let function = if strict {
            strict_parts += parameters.0.parts;
            if strict_parts > MAX_PARTS {
                return Err(GrammarError::TooLarge);
            }
            let parameters = Parameters(parameters.0.without_one_of()?);
            let function = rules.function(&parameters, true);
            if parameters.0.is_too_complex.get() || rules.text.len() > MAX_BYTES {
                return Err(GrammarError::TooLarge);
            }
            function
        } else {
            // No schema may fail a request that did not ask for it to be enforced.
            parts += parameters.0.parts;
            let is_affordable = parts <= MAX_PARTS && rules.text.len() <= MAX_BYTES / 2;
            is_affordable.then(|| rules.function(&parameters, false)).flatten().or_else(|| rules.function(&open, false))
        };
        let function = function.filter(|_| is_spellable(&tool.name));
        let function = function.ok_or_else(|| GrammarError::Uncallable(tool.name.clone()))?;
        names.entry(function).or_default().push(literal(&format!("{}>\n<", tool.name)));
    }
    let functions = names.iter().map(|(function, names)| format!("{} {function}", rules.add('T', &names.join(" | "))));
    let functions = Vec::from_iter(functions).join(" | ");
    Ok(format!("start: \"\\n\"? {} ({functions}) \"\\n\"\n{}", literal(FUNCTION), rules.text))
}

/// The rules `more` and `last`: any text, its closing tag, and the start of a parameter or the end of the function.
///
/// Text between tags is a terminal of its own, since llguidance has the masks of plain repetitions ready. Closing tags
/// that the parser would pass over are text too, but one on a line of its own must be followed by a proper tag.
fn free_text() -> String {
    const SPACE: &str = r"[\t\n\x0C\r\x20]";
    let prefixes = |tag: &str| tag.chars().rev().fold(String::new(), |rest, next| format!("(?:{next}{rest})?"));
    let closed = format!("(?:{PARAMETER_END}{SPACE}{{0,{MAX_GAP}}})");
    let [parameter_end, function_end, parameter] =
        [PARAMETER_END, FUNCTION_END, PARAMETER].map(|tag| &tag[1..tag.len() - 1]);
    let (tidy, stub) = (&VALUE_END[1..], &parameter[..parameter.len() - 1]);
    let tag = format!(
        "{closed}*<{}|{closed}+(?:<{}|<{}|<{parameter}[^=<])?",
        prefixes(parameter_end),
        prefixes(function_end),
        prefixes(stub),
    );
    let terminals = [
        ("RUN", "[^<]+".into()),
        ("MID_LINE", "[^<]*[^<\n]".into()),
        ("TAG", tag),
        ("TIDY", format!("{tidy}{ANY}")),
        ("DOUBLED", format!("{tidy}/p{ANY}")),
        ("MORE", format!("{closed}*{PARAMETER_END}\n{SPACE}{{0,{}}}{PARAMETER}", MAX_GAP - 1)),
        ("LAST", format!("{closed}*{tidy}{}", &FUNCTION_END[1..])),
    ];
    let terminals = terminals.map(|(name, regex): (_, String)| format!("{name}: {}\n", regex::lark(&regex)));
    terminals.concat()
        + "UNTIDY_TAG: TAG & ~TIDY\nSINGLE_MORE: MORE & ~DOUBLED\nSINGLE_LAST: LAST & ~DOUBLED\n\
           text: (RUN | UNTIDY_TAG | MID_LINE TAG)*\n\
           more: text (SINGLE_MORE | MID_LINE MORE)\n\
           last: text (SINGLE_LAST | MID_LINE LAST)\n"
}

/// How a parameter's value is written.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Written {
    Freely,
    /// By this rule, which ends with [`VALUE_END`].
    By(String),
}

#[derive(Default)]
struct Rules {
    text: String,
    /// The name of each body, so that equal ones are compiled once.
    names: HashMap<String, String>,
    /// For each document, whether llguidance compiles it, or why not.
    trials: HashMap<String, std::result::Result<(), String>>,
}

impl Rules {
    /// Adds a rule (`r`) or a terminal (`T`), and returns its name.
    fn add(&mut self, prefix: char, body: &str) -> String {
        let name = format!("{prefix}{}", self.names.len());
        let entry = self.names.entry(format!("{prefix}{body}"));
        entry.or_insert_with(|| (self.text += &format!("{name}: {body}\n"), name).1).clone()
    }

    /// What follows a function's first line and the next `<`, or `None` if nothing fits.
    fn function(&mut self, parameters: &Parameters, strict: bool) -> Option<String> {
        let shapes = parameters.shapes();
        let keys: usize = shapes.iter().map(|shape| 1 + shape.declared().count()).sum();
        if keys * shapes.len() > MAX_LOOKUPS || keys > 2 * MAX_PARTS {
            parameters.0.is_too_complex.set(true);
            return None;
        }
        let options = shapes.iter().filter_map(|shape| self.shape(parameters, &shapes, shape, strict));
        let options = Vec::from_iter(options.collect::<BTreeSet<_>>());
        (!options.is_empty()).then(|| self.add('r', &options.join(" | ")))
    }

    fn shape(&mut self, parameters: &Parameters, shapes: &[Branch], shape: &Branch, strict: bool) -> Option<String> {
        let (needed, mut seen) = (BTreeSet::from_iter(shape.required()), BTreeSet::new());
        let (mut required, mut optional) = (Vec::new(), Vec::new());
        for key in shape.declared().filter(|key| seen.insert(*key)) {
            let value = self.value(parameters, &shape.property(key), parameters.kinds(shapes, key), strict);
            let key_and_value = value.filter(|_| is_spellable(key)).map(|value| (literal(&format!("{key}>\n")), value));
            if needed.contains(key) {
                required.push(key_and_value?);
            } else {
                optional.extend(key_and_value);
            }
        }
        let others = if shape.is_open() { self.other_keys(parameters, shapes, shape, strict) } else { Vec::new() };
        let (least, most) = shape.bounds("Properties");
        let least = least.saturating_sub(required.len() as u64).min(MAX_OPTIONAL);
        let most = most.map_or(Some(MAX_OPTIONAL), |most| most.checked_sub(required.len() as u64))?;
        if least > most || (others.is_empty() && least > optional.len() as u64) {
            return None;
        }
        Some(self.any_order(&required, &optional, &others, least, Some(most).filter(|&most| most < MAX_OPTIONAL)))
    }

    /// The keys that an open shape takes without naming them: those of each pattern, and those of none.
    fn other_keys(
        &mut self,
        parameters: &Parameters,
        shapes: &[Branch],
        shape: &Branch,
        strict: bool,
    ) -> Vec<(String, Written)> {
        let declared = regex::one_of(BTreeSet::from_iter(shapes.iter().flat_map(Branch::declared)));
        let patterns = BTreeSet::from_iter(shape.key_patterns());
        let class = |matched: Option<&str>| {
            let unmatched = patterns.iter().copied().filter(|&pattern| Some(pattern) != matched);
            let all = matched.into_iter().chain([OTHER_KEY]).map(String::from).collect();
            let keys = Texts { all, none: unmatched.chain([&declared[..]]).map(String::from).collect() };
            let parts = shape.value_of(None, |pattern| Some(pattern) == matched);
            // Which other shapes take such a key is not known until it is written.
            let read_as = match shapes.iter().filter(|shape| shape.is_open()).count() {
                1 => parameters.0.branches(&parts).iter().map(Branch::kinds).collect(),
                _ => Kinds::ALL,
            };
            let value = self.value(parameters, &parts, read_as, strict).filter(|_| !keys.is_empty())?;
            Some((format!(r#"{} ">\n""#, keys.lark()), value))
        };
        patterns.iter().copied().map(Some).chain([None]).filter_map(class).collect()
    }

    /// Rules for all of `required` and from `least` to `most` of the other keys.
    fn any_order(
        &mut self,
        required: &[(String, Written)],
        optional: &[(String, Written)],
        others: &[(String, Written)],
        least: u64,
        most: Option<u64>,
    ) -> String {
        let tracked = MAX_TRACKED_KEYS.min(required.len() + optional.len());
        let tracked_required = tracked.min(required.len());
        let (tracked_optional, untracked) = optional.split_at(tracked - tracked_required);
        let all_set = |from, to| if from < to { format!("is_ones([{from}:{to}])") } else { ALWAYS.into() };
        let has_required =
            format!("and({}, eq({ORDERED}, {}))", all_set(0, tracked_required), required.len() - tracked_required);
        let has_room = |uncounted| {
            most.map_or(ALWAYS.into(), |most| format!("lt({OPTIONAL}, {})", most.saturating_sub(uncounted)))
        };
        let has_all =
            if untracked.is_empty() && others.is_empty() { all_set(tracked_required, tracked) } else { NEVER.into() };

        // Keys that no bit tracks differ only in their values, so those with the same value are one terminal.
        let mut grouped: BTreeMap<&Written, Vec<&str>> = BTreeMap::new();
        untracked.iter().chain(others).for_each(|(key, value)| grouped.entry(value).or_default().push(key));
        let mut steps = Vec::new();
        let mut step = |key: &str, value: &Written, is_counted: bool, update: String, condition: String| {
            let (value, next) = match value {
                Written::Freely => ("", "free"),
                Written::By(rule) => (rule.as_str(), "next"),
            };
            let (counted, room) = if is_counted { ("_counted", has_room(0)) } else { ("", ALWAYS.into()) };
            let key = self.add('T', key);
            steps.push(format!("{key} {value} @{next}{counted}::{update} %if and({condition}, {room})"));
        };
        for (index, (key, value)) in required.iter().enumerate() {
            match index.checked_sub(tracked_required) {
                None => step(key, value, false, format!("set_bit({index})"), format!("bit_clear({index})")),
                Some(place) => step(key, value, false, format!("incr({ORDERED})"), format!("eq({ORDERED}, {place})")),
            }
        }
        let is_counted = least > 0 || most.is_some();
        for (bit, (key, value)) in (tracked_required..).zip(tracked_optional) {
            step(key, value, is_counted, format!("set_bit({bit})"), format!("bit_clear({bit})"));
        }
        for (value, keys) in grouped {
            step(&keys.join(" | "), value, is_counted, "_".into(), ALWAYS.into());
        }

        let [parameter, end] = [PARAMETER, FUNCTION_END].map(|tag| literal(&tag[1..]));
        if steps.is_empty() {
            return end;
        }
        // `@` stands for the prefix of this shape's own rules.
        let mut rules = format!("@key::_ : {}\n", steps.join(" | "));
        // A step updates the parameter only once, so a key that counts is counted by the rule after it.
        for (counted, uncounted, update) in [("", 0, "_".into()), ("_counted", 1, format!("incr({OPTIONAL})"))] {
            let may_go_on = format!("or(not({has_required}), and({}, not({has_all})))", has_room(uncounted));
            let may_end = format!("and({has_required}, ge({OPTIONAL}, {}))", least.saturating_sub(uncounted));
            for (name, more, last) in [("next", &parameter[..], &end[..]), ("free", "more", "last")] {
                rules +=
                    &format!("@{name}{counted}::_ : {more} @key::{update} %if {may_go_on} | {last} %if {may_end}\n");
            }
        }
        let prefix = format!("s{}_", self.names.len());
        let prefix = self.names.entry(rules).or_insert_with_key(|rules| {
            self.text += &rules.replace('@', &prefix);
            prefix
        });
        format!("{prefix}next::0x0")
    }

    /// A value that fits all of `parts` when the parser gives it one of the types `read_as`. `None` if there is none.
    fn value(&mut self, parameters: &Parameters, parts: &[&Value], read_as: Kinds, strict: bool) -> Option<Written> {
        let branches = parameters.0.branches(parts);
        let unlimited: Kinds = branches.iter().map(Branch::unlimited).collect();
        if branches.is_empty() || self.text.len() > MAX_BYTES && strict {
            return None;
        }
        if !strict || (unlimited.meets(Kinds::STRING) && !read_as.without(unlimited).meets(Kinds::ALL)) {
            return Some(Written::Freely);
        }
        let allows = |value: &Value| {
            let lists = |branch: &Branch| branch.listed().is_none_or(|listed| listed.contains(&value));
            branches.iter().any(|branch| branch.kinds().meets(Kinds::of(value)) && lists(branch))
        };
        let (mut texts, mut options, mut taken) = (Vec::new(), Vec::new(), taken_for_json(read_as));
        for constant in [Value::Null, true.into(), false.into()] {
            if allows(&constant) {
                texts.push(literal(&constant.to_string()));
            } else if read_as.meets(Kinds::of(&constant)) {
                taken.push(constant.to_string());
            }
        }
        for branch in &branches {
            let Some(mut strings) = branch.strings() else { continue };
            let (least, most) = branch.bounds("Length");
            if strings.all.len() == 1 && taken.is_empty() && most.is_none_or(|most| least < most) {
                // These strings are allowed below as well, but in this form llguidance has their masks ready.
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                options.push(self.add('T', &format!("/[^<]{{{},{most}}}/ {}", least + 1, literal(&VALUE_END[1..]))));
            }
            strings.none.extend(taken.iter().cloned());
            if branch.listed().is_none() {
                // A string that is too short must go on, and not with the start of its closing tag.
                strings.none.extend(least.checked_sub(1).map(|short| format!("(?s:.){{0,{short}}}\n<{ANY}")));
            }
            strings.none.push(format!("{ANY}{}{ANY}", &PARAMETER_END[..PARAMETER_END.len() - 1]));
            texts.extend((!strings.is_empty()).then(|| strings.lark()));
        }
        if !texts.is_empty() {
            options.push(self.add('T', &format!("({}) {}", texts.join(" | "), literal(VALUE_END))));
        }
        let json = self.json(parameters, parts, branches.iter().map(Branch::kinds).collect());
        options.extend(json.map(|json| format!("{json} {}", literal(VALUE_END))));
        (!options.is_empty()).then(|| Written::By(self.add('r', &options.join(" | "))))
    }

    /// The numbers, arrays and objects that fit all of `parts`.
    fn json(&mut self, parameters: &Parameters, parts: &[&Value], kinds: Kinds) -> Option<String> {
        let number = if kinds.meets(Kinds::FRACTION) { "number" } else { "integer" };
        let types = [number, "array", "object"].into_iter();
        let types = Vec::from_iter(types.filter(|name| Kinds::named(name).is_some_and(|named| kinds.meets(named))));
        let typed = (!types.is_empty()).then(|| json!({ "type": types }))?;
        let options =
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": true });
        let parts = parts.iter().copied().chain([&typed]).cloned().collect();
        let mut document = parameters.0.standalone(parts, options.clone());
        let trial = self.trials.entry(document.to_string()).or_insert_with(|| {
            let builder = GrammarBuilder::new(None, limits());
            let compiled = JsonCompileOptions::default().json_to_llg_with_overrides(builder, document.clone());
            compiled.map(drop).map_err(|error| error.to_string())
        });
        match trial {
            Ok(()) => {}
            Err(reason) if reason.starts_with("Unsatisfiable") => return None,
            // One value that llguidance cannot follow must not forbid calling every tool.
            Err(_) => document = parameters.0.standalone(vec![typed], options),
        }
        Some(self.add('r', &format!("%json {document}")))
    }
}

/// The texts that must be left to JSON's own terminals where the parser reads these types.
fn taken_for_json(kinds: Kinds) -> Vec<String> {
    let fraction = if kinds.meets(Kinds::FRACTION) { r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?" } else { "" };
    let number = format!("-?(?:0|[1-9][0-9]*){fraction}(?:\n{ANY})?");
    let texts = [(Kinds::NUMBER, number), (Kinds::ARRAY, format!(r"\[{ANY}")), (Kinds::OBJECT, format!(r"\{{{ANY}"))];
    texts.into_iter().filter(|(kind, _)| kinds.meets(*kind)).map(|(_, regex)| regex).collect()
}
