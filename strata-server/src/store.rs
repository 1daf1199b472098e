//! Stored responses, in RAM and within a budget. The oldest is dropped first.
//!
//! A response keeps its whole conversation, so it can be continued after those before it have gone. Responses share
//! the items that they have in common, and an item counts once.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::lock;

/// What an item or a response takes besides its text, with its places in the maps.
const OVERHEAD_BYTES: usize = 384;

/// An input or output item, as JSON text, which is a fraction of the size of a parsed value.
pub(crate) struct Item {
    /// Only ids that this server made can be referred to, since those cannot be guessed.
    id: Option<String>,
    pub json: String,
    /// How many stored responses have it. It changes only under the store's lock.
    holders: AtomicUsize,
}

pub(crate) struct Stored {
    /// The response as it was sent.
    pub json: String,
    /// Its input and then its output.
    pub conversation: Vec<Arc<Item>>,
}

pub(crate) struct Store {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bytes: usize,
    oldest_first: VecDeque<String>,
    responses: HashMap<String, Arc<Stored>>,
    items: HashMap<String, Arc<Item>>,
}

impl Item {
    pub fn input(item: &Value) -> Arc<Self> {
        Self::new(None, item)
    }

    pub fn output(item: &Value) -> Arc<Self> {
        Self::new(item["id"].as_str().map(String::from), item)
    }

    fn new(id: Option<String>, item: &Value) -> Arc<Self> {
        Arc::new(Self { id, json: compact(item), holders: 0.into() })
    }

    fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.json.len()
    }
}

impl Stored {
    pub fn new(response: &Value, conversation: Vec<Arc<Item>>) -> Self {
        Self { json: compact(response), conversation }
    }

    fn own_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.json.len() + size_of_val(&self.conversation[..])
    }
}

impl Store {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    pub fn is_on(&self) -> bool {
        self.limit > 0
    }

    pub fn bytes(&self) -> usize {
        lock(&self.state).bytes
    }

    pub fn response(&self, id: &str) -> Option<Arc<Stored>> {
        lock(&self.state).responses.get(id).cloned()
    }

    pub fn item(&self, id: &str) -> Option<Arc<Item>> {
        lock(&self.state).items.get(id).cloned()
    }

    /// Keeps a response, unless it alone is beyond the budget, and says whether it did.
    pub fn insert(&self, id: &str, response: Stored) -> bool {
        if response.own_bytes() + response.conversation.iter().map(|item| item.bytes()).sum::<usize>() > self.limit {
            return false;
        }
        let mut state = lock(&self.state);
        state.bytes += response.own_bytes();
        for item in &response.conversation {
            if item.holders.fetch_add(1, Ordering::Relaxed) == 0 {
                state.bytes += item.bytes();
                state.items.extend(item.id.clone().map(|id| (id, item.clone())));
            }
        }
        state.responses.insert(id.into(), Arc::new(response));
        state.oldest_first.push_back(id.into());
        while state.bytes > self.limit
            && let Some(oldest) = state.oldest_first.pop_front()
        {
            state.remove(&oldest);
        }
        true
    }

    /// Says whether there was such a response.
    pub fn remove(&self, id: &str) -> bool {
        let mut state = lock(&self.state);
        state.oldest_first.retain(|other| other != id);
        state.remove(id)
    }
}

impl State {
    fn remove(&mut self, id: &str) -> bool {
        let Some(response) = self.responses.remove(id) else { return false };
        self.bytes -= response.own_bytes();
        for item in &response.conversation {
            if item.holders.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.bytes -= item.bytes();
                item.id.as_ref().and_then(|id| self.items.remove(id));
            }
        }
        true
    }
}

fn compact(value: &Value) -> String {
    let mut json = value.to_string();
    json.shrink_to_fit();
    json
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_item_counts_once_and_lasts_as_long_as_a_response_has_it() {
        let store = Store::new(20_000);
        let item = |id: &str| Item::output(&json!({"id": id, "text": "a".repeat(8000)}));
        let insert = |id, conversation| store.insert(id, Stored::new(&Value::Null, conversation));
        let shared = item("shared");
        assert!(insert("first", vec![shared.clone(), item("dropped")]) && insert("second", vec![shared.clone()]));
        assert!(store.response("first").is_some());
        assert!(insert("third", vec![shared, item("new")]));
        assert!(store.response("first").is_none() && store.item("dropped").is_none());
        assert!(store.item("shared").is_some() && store.bytes() <= 20_000);
        assert!(!insert("vast", vec![item("a"), item("b"), item("c")]));
        assert_eq!(["second", "third", "third"].map(|id| store.remove(id)), [true, true, false]);
        assert_eq!(store.bytes(), 0);
    }
}
