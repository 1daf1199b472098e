//! Real weights: SmolLM2 against transformers' token ids and greedy continuations.

use std::path::Path;

use strata_model::{ChatTemplate, Message, Role, Tokenizer};
use strata_runtime::runner::{DeviceChoice, Run, Sampling};
use strata_tests::smollm2::{Chat, Encoded, Reference, Turn};

use crate::kit::*;

/// Rounding may flip a choice whose two best logits are closer than this.
const MARGIN: f32 = 0.25;
const CACHE: &str = env!("CARGO_TARGET_TMPDIR");

#[test]
#[ignore = "downloads 270 MB"]
fn picks_the_reference_tokens() {
    let reference = Reference::read();
    let (mut runner, greedy) =
        (load_path(&reference.download_weights(Path::new(CACHE)), DeviceChoice::Cpu), Sampling::default());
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
    let reference = Reference::read();
    let folder = reference.download(Path::new(CACHE), ["tokenizer.json", "tokenizer_config.json"]);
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
