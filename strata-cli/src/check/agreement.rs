//! Whether two ways of computing a text's logits agree, as far as their roundings allow.

use anyhow::Result;
use strata_model::{Model, Tensor};
use strata_runtime::runner::{DeviceChoice, Ram, Runner, RunnerError, RunnerInfo};
use strata_runtime::score::{Agreement, Pass, score};

use super::Verdict;
use crate::load::Prepared;

/// Rounding can tip a near-tie between experts, which moves single rows far, so the bounds are on a mean and a median.
/// A broken kernel is off by many times either.
const MOST_DIVERGENCE: f64 = 0.1;
const MOST_ERROR: f64 = 0.2;
/// The RAM that the CPU's copy leaves to its own buffers and to other programs.
const RAM_MARGIN: u64 = 3 << 30;
const WINDOW_ROWS: usize = 8;

/// The logits that follow each token of a text.
pub(super) type Rows = Vec<Vec<f32>>;

/// A text's logits by each of a device's two arithmetics.
pub(super) struct Logits {
    pub prefill: Rows,
    pub decode: Rows,
}

impl Logits {
    pub fn of(runner: &mut Runner, tokens: &[u32]) -> Result<Self> {
        let prefill = rows(runner, tokens, Pass::Chunks(tokens.len()))?;
        Ok(Self { prefill, decode: rows(runner, tokens, Pass::Windows(WINDOW_ROWS))? })
    }
}

fn rows(runner: &mut Runner, tokens: &[u32], pass: Pass) -> Result<Rows> {
    let (mut rows, used) = (Vec::new(), runner.model().sampled_vocabulary);
    score(runner, tokens, pass, |row| rows.push(row[..used].to_vec()))?;
    Ok(rows)
}

/// Compares a split's logits with those of its last device alone, which must be the same bits.
pub(super) fn against_one_device(
    prepared: &Prepared,
    split: &RunnerInfo,
    tokens: &[u32],
    logits: &Logits,
) -> Result<Verdict> {
    let kind = |part: &RunnerInfo| part.gpu.as_ref().map(|gpu| (gpu.name.clone(), gpu.multiprocessors));
    if split.parts.iter().any(|part| kind(part) != kind(split)) {
        return Ok(Verdict::Skipped(
            "cards of different kinds round differently, so only the CPU can judge them".into(),
        ));
    }
    let mut prepared = prepared.clone();
    let options = &mut prepared.options.runner;
    options.device = split.gpu.as_ref().map_or(DeviceChoice::Cpu, |gpu| DeviceChoice::Cuda(Some(gpu.ordinal)));
    options.vram = options.vram.or(options.vram_each.last().copied());
    (options.vram_each, options.layers_each) = Default::default();
    (options.max_context, options.expert_profile) = (Some(tokens.len()), None);
    let alone = match prepared.load_quietly() {
        Ok(mut runner) => Logits::of(&mut runner, tokens)?,
        Err(error) => {
            return match error.downcast_ref() {
                Some(RunnerError::TooLittleMemory { .. } | RunnerError::TooLittleRam { .. }) => {
                    Ok(Verdict::Skipped(format!("with one alone, {error}")))
                }
                _ => Err(error),
            };
        }
    };
    let pairs = logits.prefill.iter().chain(&logits.decode).zip(alone.prefill.iter().chain(&alone.decode));
    let (same, all) = (pairs.filter(|(split, alone)| split == alone).count(), 2 * alone.prefill.len());
    Ok(Verdict::of(
        same == all,
        format!("{same} of {all} rows of logits have the same bits in {} parts", split.parts.len()),
    ))
}

/// Compares a device's prefill and decode with the CPU's prefill. If RAM cannot hold the model, both devices run only
/// its first layers, and the text that is returned says so.
pub(super) fn against_cpu(
    mut prepared: Prepared,
    tokens: &[u32],
    mut logits: Logits,
) -> Result<(String, [Verdict; 2])> {
    let options = &mut prepared.options.runner;
    let available = Ram::probe().map_or(u64::MAX, |ram| ram.available);
    let ram = options.ram.map_or(available, |planned| available.min(planned as u64));
    let (all, layers) = (prepared.model.layers.len(), layers_within(&prepared.model, ram.saturating_sub(RAM_MARGIN)));
    // Each card of a split needs a layer.
    let layers = layers.max(options.device.named_gpus().len());
    (options.max_context, options.expert_profile, options.ram) = (Some(tokens.len()), None, None);
    options.layers_each.clear();
    prepared.model = prepared.model.first_layers(layers);
    let mut scope = String::new();
    if layers < all {
        logits = Logits::of(&mut prepared.load_quietly()?, tokens)?;
        scope = format!(", in the {layers} of {all} layers that RAM holds");
    }
    let options = &mut prepared.options.runner;
    (options.device, options.vram, options.vram_each) = (DeviceChoice::Cpu, None, Vec::new());
    options.multiprocessors = None;
    let reference = rows(&mut prepared.load_quietly()?, tokens, Pass::Chunks(tokens.len()))?;
    Ok((scope, [&logits.prefill, &logits.decode].map(|rows| compare(rows, &reference))))
}

/// How many of a model's layers fit in `ram` beside its embedding and LM head; at least one.
fn layers_within(model: &Model, ram: u64) -> usize {
    let on_disk = model.ple().map_or(0, |ple| ple.table.bytes());
    let fixed = model.embedding.bytes() + if model.head == model.embedding { 0 } else { model.head.bytes() };
    let in_layers = model.tensors().iter().map(Tensor::bytes).sum::<usize>().saturating_sub(on_disk + fixed);
    let fitting = ram.saturating_sub(fixed as u64) / in_layers.div_ceil(model.layers.len()).max(1) as u64;
    fitting.clamp(1, model.layers.len() as u64) as usize
}

pub(super) fn compare(actual: &Rows, reference: &Rows) -> Verdict {
    let (pairs, count) = (|| actual.iter().zip(reference), reference.len());
    let mut agreement = Agreement::default();
    pairs().for_each(|(actual, reference)| agreement.add(reference, actual));
    let (divergence, same) = (agreement.kl_divergence(), (agreement.top_1() * count as f64).round());
    let mut errors: Vec<_> = pairs().map(|(actual, reference)| relative_error(actual, reference)).collect();
    errors.sort_by(f64::total_cmp);
    let error = errors[count / 2];
    Verdict::of(
        divergence <= MOST_DIVERGENCE && error <= MOST_ERROR,
        format!(
            "mean KL divergence {divergence:.4} (at most {MOST_DIVERGENCE}), median error {error:.4} (at most \
             {MOST_ERROR}), the same top token at {same} of {count}"
        ),
    )
}

/// The L2 norm of the difference, over that of the reference. It sees faults that a very sure model's KL would hide.
fn relative_error(actual: &[f32], reference: &[f32]) -> f64 {
    let error: f64 = actual.iter().zip(reference).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    (error / reference.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}

#[cfg(test)]
mod tests {
    use strata_runtime::EngineOptions;

    use super::*;

    fn mini_next(ram: Option<usize>) -> (Prepared, Vec<u32>) {
        let model = Model::open("../tests/fixtures/mini-next").unwrap();
        let mut options = EngineOptions::default();
        (options.runner.device, options.runner.ram) = (DeviceChoice::Cpu, ram);
        (Prepared { model, options, profiles: None }, (300..340).collect())
    }

    #[test]
    fn wrong_rows_fail_however_they_are_wrong() {
        let (prepared, tokens) = mini_next(None);
        let Logits { prefill, decode } = Logits::of(&mut prepared.load_quietly().unwrap(), &tokens).unwrap();
        assert!(matches!(compare(&decode, &prefill), Verdict::Holds(_)));
        let faults: [fn(&mut Rows); 4] = [
            |rows| rows[7][9] = f32::NAN,
            |rows| rows.iter_mut().step_by(16).for_each(|row| row.reverse()),
            |rows| rows.iter_mut().flatten().for_each(|logit| *logit *= 1.3),
            |rows| rows.rotate_left(1),
        ];
        for (index, fault) in faults.into_iter().enumerate() {
            let mut wrong = decode.clone();
            fault(&mut wrong);
            assert!(matches!(compare(&wrong, &prefill), Verdict::Fails(_)), "fault {index}");
        }
    }

    #[test]
    fn a_split_is_held_to_one_device_in_every_bit() {
        let (mut prepared, tokens) = mini_next(None);
        prepared.options.runner.device = "cpu,cpu".parse().unwrap();
        let mut runner = prepared.load_quietly().unwrap();
        let mut logits = Logits::of(&mut runner, &tokens).unwrap();
        let verdict = |logits: &Logits| against_one_device(&prepared, runner.info(), &tokens, logits).unwrap();
        assert!(matches!(verdict(&logits), Verdict::Holds(_)));
        logits.decode[7][9] = logits.decode[7][9].next_up();
        assert!(matches!(verdict(&logits), Verdict::Fails(_)));
    }

    #[test]
    fn a_device_is_held_to_the_cpu_in_the_layers_that_ram_holds() {
        let wrong = |prepared: &Prepared, tokens: &[u32]| {
            let mut logits = Logits::of(&mut prepared.load_quietly().unwrap(), tokens).unwrap();
            logits.decode.rotate_left(1);
            logits
        };
        let (prepared, tokens) = mini_next(None);
        assert_eq!(layers_within(&prepared.model, 15_000_000), 4);
        let logits = wrong(&prepared, &tokens);
        let (_, verdicts) = against_cpu(prepared.clone(), &tokens, logits).unwrap();
        assert!(matches!(verdicts, [Verdict::Holds(_), Verdict::Fails(_)]), "{verdicts:?}");

        let logits = wrong(&prepared, &tokens);
        let (scope, verdicts) = against_cpu(mini_next(Some(1)).0, &tokens, logits).unwrap();
        assert!(scope.contains("1 of 4") && matches!(verdicts, [Verdict::Holds(_), Verdict::Holds(_)]), "{verdicts:?}");
    }
}
