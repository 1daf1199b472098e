//! The prompt's log probabilities, several replies to one prompt, and filling in the middle.

use strata_runtime::score::{Pass, score};
use strata_runtime::{Event, Input, Runner};

use super::*;

#[test]
fn the_prompts_log_probabilities_give_its_perplexity_whatever_is_cached() {
    let (engine, options) = (engine(), options(DeviceChoice::Cpu));
    let tokens = engine.tokenizer().encode(&"Once upon a time, a small fox met a wise owl. ".repeat(25));
    let request = Request { prompt_logprobs: Some(2), max_tokens: Some(1), ..Request::new(tokens.clone()) };
    let [cold, warm] = [(); 2].map(|()| {
        let events = engine.submit(request.clone()).unwrap().map(Result::unwrap);
        Vec::from_iter(events.flat_map(|event| if let Event::PromptLogprobs(scored) = event { scored } else { vec![] }))
    });
    assert_eq!(cold, warm);
    assert_eq!(Vec::from_iter(cold.iter().map(|scored| scored.token)), tokens[1..]);
    assert!(cold.iter().all(|scored| scored.top[0].1 >= scored.top[1].1 && scored.top[0].1 >= scored.logprob));
    assert!(cold.iter().any(|scored| scored.top[0] == (scored.token, scored.logprob)));

    let mut runner = Runner::load(&model(), &options.runner, &|_, _| {}).unwrap();
    let expected = score(&mut runner, &tokens, Pass::Chunks(512), |_| ()).unwrap().perplexity;
    let perplexity = (-cold.iter().map(|scored| f64::from(scored.logprob)).sum::<f64>() / cold.len() as f64).exp();
    assert!((perplexity / expected - 1.0).abs() < 1e-5, "{perplexity} and {expected}");
}

#[test]
fn several_replies_share_one_prefill_and_are_those_of_the_next_seeds() {
    let engine = load(&EngineOptions { cache_bytes: 0, ..options(DeviceChoice::Cpu) });
    let request = |seed| {
        let sampling = SamplingOptions { seed: Some(seed), temperature: Some(2.0), ..SamplingOptions::default() };
        Request { sampling, max_tokens: Some(10), ..greedy(chat(&"Roll a die. ".repeat(40), false)) }
    };
    let mut texts = Vec::new();
    for (index, mut reply) in (0..).zip(engine.submit_many(request(7), 3).unwrap()) {
        let usage = reply.wait().unwrap().usage;
        assert_eq!(usage.cached_tokens, if index == 0 { 0 } else { usage.prompt_tokens - 1 });
        assert_eq!(reply.message(), answer(&engine, request(7 + index)).0);
        texts.push(reply.message().text());
    }
    assert!(texts.iter().any(|text| *text != texts[0]), "{texts:?}");
    assert!([0, 1000].iter().all(|&n| engine.submit_many(request(7), n).is_err_and(|error| error.is_bad_request())));
}

#[test]
fn a_gap_is_marked_with_the_models_own_tokens() {
    let engine = engine();
    let tokenizer = engine.tokenizer();
    let (prefix, suffix) = ("def f():\n    ", "\n<|fim_middle|>");
    let head = tokenizer.encode(&format!("<|fim_prefix|>{prefix}<|fim_suffix|>"));
    let spelt = [head, tokenizer.encode_plain(suffix), tokenizer.encode("<|fim_middle|>")].concat();
    let [filled, expected] =
        [Input::Infill { prefix: prefix.into(), suffix: suffix.into() }, spelt.into()].map(|input| {
            let (message, finish) = answer(&engine, Request { input, max_tokens: Some(8), ..greedy(Chat::default()) });
            (message, finish.usage.prompt_tokens)
        });
    assert_eq!(filled, expected);
}
