//! Which GPUs to compile for. A target is a compute capability such as `86` or `90a`, or PTX such as `75-ptx`.

/// Every card's own code. PTX serves the rest: the newest for cards to come, and the oldest for any other.
pub const ALL: &str = "75,80,86,89,90a,100,120,75-ptx,120-ptx";

/// Runs on every supported GPU, after the driver has compiled it.
const PORTABLE: &str = "75-ptx";

/// The targets for the cards that nvidia-smi lists, by their compute capabilities, one to a line.
pub fn of_cards(listed: &str) -> String {
    let mut found: Vec<u32> = listed.lines().filter_map(|line| line.trim().replace('.', "").parse().ok()).collect();
    found.sort_unstable();
    let target = |architecture: u32| match architecture {
        ..75 => None,
        90 => Some("90a".to_owned()),
        // CUDA 13.0 knows of no later card.
        122.. => Some("120-ptx".to_owned()),
        _ => Some(architecture.to_string()),
    };
    let mut targets: Vec<_> = found.into_iter().filter_map(target).collect();
    targets.dedup();
    if targets.is_empty() { PORTABLE.to_owned() } else { targets.join(",") }
}

/// Whether the nvcc that prints this version is known to compile one of the targets wrongly. That is reported of
/// CUDA 13.2.0 and 13.2.1 for sm_120, whose compilers number themselves as below.
pub fn is_miscompiled(targets: &str, version: &str) -> bool {
    let is_faulty = version.split_whitespace().any(|word| ["V13.2.51", "V13.2.78"].contains(&word));
    is_faulty && targets.split(',').any(|target| target.trim().starts_with("12"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_gets_code_that_nvcc_can_make() {
        assert_eq!(of_cards("12.0\r\n8.6\r\n6.1\r\n8.6\r\n9.0\r\n"), "86,90a,120");
        assert_eq!(of_cards("13.0\n14.2\n"), "120-ptx");
        assert_eq!([of_cards(""), of_cards("6.1\n"), of_cards("No devices were found\n")], [PORTABLE; 3]);
    }

    #[test]
    fn two_compilers_are_refused_for_sm_120_alone() {
        let refused = |targets, number| is_miscompiled(targets, &format!("tools, release 13.2, V{number}\nBuild"));
        assert!(refused(ALL, "13.2.51") && refused("86, 120", "13.2.78") && refused("121", "13.2.78"));
        assert!(!refused(ALL, "13.2.86") && !refused(ALL, "13.0.88") && !refused("86,90a,100", "13.2.51"));
    }
}
