//! What each command prints when all is well.

use std::fs;

use serde_json::Value;

use crate::{Outcome, Sandbox, fixture, mini_next, patched};

fn greedy(sandbox: &Sandbox, arguments: &[&str], stdin: &[u8]) -> Outcome {
    Outcome::of(sandbox.command(&["run", "-m", &mini_next(), "-t", "0"]).args(arguments), stdin)
}

#[test]
fn only_the_answer_goes_to_stdout() {
    let outcome = greedy(&Sandbox::new(), &["What is the capital of France?"], b"");
    assert_eq!(outcome.ok(), "The capital of France is Paris.\n");
    for phrase in ["device:", "context:", "France", "drafts accepted"] {
        assert!(outcome.stderr.contains(phrase), "{phrase} in {}", outcome.stderr);
    }
}

#[test]
fn drafts_change_no_text() {
    let sandbox = Sandbox::new();
    for temperature in ["0", "1.5"] {
        let story = |spec| {
            let flags = ["--seed", "7", "-n", "80", "--no-think", "--spec", spec, "-t", temperature];
            sandbox.run(&[&["run", "-m", &mini_next(), "Tell me a story"], &flags[..]].concat())
        };
        let (plain, drafted) = (story("1"), story("4"));
        assert_eq!(plain.ok(), drafted.ok());
        assert!(!plain.stderr.contains("drafts") && drafted.stderr.contains("drafts"));
    }
}

#[test]
fn a_prompt_reads_the_same_however_it_was_saved() {
    let (sandbox, text) = (Sandbox::new(), "Repeat: one\ntwo three\n");
    let answer = |bytes: &[u8]| greedy(&sandbox, &["--no-think"], bytes);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
        assert_eq!(answer(bytes).ok(), "one\ntwo three\n");
    }
    answer(b"caf\xe9").fails(&["not UTF-8"]);
    answer(&utf16[2..]).fails(&["not UTF-8"]);
    answer(b" \n").fails(&["no prompt"]);
}

#[test]
fn a_prompt_comes_from_files_and_unquoted_words() {
    let sandbox = Sandbox::new();
    sandbox.write("start.txt", "\u{feff}Repeat: one");
    let outcome = greedy(&sandbox, &["--no-think", "--file", "start.txt", "-f", "-", "three", "four"], b"two");
    assert_eq!(outcome.ok(), "one\ntwo\nthree four\n");
    greedy(&sandbox, &["-f", "absent.txt"], b"").fails(&["absent.txt"]);
}

#[test]
fn a_model_may_be_named_without_its_flag() {
    let sandbox = Sandbox::new();
    assert!(sandbox.run(&["run", &mini_next(), "-t", "0", "What is 7 + 5?"]).ok().contains("12"));
    assert!(sandbox.run(&["inspect", &fixture("mini-next")]).ok().contains("qwen4exp"));
    sandbox.run(&["run", "smollm2", "Hello!"]).fails(&["SmolLM2", "not downloaded"]);
}

#[test]
fn chat_retries_and_goes_on_after_an_answer_that_was_cut_short() {
    let arguments = ["chat", "-m", &mini_next(), "-t", "0", "--no-think", "-n", "5"];
    let outcome =
        Outcome::of(&mut Sandbox::new().command(&arguments), b"Count from 1 to 60\n/retry\n/nonsense\nHello!\n");
    let lines: Vec<_> = outcome.ok().lines().collect();
    assert!(lines.len() == 3 && lines[0].starts_with("1, 2") && lines[0] == lines[1], "{outcome:?}");
    assert!(outcome.stderr.contains("cut off") && outcome.stderr.contains("/clear"));
}

#[test]
fn chat_remembers_earlier_turns_until_cleared() {
    let script = b"My name is Grace.\nWhat is my name?\n/clear\nWhat is my name?\n";
    let outcome = Outcome::of(&mut Sandbox::new().command(&["chat", "-m", &mini_next(), "-t", "0"]), script);
    let knows: Vec<_> = outcome.ok().lines().map(|line| line.contains("Grace")).collect();
    assert_eq!(knows, [true, true, false], "{}", outcome.stdout);
    assert!(outcome.stderr.contains("cached"));
}

fn check_score(device: &str) {
    let (sandbox, name) = (Sandbox::new(), |ending| fixture(&format!("conformance/qwen4exp.{ending}")));
    let saved = |flag, count| {
        let files = ["-m", &name("gguf"), "--tokens", &name("tokens.json"), "--logits", "out.npy"];
        let outcome = sandbox.run(&[&["score", "--device", device, flag, count], &files[..]].concat());
        assert!(outcome.ok().starts_with("perplexity "));
        fs::read(sandbox.path("out.npy")).unwrap()
    };
    let (expected, chunks, windows) =
        (fs::read(name("logits.npy")).unwrap(), saved("--chunk", "64"), saved("--window", "8"));
    assert!(chunks == saved("--chunk", "7") && windows == saved("--window", "3"));
    for actual in [chunks, windows] {
        assert_eq!((&actual[..128], actual.len()), (&expected[..128], expected.len()), "NumPy's own header and size");
        let floats = |bytes: &[u8]| bytemuck::pod_collect_to_vec::<_, f32>(&bytes[128..]);
        let pairs = floats(&actual).into_iter().zip(floats(&expected));
        let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b).powi(2), size + b * b));
        assert!((error / size).sqrt() < 0.015, "{}", (error / size).sqrt());
    }
}

#[test]
fn score_compares_with_saved_logits() {
    let (sandbox, name) = (Sandbox::new(), |ending| fixture(&format!("conformance/qwen4exp{ending}")));
    let (model, tokens) = (name(".gguf"), name(".tokens.json"));
    let against =
        |saved: &str| sandbox.run(&["score", "--device", "cpu", "-m", &model, "--tokens", &tokens, "--against", saved]);
    let figures = |saved: &str| {
        let outcome = against(saved);
        let figure = |label| outcome.ok().lines().find_map(|line| line.strip_prefix(label)).unwrap();
        ["KL divergence ", "top-1 agreement "].map(|label| figure(label).trim_end_matches('%').parse::<f64>().unwrap())
    };
    let sound = fs::read(name(".logits.npy")).unwrap();
    let with = |change: fn(f32) -> f32| {
        let values: Vec<_> = bytemuck::pod_collect_to_vec::<_, f32>(&sound[128..]).into_iter().map(change).collect();
        [&sound[..128], bytemuck::cast_slice(&values)].concat()
    };
    sandbox.write("negated.npy", with(|logit| -logit));
    let ([near, mostly], [far, never]) = (figures(&name(".logits.npy")), figures("negated.npy"));
    assert!(near < 1e-3 && mostly > 90.0 && far > 0.5 && never == 0.0, "{near}, {mostly}, {far}, {never}");

    sandbox.write("short.npy", &sound[..sound.len() - 4]);
    sandbox.write("nan.npy", with(|_| f32::NAN));
    against("short.npy").fails(&["short.npy is cut short"]);
    against("nan.npy").fails(&["values that are not logits"]);
    against(&tokens).fails(&["is not a NumPy file"]);
    against(&fixture("conformance/vision.rows.npy")).fails(&["does not have", "rows of 416 logits"]);
}

#[test]
fn score_saves_the_reference_logits() {
    check_score("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn score_saves_the_reference_logits_on_cuda() {
    check_score("cuda");
}

#[test]
fn bench_prints_only_the_chosen_measurements_as_json() {
    let flags =
        ["--json", "--profile", "--prompts", "32", "--streams", "1", "--stream-prompt", "8", "-n", "8", "--spec", "1"];
    let outcome = Sandbox::new().run(&[&["bench", "-m", &mini_next()], &flags[..]].concat());
    let report: Value = serde_json::from_str(outcome.ok()).unwrap();
    let kinds: Vec<_> = report["measurements"].as_array().unwrap().iter().map(|entry| &entry["kind"]).collect();
    assert_eq!(kinds, ["prompt", "profile", "generation"]);
}

#[test]
fn bench_imitates_a_smaller_pc_or_refuses() {
    let model = mini_next();
    let bench = |flags: &[&str]| {
        Sandbox::new().run(&[&["bench", "-m", &model, "--device", "cpu", "--json", "--prompts", "8"], flags].concat())
    };
    let report: Value = serde_json::from_str(bench(&["--instruction-set", "portable"]).ok()).unwrap();
    assert_eq!(report["instruction_set"], "portable");
    assert!(bench(&["--instruction-set", "neon"]).stderr.contains("instruction sets are: portable"));
    bench(&["--multiprocessors", "48"]).fails(&["only a GPU"]);
}

#[test]
fn bench_obeys_each_flag_or_names_what_is_wrong() {
    let model = mini_next();
    let bench = |flags: &str| {
        let flags = flags.split(' ').map(|flag| if flag == "1,_2" { "1, 2" } else { flag });
        Sandbox::new().run(&Vec::from_iter(["bench", "-m", &model, "--device", "cpu"].into_iter().chain(flags)))
    };
    for (flags, words) in [
        ("--prompts 16 --rows 4", "need --depths"),
        ("--prompts 16 -n 4", "need --streams"),
        ("--streams 1 --profile", "needs --prompts or --depths"),
        ("--streams 129", "1 to 128 streams"),
        ("--streams 1 -n 99999", "reply of 99999"),
    ] {
        bench(flags).fails(&[words]);
    }
    assert!(bench("--max-context 64").ok().contains("generating"));
    assert!(bench("--depths 16 --rows 1,_2").ok().contains("window of 2 at 16, 1 draft steps"));
    assert!(!bench("--depths 16 --rows 4 --spec 2").ok().contains("draft steps"));
}

#[test]
fn inspect_describes_the_layers_and_finds_the_draft_file() {
    let outcome = Sandbox::new().run(&["inspect", "-m", &fixture("mini-next"), "--tensors"]);
    for phrase in ["qwen4exp", "3 × gated delta net", "4 of 16 experts", "mtp-mini-next-q8_0.gguf", "token_embd.weight"]
    {
        assert!(outcome.ok().contains(phrase), "{phrase} in {}", outcome.stdout);
    }
}

#[test]
fn inspect_lists_the_header_of_any_gguf() {
    let sandbox = Sandbox::new();
    sandbox.write("other.gguf", &patched("general.architecture", 12, b"mamba999")[..1 << 20]);
    let outcome = sandbox.run(&["inspect", "other.gguf", "--metadata", "--tensors"]);
    assert!(outcome.ok().contains(r#"general.architecture = String("mamba999")"#), "{outcome:?}");
    assert!(outcome.stdout.contains("token_embd.weight") && outcome.stderr.contains("warning:"));
    assert!(
        sandbox.run(&["inspect", &fixture("conformance/qwen4exp-mmproj.gguf"), "--metadata"]).ok().contains("clip")
    );
    assert_eq!(sandbox.run(&["inspect", "--metadata", "--tensors", "other.gguf"]).ok(), outcome.stdout);
    sandbox.run(&["inspect", "other.gguf"]).fails(&["--metadata"]);
}

#[test]
fn a_chat_template_may_come_in_its_json_file() {
    let (sandbox, model) = (Sandbox::new(), strata_model::Model::open(mini_next()).unwrap());
    let source = model.chat_template().unwrap().unwrap().source().to_owned();
    sandbox.write("chat_template.json", serde_json::json!({"chat_template": source}).to_string());
    let replaced = greedy(&sandbox, &["--chat-template", "chat_template.json", "Hello!"], b"");
    assert_eq!(replaced.ok(), greedy(&sandbox, &["Hello!"], b"").ok());
    sandbox.write("other.json", r#"{"messages": []}"#);
    greedy(&sandbox, &["--chat-template", "other.json", "Hello!"], b"").fails(&["other.json", "chat_template"]);
}

#[test]
fn a_pack_answers_like_its_model_and_keeps_its_draft_layer() {
    let (sandbox, question) = (Sandbox::new(), "Tell me a joke.");
    sandbox.run(&["pack", "-m", &mini_next(), "-o", "mini.pack.gguf"]).ok();
    let packed = sandbox.run(&["run", "-m", "mini.pack.gguf", "-t", "0", question]);
    assert_eq!(packed.ok(), greedy(&sandbox, &[question], b"").ok());
    assert!(packed.stderr.contains("with a draft layer"));

    fs::copy(mini_next(), sandbox.path("own.gguf")).unwrap();
    sandbox.run(&["pack", "-m", "own.gguf", "-o", "./own.gguf"]).fails(&["own.gguf", "one of the inputs"]);
}

#[test]
fn doctor_reports_the_machine_and_a_next_step() {
    let outcome = Sandbox::new().run(&["doctor"]);
    for start in
        ["GPU", "CPU", "RAM", "Disk", "flash-next:q2_0", "qwen3.5-4b", "Forecast", "Start with: strata chat -m "]
    {
        assert!(outcome.ok().lines().any(|line| line.starts_with(start)), "{start} in {}", outcome.stdout);
    }
}

#[test]
fn completions_know_the_flags() {
    assert!(Sandbox::new().run(&["completions", "bash"]).ok().contains("--max-context"));
}
