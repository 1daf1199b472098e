//! The flag to try after a library's error. The libraries know no flags.

use strata_runtime::Error;

pub fn cure(error: &anyhow::Error) -> Option<String> {
    error.chain().find_map(|cause| engine_cure(cause.downcast_ref()?))
}

fn engine_cure(error: &Error) -> Option<String> {
    Some(match error {
        Error::ContextOverflow { .. } => "shorten it or raise --max-context".into(),
        Error::OutOfMemory { .. } => "or lower --max-context".into(),
        Error::OptionOutOfRange { name, .. } => format!("change --{}", name.replace('_', "-")),
        Error::NoVisionTower => "give the tower's file with --mmproj".into(),
        Error::NoChatTemplate => "use `strata run --raw`".into(),
        _ => return None,
    })
}
