//! Continues token ids greedily, verifying the draft layer's guesses, with no engine around the model:
//! `cargo run -p strata-runtime --example runner -- MODEL ID...`.

use strata_model::Model;
use strata_runtime::runner::{Run, Runner, RunnerOptions, Sampling};

const NEW_TOKENS: usize = 32;
const DRAFTS: usize = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = Model::open(arguments.next().ok_or("give the path of a model, then token ids")?)?;
    let prompt = arguments.map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;
    let last = prompt.len().checked_sub(1).ok_or("give at least one token id")?;

    let mut runner = Runner::load(&model, &RunnerOptions::default(), &|_, _| {})?;
    eprintln!("{}", runner.info());
    let mut sequence = runner.open()?.ok_or("no memory for a sequence")?;
    runner.read(&mut sequence, &prompt, last, &[])?;

    let (mut tokens, sampling) = (vec![prompt[last]], Sampling::default());
    while sequence.len() < last + NEW_TOKENS {
        let run = Run { sequence: &mut sequence, tokens: &tokens, sampling: &sampling, masks: &[], keep_all: false };
        let outcome = runner.generate(&mut [run], DRAFTS, None)?.remove(0);
        println!("one window gave {:?}", outcome.tokens);
        tokens = outcome.tokens.last().into_iter().chain(&outcome.drafts).copied().collect();
    }
    Ok(())
}
