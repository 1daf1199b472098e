//! Pictures in chats, with the conformance tower. Its weights are random, so only numbers are compared.

use std::sync::Arc;

use strata_model::{Part, Pixels};
use strata_runtime::Runner;
use strata_runtime::runner::{Picture, Run, Sampling};
use strata_tests::{seeing_mini_next, write_seeing_model};

use super::exactness::run;
use super::*;

pub(super) fn file(name: &str) -> Arc<[u8]> {
    std::fs::read(fixture("conformance").join(name)).unwrap().into()
}

pub(super) fn showing(files: &[Arc<[u8]>]) -> Chat {
    let parts = files.iter().cloned().map(Part::Picture).chain([Part::Text("What is this?".into())]).collect();
    Chat { messages: vec![Message::with_parts(Role::User, parts)], thinking: Some(false), ..Chat::default() }
}

fn request(chat: Chat) -> Request {
    Request { max_tokens: Some(6), logprobs: Some(3), ignore_eos: true, ..greedy(chat) }
}

/// The first token's log probability, with the prompt's rows laid out by hand and read in one chunk.
fn by_hand(model: &Model, chat: &Chat, device: DeviceChoice) -> f32 {
    let mut runner = Runner::load(model, &options(device).runner, &|_, _| {}).unwrap();
    let prompt = model.chat_template().unwrap().unwrap().prompt(&model.tokenizer().unwrap(), chat).unwrap();
    let (mut tokens, mut pictures) = (Vec::new(), Vec::new());
    for (index, &token) in prompt.tokens.iter().enumerate() {
        if let Some((_, file)) = prompt.pictures.iter().find(|(place, _)| *place == index) {
            let embeddings = runner.encode(&Pixels::decode(file, Pixels::USUAL).unwrap()).unwrap();
            pictures.push(Picture { start: tokens.len(), rows: 7, columns: 10, embeddings });
            tokens.extend([token; 69]);
        }
        tokens.push(token);
    }
    let (mut sequence, last) = (runner.open().unwrap().unwrap(), tokens.len() - 1);
    runner.read(&mut sequence, &tokens, last, &pictures).unwrap();
    let sampling = &Sampling { top_logprobs: Some(0), ..Sampling::default() };
    let run = Run { sequence: &mut sequence, tokens: &tokens[last..], sampling, masks: &[], keep_all: false };
    runner.generate(&mut [run], 0, None).unwrap()[0].logprobs[0].chosen
}

fn pictures_are_read_in_chunks_and_cached_by_content(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let (model, mut options) = (Model::open(write_seeing_model(folder.path())).unwrap(), options(device));
    options.runner.max_chunk = Some(48);
    let engine = Engine::load(&model, &options, &|_, _| {}).unwrap();
    let both = || showing(&[file("vision.png"), file("vision.resized.png")]);

    let (cold, finish) = run(&engine, &request(both()));
    assert_eq!(cold[0].logprob, by_hand(&model, &both(), device));
    assert_eq!(engine.count_tokens(&both().into()).unwrap(), finish.usage.prompt_tokens);
    let (warm, finish) = run(&engine, &request(both()));
    assert_eq!((&warm, finish.usage.cached_tokens), (&cold, finish.usage.prompt_tokens - 1));

    let (other, finish) = run(&engine, &request(showing(&[file("vision.png"), file("vision.png")])));
    assert!(other != cold && finish.usage.cached_tokens < 100, "{finish:?}");

    let damaged = engine.submit(request(showing(&[file("vision.png")[..200].into()]))).err().unwrap();
    assert!(damaged.is_bad_request(), "{damaged}");
}

fn drafts_after_a_picture_change_nothing(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let (model, mut chat) = (seeing_mini_next(folder.path()), showing(&[file("vision.png")]));
    chat.messages.extend([Message::new(Role::Assistant, "A picture."), Message::new(Role::User, "Count from 1 to 20")]);
    let request = Request { max_tokens: Some(60), ..request(chat) };
    let [(plain, _), (drafted, finish)] = [1, 8].map(|spec| {
        let options = EngineOptions { spec, lookup: false, ..options(device) };
        run(&Engine::load(&model, &options, &|_, _| {}).unwrap(), &request)
    });
    assert_eq!(drafted, plain);
    assert!(finish.usage.drafts_accepted > 0, "{finish:?}");
}

on_each_device!(pictures_are_read_in_chunks_and_cached_by_content, drafts_after_a_picture_change_nothing);
