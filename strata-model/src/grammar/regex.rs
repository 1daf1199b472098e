//! Regular expressions for text that the model writes raw, where llguidance's own would expect JSON's quotes.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind, Look};

pub(super) const ANY: &str = "(?s:.*)";

/// The texts that match all of some expressions and none of some others.
#[derive(Clone, Default)]
pub(super) struct Texts {
    pub all: Vec<String>,
    pub none: Vec<String>,
}

impl Texts {
    /// Whether there is provably no such text.
    pub fn is_empty(&self) -> bool {
        let regex = |text: &String| RegexAst::Regex(text.clone());
        let none = self.none.iter().map(|text| RegexAst::Not(Box::new(regex(text))));
        let mut builder = RegexBuilder::new();
        let both = builder.mk(&RegexAst::And(self.all.iter().map(regex).chain(none).collect()));
        both.and_then(|both| builder.into_regex_limited(both, 100_000)).is_ok_and(|mut regex| regex.always_empty())
    }

    /// The body of a terminal.
    pub fn lark(&self) -> String {
        let none = self.none.iter().map(|text| format!("~{}", lark(text)));
        format!("({})", Vec::from_iter(self.all.iter().map(|text| lark(text)).chain(none)).join(" & "))
    }
}

pub(super) fn lark(regex: &str) -> String {
    format!("/(?:{})/", regex_to_lark(regex, ""))
}

pub(super) fn one_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    format!("(?:{})", Vec::from_iter(texts.into_iter().map(regex_syntax::escape)).join("|"))
}

/// The texts in which `pattern` is found, as JSON Schema means it. `None` if no grammar can follow it.
pub(super) fn search(pattern: &str) -> Option<String> {
    unanchored(&parse(pattern)?, Some(ANY), Some(ANY))
}

/// The texts that `pattern` matches whole.
pub(super) fn whole(pattern: &str) -> Option<String> {
    unanchored(&parse(pattern)?, Some(""), Some(""))
}

fn parse(pattern: &str) -> Option<Hir> {
    // In JavaScript `\d` and `\w` are ASCII.
    regex_syntax::parse(&regex_to_lark(&String::from_iter(pieces(pattern)), "dw")).ok()
}

/// `pattern` less its lookarounds, which finds all the texts that it does, and others.
pub(super) fn without_lookarounds(pattern: &str) -> String {
    let (pieces, mut kept, mut depth) = (pieces(pattern), String::new(), 0);
    for (at, &piece) in pieces.iter().enumerate() {
        match pieces[at..] {
            ["(", ..] if depth > 0 => depth += 1,
            [")", ..] if depth > 0 => depth -= 1,
            _ if depth > 0 => {}
            ["(", "?", "=" | "!", ..] | ["(", "?", "<", "=" | "!", ..] => depth = 1,
            _ => kept += piece,
        }
    }
    kept
}

/// The characters and escapes of a pattern, respelt where JavaScript takes literally what `regex_syntax` would not.
fn pieces(mut rest: &str) -> Vec<&str> {
    let (mut pieces, mut in_class) = (Vec::new(), false);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            // Any character, unless a second bracket shows that the first is a member, as in Python's `[^]]`.
            '[' if !in_class && rest.starts_with("[^]") && rest[3..].matches(['[', ']']).next() != Some("]") => 3,
            // A POSIX class, such as `[:alpha:]`.
            '[' if in_class && rest.starts_with("[:") => {
                let after = rest[2..].trim_start_matches(char::is_alphabetic).strip_prefix(":]");
                after.map_or(1, |after| rest.len() - after.len())
            }
            _ => first.len_utf8(),
        };
        let (piece, after) = rest.split_at(length);
        let follows = |escapes: &[&str]| pieces.last().is_some_and(|last| escapes.contains(last));
        let is_count = || after.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',').starts_with('}');
        let respelt = match piece {
            "[^]" => r"[\s\S]",
            r"\0" if !after.starts_with(|c: char| c.is_ascii_digit()) => r"\x00",
            r"\<" => r"\x3C",
            r"\>" => r"\x3E",
            "[" if in_class => r"\[",
            "(" if in_class => r"\(",
            ")" if in_class => r"\)",
            "&" if in_class => r"\&",
            "-" if in_class && follows(&[r"\s", r"\S"]) => r"\-",
            "{" if !follows(&[r"\p", r"\P", r"\u", r"\x"]) && (after.starts_with('}') || !is_count()) => r"\{",
            _ => piece,
        };
        in_class = piece == "[" || (in_class && piece != "]");
        pieces.push(respelt);
        rest = after;
    }
    pieces
}

/// `hir` with what may lie before and after it, wherever no anchor forbids that. `None` is the middle of a text.
fn unanchored(hir: &Hir, before: Option<&str>, after: Option<&str>) -> Option<String> {
    let (head, tail) = (before.unwrap_or_default(), after.unwrap_or_default());
    match hir.kind() {
        _ if hir.properties().look_set().is_empty() => Some(format!("{head}(?:{hir}){tail}")),
        HirKind::Look(Look::Start) => before.map(|_| tail.into()),
        HirKind::Look(Look::End) => after.map(|_| head.into()),
        HirKind::Capture(group) => unanchored(&group.sub, before, after),
        HirKind::Alternation(options) => {
            let options: Option<Vec<_>> = options.iter().map(|option| unanchored(option, before, after)).collect();
            Some(format!("(?:{})", options?.join("|")))
        }
        HirKind::Concat(parts) => (parts.iter().enumerate())
            .map(|(at, part)| unanchored(part, before.filter(|_| at == 0), after.filter(|_| at + 1 == parts.len())))
            .collect(),
        _ => None,
    }
}

/// The strings of a `format`, unless it only describes its value. llguidance's own allow times that do not exist.
pub(super) fn format(name: &str) -> Option<String> {
    const DATE: &str = "(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)\
        |(?:0[13578]|1[02])-31)|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)";
    const CLOCK: &str = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    const LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    const BYTE: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    const HEX: &str = "[0-9a-fA-F]";
    let time = format!(r"{CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{CLOCK})");
    let host = format!(r"{LABEL}(?:\.{LABEL})*");
    Some(match name {
        "date" => DATE.into(),
        "time" => time,
        "date-time" => format!("{DATE}T{time}"),
        "duration" => {
            let units = |a, b, c| format!("[0-9]+(?:{a}(?:[0-9]+{b}(?:[0-9]+{c})?)?|{b}(?:[0-9]+{c})?|{c})");
            let (days, hours) = (units('Y', 'M', 'D'), units('H', 'M', 'S'));
            format!("P(?:{days}(?:T{hours})?|T{hours}|[0-9]+W)")
        }
        "email" => format!(r"[a-zA-Z0-9_%+'-]+(?:\.[a-zA-Z0-9_%+'-]+)*@{host}"),
        "hostname" => host,
        "ipv4" => format!(r"{BYTE}(?:\.{BYTE}){{3}}"),
        "ipv6" => {
            let groups = |most: usize| match most {
                0 => String::new(),
                _ => format!("(?:{HEX}{{1,4}}(?::{HEX}{{1,4}}){{0,{}}})?", most - 1),
            };
            let shortened = (0..8).map(|left| format!("|{}::{}", groups(left), groups(7 - left)));
            format!("{HEX}{{1,4}}(?::{HEX}{{1,4}}){{7}}{}", String::from_iter(shortened))
        }
        "uuid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => {
            let plain = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
            let (user, name, path, query) = (plain(":"), plain(""), plain(":@"), plain(":@/?"));
            let authority = format!(r"//(?:{user}*@)?(?:{name}*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?{path}+)(?:/{path}*)*(?:\?{query}*)?(?:#{query}*)?")
        }
        _ => return None,
    })
}
