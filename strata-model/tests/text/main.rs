//! The tokenizer, the chat template and the reply parser, on mini-next's vocabulary.

mod jinja;
mod reply;
mod template;
mod tokenizer;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use strata_model::gguf::{Gguf, Metadata};
use strata_model::{ChatTemplate, Tokenizer};

const MINI_NEXT: &str = "../tests/fixtures/mini-next";

static METADATA: LazyLock<Metadata> =
    LazyLock::new(|| Gguf::open(format!("{MINI_NEXT}/mini-next-q8_0.gguf")).unwrap().metadata);
static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(Tokenizer::from_gguf(&METADATA).unwrap()));
static TEMPLATE: LazyLock<ChatTemplate> = LazyLock::new(|| ChatTemplate::from_gguf(&METADATA).unwrap().unwrap());

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn mini_next_cases() -> Vec<Value> {
    serde_json::from_value(read_json(format!("{MINI_NEXT}/cases.json"))["cases"].take()).unwrap()
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
