//! Real weights: SmolLM2 against transformers' token ids and greedy continuations.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use strata_model::{ChatTemplate, Message, Role, Tokenizer};
use strata_runtime::runner::{DeviceChoice, Run, Sampling};
use strata_tests::read_json;

use crate::kit::*;

/// Rounding may flip a choice whose two best logits are closer than this.
const MARGIN: f32 = 0.25;

#[derive(Deserialize)]
struct Reference {
    model: String,
    revision: String,
    chats: Vec<Chat>,
    tokenizer: Vec<Encoded>,
}

#[derive(Deserialize)]
struct Encoded {
    text: String,
    ids: Vec<u32>,
    /// Present where the text does not survive encoding.
    decoded: Option<String>,
}

#[derive(Deserialize)]
struct Chat {
    messages: Vec<Turn>,
    prompt_ids: Vec<u32>,
    greedy_ids: Vec<u32>,
    margins: Vec<f32>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: String,
}

fn download(reference: &Reference, names: [&str; 2]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("smollm2");
    std::fs::create_dir_all(&folder).unwrap();
    let tls = ureq::tls::TlsConfig::builder().root_certs(ureq::tls::RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
    for name in names.into_iter().filter(|name| !folder.join(name).exists()) {
        let url = format!("https://huggingface.co/{}/resolve/{}/{name}", reference.model, reference.revision);
        let mut file = tempfile::NamedTempFile::new_in(&folder).unwrap();
        std::io::copy(&mut agent.get(url).call().unwrap().body_mut().as_reader(), &mut file).unwrap();
        file.persist(folder.join(name)).unwrap();
    }
    folder
}

#[test]
#[ignore = "downloads 270 MB"]
fn picks_the_reference_tokens() {
    let reference: Reference = read_json("conformance/smollm2.json");
    let (mut runner, greedy) = (
        load_path(&download(&reference, ["config.json", "model.safetensors"]), DeviceChoice::Cpu),
        Sampling::default(),
    );
    for (index, Chat { prompt_ids, greedy_ids, margins, .. }) in reference.chats.iter().enumerate() {
        let (mut sequence, mut picks) = (prompted(&mut runner, prompt_ids), Vec::new());
        for tokens in [&prompt_ids[prompt_ids.len() - 1..], &greedy_ids[..greedy_ids.len() - 1]].concat().chunks(8) {
            let runs = &mut [Run { keep_all: true, ..run(&mut sequence, tokens, &greedy) }];
            picks.extend(runner.generate(runs, 0, None).unwrap().remove(0).tokens);
        }
        for (at, margin) in margins.iter().enumerate() {
            assert!(picks[at] == greedy_ids[at] || *margin <= MARGIN, "chat {index}, token {at}, margin {margin}");
        }
    }
}

#[test]
#[ignore = "downloads 2 MB"]
fn texts_and_chats_have_the_reference_ids() {
    let reference: Reference = read_json("conformance/smollm2.json");
    let folder = download(&reference, ["tokenizer.json", "tokenizer_config.json"]);
    let tokenizer = Tokenizer::from_folder(&folder).unwrap();
    for Encoded { text, ids, decoded } in &reference.tokenizer {
        assert_eq!(&tokenizer.encode(text), ids, "{text:?}");
        assert_eq!(&tokenizer.decode(ids), decoded.as_ref().unwrap_or(text));
    }
    let template = ChatTemplate::from_folder(&folder).unwrap().unwrap();
    for Chat { messages, prompt_ids, .. } in &reference.chats {
        let message = |Turn { role, content }: &Turn| match role.as_str() {
            "system" => Message::new(Role::System, content),
            "user" => Message::new(Role::User, content),
            _ => Message::new(Role::Assistant, content),
        };
        let chat = strata_model::Chat { messages: messages.iter().map(message).collect(), ..Default::default() };
        assert_eq!(&template.prompt(&tokenizer, &chat).unwrap().tokens, prompt_ids);
    }
}
