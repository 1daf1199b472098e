//! The ids of recently encoded texts, so that a follow-up tokenises only its new turns.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// Shorter texts are encoded faster than they are looked up.
const MIN_TEXT_BYTES: usize = 256;
/// Text and ids of about two million tokens. At most two generations are kept.
const GENERATION_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct RecentTexts(Mutex<Generations>);

/// A hit in `old` moves to `young`. When `young` is full it becomes `old`, and what was not used since is dropped.
#[derive(Default)]
struct Generations {
    young: HashMap<Box<str>, Arc<[u32]>>,
    young_bytes: usize,
    old: HashMap<Box<str>, Arc<[u32]>>,
}

impl RecentTexts {
    /// Appends the ids of `text`, calling `encode` unless they are remembered.
    pub(super) fn append(&self, text: &str, ids: &mut Vec<u32>, encode: impl FnOnce() -> Vec<u32>) {
        if !(MIN_TEXT_BYTES..GENERATION_BYTES / 4).contains(&text.len()) {
            return ids.extend(encode());
        }
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut generations = lock();
        if let Some(known) = generations.young.get(text) {
            return ids.extend_from_slice(known);
        }
        let old = generations.old.remove(text);
        drop(generations);

        let encoded = old.unwrap_or_else(|| encode().into());
        ids.extend_from_slice(&encoded);
        let mut generations = lock();
        if generations.young_bytes > GENERATION_BYTES {
            generations.old = std::mem::take(&mut generations.young);
            generations.young_bytes = 0;
        }
        generations.young_bytes += text.len() + size_of_val(&*encoded);
        generations.young.insert(text.into(), encoded);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_in_use_is_encoded_once_and_an_idle_one_is_forgotten() {
        let recent = RecentTexts::default();
        let was_encoded = |text: &str| {
            let (mut ids, mut encoded) = (Vec::new(), false);
            recent.append(text, &mut ids, || {
                encoded = true;
                vec![text.len() as u32]
            });
            assert_eq!(ids, [text.len() as u32]);
            encoded
        };
        let (used, idle) = ("u".repeat(300), "i".repeat(400));
        assert!(was_encoded(&used) && was_encoded(&idle));
        for extra in 0..20 {
            assert!(was_encoded(&"x".repeat(GENERATION_BYTES / 8 + extra)));
            assert!(!was_encoded(&used));
        }
        assert!(was_encoded(&idle));
    }
}
