//! The parts of the check that generate: drafts, speed, and a continuation that is known.

use anyhow::Result;
use strata_model::Architecture;
use strata_model::layers::Ffn;
use strata_runtime::EngineOptions;
use strata_runtime::bench::{self, Reply};
use strata_runtime::runner::Runner;

use super::Verdict;

const REPLY_TOKENS: usize = 64;
/// How much of the text is repeated to give lookup something to copy.
const REPEATED_TOKENS: usize = 24;
/// A sound draft layer is right several times as often as this, and another model's hardly ever.
const LEAST_ACCEPTANCE: f64 = 0.1;
/// Fewer drafts than this say nothing of the acceptance.
const LEAST_DRAFTS: u64 = 12;

/// Continues the text greedily, without drafts and with them.
pub(super) fn drafts(
    runner: &mut Runner,
    text: &[u32],
    options: &EngineOptions,
) -> Result<[(&'static str, Verdict); 3]> {
    // Lookup would hide a poor draft layer, so it serves only a model that has none.
    let has_layer = runner.info().has_draft_layer;
    let lookup = options.lookup && !has_layer;
    let prompt = [text, &text[..if lookup { REPEATED_TOKENS.min(text.len()) } else { 0 }]].concat();
    let plain = bench::reply(runner, &prompt, 1, false, REPLY_TOKENS)?;
    let drafted = bench::reply(runner, &prompt, options.spec, lookup, REPLY_TOKENS)?;
    let speed = format!(
        "prefill of {} tokens at {:.0} tokens/s; decode at {:.1} without drafts and {:.1} with them",
        prompt.len(),
        plain.prompt_rate.max(drafted.prompt_rate),
        plain.generation_rate,
        drafted.generation_rate
    );
    Ok([
        ("Drafts change nothing", sameness(&plain, &drafted)),
        ("Draft acceptance", acceptance(&drafted, has_layer)),
        ("Speed", Verdict::Measured(speed)),
    ])
}

fn sameness(plain: &Reply, drafted: &Reply) -> Verdict {
    let same = plain.tokens.iter().zip(&drafted.tokens).take_while(|(a, b)| a == b).count();
    match (plain.tokens == drafted.tokens, drafted.drafts_offered) {
        (false, _) => Verdict::Fails(format!("two replies to one prompt part after {same} tokens")),
        (true, 0) => Verdict::Skipped("no draft was made".into()),
        (true, _) => Verdict::Holds(format!("the same {same} tokens with and without them")),
    }
}

fn acceptance(&Reply { drafts_offered: offered, drafts_accepted: accepted, .. }: &Reply, has_layer: bool) -> Verdict {
    let finding = format!("{accepted} of {offered} drafts were right");
    match (has_layer, accepted as f64 >= LEAST_ACCEPTANCE * offered as f64) {
        (false, _) => Verdict::Skipped(format!("there is no draft layer; of those copied from the text, {finding}")),
        (true, _) if accepted == 0 && offered < LEAST_DRAFTS => {
            Verdict::Skipped(format!("{finding}, too few to judge"))
        }
        (true, true) => Verdict::Holds(finding),
        (true, false) => Verdict::Fails(format!("{finding}; the draft layer may be another model's, so try --no-mtp")),
    }
}

/// A prompt whose greedy continuation is known for one model.
pub(super) struct SmokeTest<'a> {
    text: &'a str,
    prompt: &'a [u32],
    continuation: &'a [u32],
    /// The experts in a layer. A pruned model has fewer, and may word its answer otherwise.
    experts: usize,
}

/// The original engine's test on the real weights. The continuation is " Paris.".
pub(super) const FLASH_NEXT: SmokeTest = SmokeTest {
    text: "The capital of France is",
    prompt: &[760, 6511, 314, 9338, 369],
    continuation: &[11751, 13],
    experts: 512,
};

impl SmokeTest<'_> {
    /// A file's name proves nothing, so the model is known by its architecture and by what the ids mean to it.
    pub fn run(&self, runner: &mut Runner) -> Result<Verdict> {
        let model = runner.model();
        let tokenizer = model.tokenizer()?;
        if model.architecture != Architecture::Qwen4Exp || !tokenizer.encode_prompt(self.text).ends_with(self.prompt) {
            return Ok(Verdict::Skipped("this is another model".into()));
        }
        let is_pruned = matches!(&model.layers[0].ffn, Ffn::Moe(moe) if moe.count < self.experts);
        let expected = &self.continuation[..if is_pruned { 1 } else { self.continuation.len() }];
        let actual = bench::reply(runner, self.prompt, 1, false, expected.len())?.tokens;
        let finding = format!("{:?} goes on with {:?}, ids {actual:?}", self.text, tokenizer.decode(&actual));
        Ok(if actual == expected {
            Verdict::Holds(finding)
        } else {
            Verdict::Fails(format!("{finding} and not {expected:?}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use strata_model::Model;
    use strata_runtime::runner::{DeviceChoice, RunnerOptions};

    use super::*;

    #[test]
    fn a_smoke_test_judges_only_the_model_that_it_was_written_for() {
        let model = Model::open("../tests/fixtures/mini-next").unwrap();
        let options = RunnerOptions { device: DeviceChoice::Cpu, ..RunnerOptions::default() };
        let (tokenizer, mut runner) = (model.tokenizer().unwrap(), Runner::load(&model, &options, &|_, _| {}).unwrap());
        assert!(matches!(FLASH_NEXT.run(&mut runner).unwrap(), Verdict::Skipped(_)));

        let text = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n\
                    <|im_start|>assistant\n<think>\n\n</think>\n\nThe capital of France is";
        for (answer, experts, holds) in
            [(" Paris.", 16, true), (" Rome.", 16, false), (" Paris,", 16, false), (" Paris,", 32, true)]
        {
            let [prompt, continuation] = &[text, answer].map(|text| tokenizer.encode_prompt(text));
            let verdict = SmokeTest { text, prompt, continuation, experts }.run(&mut runner).unwrap();
            assert_eq!(
                (matches!(verdict, Verdict::Holds(_)), matches!(verdict, Verdict::Fails(_))),
                (holds, !holds),
                "{verdict:?}"
            );
        }
    }

    #[test]
    fn changed_tokens_and_wrong_drafts_fail() {
        let reply = |tokens: &[u32], drafts_accepted, drafts_offered| Reply {
            tokens: tokens.to_vec(),
            drafts_accepted,
            drafts_offered,
            ..Reply::default()
        };
        assert!(matches!(sameness(&reply(&[1, 2], 0, 0), &reply(&[1, 3], 1, 2)), Verdict::Fails(_)));
        assert!(matches!(sameness(&reply(&[1, 2], 0, 0), &reply(&[1, 2], 0, 0)), Verdict::Skipped(_)));
        assert!(matches!(acceptance(&reply(&[], 1, 40), true), Verdict::Fails(_)));
        assert!(matches!(acceptance(&reply(&[], 20, 40), true), Verdict::Holds(_)));
    }
}
