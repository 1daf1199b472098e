//! Other engines' flags, and what does their job here.
//!
//! They are looked for before parsing, which would read `-hf` as `-h -f`, or `-ngl` as `-n gl`.

use std::ffi::OsString;

/// Flags that are not ours, and the advice for each. A flag with a value here is ours, but not with that value.
const HABITS: [(&[&str], &str); 24] = [
    (&["-c", "--ctx-size", "--max-model-len"], "Use `--max-context N`, such as `--max-context 128k`"),
    (&["-hf", "-hfr", "--hf-repo"], "Use `-m owner/repo:quant`"),
    (&["--native", "--pack"], "Use `-m FILE`, for a GGUF or for the file that `strata pack` makes"),
    (&["-np", "--max-num-seqs"], "Use `--parallel N`, with `strata serve`"),
    (
        &["-ngl", "--n-gpu-layers", "--gpu-layers"],
        "Leave it out: the GPU is filled by itself. `--vram SIZE` limits that, and `--device cpu` avoids it",
    ),
    (
        &[
            "-cmoe",
            "--cpu-moe",
            "-ncmoe",
            "--n-cpu-moe",
            "-ot",
            "--override-tensor",
            "--expert-cache",
            "--vram-reserve-mib",
        ],
        "Leave it out: experts that the GPU has no room for stay in RAM. `--vram SIZE` limits the GPU's share",
    ),
    (&["-mg", "--main-gpu", "-dev"], "Use `--device cuda:N`"),
    (
        &[
            "-ts",
            "--tensor-split",
            "-sm",
            "--split-mode",
            "-tp",
            "--tensor-parallel-size",
            "-pp",
            "--pipeline-parallel-size",
        ],
        "Use `--device all`, or name the cards as in `--device cuda:0,cuda:1`. `--split 20,28` sets their numbers of layers",
    ),
    (&["--jinja"], "Leave it out: the model's chat template is always used"),
    (&["--chat-template-file"], "Use `--chat-template FILE`"),
    (&["-fa", "--flash-attn"], "Leave it out: attention is always fused"),
    (
        &["-ctk", "-ctv", "--cache-type-k", "--cache-type-v", "--kv q8_0", "--kv q4_0", "--kv k8v4"],
        "Use `--kv int8`, which is the one quantised KV cache, or `--kv f16`",
    ),
    (&["-t 3 or more"], "Use `--threads N`. Here `-t` is the temperature; for one above 2, spell out `--temperature`"),
    (&["-tb", "--threads-batch", "--pool-workers"], "Use `--threads N`"),
    (
        &["-b", "--batch-size", "-ub", "--ubatch-size", "--prefill"],
        "Leave it out: the size of a prefill chunk follows from the free memory",
    ),
    (
        &["--no-mmap", "--mlock", "--mmap-experts"],
        "Leave it out. Experts that RAM has no room for are read from the model's files, and `--ram SIZE` limits the RAM",
    ),
    (&["-md", "--model-draft"], "Use `--mtp FILE`"),
    (
        &["--spec-type", "--spec-draft-n-max", "--draft-max"],
        "Drafts are on by default. `--spec N` allows N - 1 at a time",
    ),
    (&["-mm", "--vision"], "A vision tower is found beside the model, or named with `--mmproj FILE`"),
    (&["--ple-gguf"], "An n-gram table is found beside the model, or named with `--ngram-table FILE`"),
    (&["-p", "--prompt"], "Give the prompt in quotes, with no flag"),
    (&["-sys", "--system-prompt"], "Use `--system TEXT`"),
    (&["--n-predict", "--predict", "-n -1"], "Use `-n N`, or leave it out for no limit"),
    (&["--temp", "--repeat-penalty"], "Spell them `--temperature` and `--repetition-penalty`"),
];

/// A message about the first flag of another engine among `arguments`, if there is one.
pub fn find(arguments: &[OsString]) -> Option<String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    words.iter().enumerate().find_map(|(index, word)| {
        let (flag, value) = word.split_once('=').unwrap_or((word, words.get(index + 1).map_or("", |next| next)));
        let is_thread_count = flag == "-t" && value.parse::<u32>().is_ok_and(|count| count > 2);
        let with_value = format!("{flag} {value}");
        let spelling = if is_thread_count { "-t 3 or more" } else { &with_value };
        HABITS.iter().find_map(|(flags, advice)| {
            let typed = if flags.contains(&spelling) { &with_value } else { flags.contains(&flag).then_some(flag)? };
            Some(format!("`{typed}` is from another engine. {advice}."))
        })
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_manual_shows_the_same_table() {
        let row = |(flags, advice): &(&[&str], &str)| {
            let flags: Vec<_> =
                flags.iter().map(|flag| format!("`{flag}`").replace(" 3 or more`", "` with 3 or more")).collect();
            format!("| {} | {advice} |\n", flags.join(", "))
        };
        let table: String = HABITS.iter().map(row).collect();
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md")).unwrap();
        assert!(manual.contains(&table), "docs/cli.md should hold:\n{table}");
    }

    #[test]
    fn the_table_hides_none_of_our_flags_and_names_only_ours() {
        let command = crate::Arguments::command();
        let spellings = |flag: &clap::Arg| {
            [flag.get_long().map(|long| format!("--{long}")), flag.get_short().map(|short| format!("-{short}"))]
        };
        let ours: Vec<_> = command
            .get_subcommands()
            .flat_map(|command| command.get_arguments())
            .flat_map(spellings)
            .flatten()
            .collect();
        for (flags, advice) in HABITS {
            assert!(!flags.iter().any(|flag| ours.iter().any(|own| own == flag)), "{flags:?}");
            let named = advice.split('`').skip(1).step_by(2).filter(|code| code.starts_with('-'));
            named.for_each(|code| assert!(ours.iter().any(|own| code.split(' ').next() == Some(own)), "{code}"));
        }
    }
}
