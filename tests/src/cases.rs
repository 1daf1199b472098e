//! Mini-next's reference outputs.

use serde::Deserialize;

/// One prompt and its greedy continuation.
#[derive(Deserialize)]
pub struct Case {
    /// What tests call it.
    pub name: String,
    /// The prompt.
    pub prompt_ids: Vec<u32>,
    /// The continuation.
    pub greedy_ids: Vec<u32>,
    /// Its text.
    pub greedy_text: String,
}

/// All of them.
#[derive(Deserialize)]
pub struct Cases {
    /// The share of drafts that are right, by depth.
    pub draft_acceptance: [f64; 3],
    /// In the file's order.
    pub cases: Vec<Case>,
}

impl Cases {
    /// Reads the fixture.
    pub fn read() -> Self {
        crate::read_json("mini-next/cases.json")
    }

    /// Finds one.
    pub fn named(name: &str) -> Case {
        Self::read().cases.into_iter().find(|case| case.name == name).unwrap()
    }
}
