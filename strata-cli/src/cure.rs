//! The flag to try after a library's error. The libraries know no flags.

use strata_runtime::Error;
use strata_runtime::runner::{RunnerError, TraceError};
use strata_server::ServerError;

pub fn cure(error: &anyhow::Error) -> Option<String> {
    error.chain().find_map(|cause| {
        (cause.downcast_ref().and_then(engine_cure))
            .or_else(|| cause.downcast_ref().and_then(runner_cure))
            .or_else(|| cause.downcast_ref().and_then(device_cure))
            .or_else(|| cause.downcast_ref().and_then(model_cure))
            .or_else(|| cause.downcast_ref().and_then(server_cure))
    })
}

fn engine_cure(error: &Error) -> Option<String> {
    Some(match error {
        Error::ContextOverflow { .. } => "shorten it or raise --max-context".into(),
        Error::OutOfMemory { .. } => "or lower --max-context".into(),
        Error::OptionOutOfRange { name, .. } => format!("change --{}", name.replace('_', "-")),
        Error::CacheFolder { .. } => "choose another with --cache-dir".into(),
        Error::CacheRamTooSmall { .. } => "raise --cache-ram, or leave --cache-dir out".into(),
        Error::NoVisionTower => "give the tower's file with --mmproj".into(),
        Error::NoChatTemplate => "use `strata run --raw`".into(),
        Error::Runner(error) => return runner_cure(error),
        _ => return None,
    })
}

fn runner_cure(error: &RunnerError) -> Option<String> {
    Some(match error {
        RunnerError::TooLittleMemory { .. } => {
            let has_more = strata_kernels::gpus().is_ok_and(|gpus| gpus.len() > 1);
            let elsewhere = if has_more { "`--device all` or `--device cpu`" } else { "`--device cpu`" };
            format!("free some or raise --vram, choose a smaller model, or pass {elsewhere}")
        }
        RunnerError::TooLittleRam { .. } => "make one with `strata pack`, or raise any --ram".into(),
        RunnerError::ContextTooLong { most, .. } => format!("pass --max-context {most} or less"),
        RunnerError::ContextOverflow { .. } => "shorten the input or raise --max-context".into(),
        RunnerError::NoVisionTower => return engine_cure(&Error::NoVisionTower),
        RunnerError::Interrupted(_) => "--threads sets their number".into(),
        RunnerError::BadSplit(_) => "see --device, --split and --vram".into(),
        RunnerError::OnDevice { cause, .. } if matches!(**cause, RunnerError::TooLittleMemory { .. }) => {
            "free some or raise its --vram, give it fewer layers with --split, or leave it out of --device".into()
        }
        RunnerError::OnDevice { cause, .. } => return runner_cure(cause),
        RunnerError::Trace(TraceError::NotCached) => "use a GPU, and on a large one lower --vram".into(),
        RunnerError::Model(error) => return model_cure(error),
        RunnerError::Device(error) => return device_cure(error),
        _ => return None,
    })
}

fn model_cure(error: &strata_model::Error) -> Option<String> {
    Some(match error {
        strata_model::Error::BadPack(_) => "`strata pack` does that".into(),
        strata_model::Error::NoNgramTable { .. } => "--ngram-table FILE names one".into(),
        _ => return None,
    })
}

fn device_cure(error: &strata_kernels::Error) -> Option<String> {
    use strata_kernels::Error::{NoDriver, NoSuchGpu, OldDriver, Threads};
    Some(match error {
        NoDriver | OldDriver(_) => "or pass `--device cpu`".into(),
        NoSuchGpu { .. } => "choose a listed one, or pass `--device cpu`".into(),
        Threads(_) => "ask for fewer with --threads".into(),
        _ => return None,
    })
}

fn server_cure(error: &ServerError) -> Option<String> {
    Some(match error {
        ServerError::Listen { .. } => "choose another with --host or --port".into(),
        ServerError::Exposed(_) => {
            "set --api-key or STRATA_API_KEY, or pass --allow-unauthenticated to serve anyone".into()
        }
        _ => return None,
    })
}
