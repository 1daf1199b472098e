//! Bad input gets one clear message with the way out, a non-zero exit and no panic.

use std::fs;

use crate::{Outcome, Sandbox, fixture, mini_next, patched};

fn run_model(sandbox: &Sandbox, path: &str) -> Outcome {
    sandbox.run(&["run", "-m", path, "-n", "4", "Hello!"])
}

fn run_patched(marker: &str, skip: usize, bytes: &[u8]) -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.write("patched.gguf", patched(marker, skip, bytes));
    run_model(&sandbox, "patched.gguf")
}

/// After this matrix's name come its rank (4 bytes), two lengths (8 each), type (4) and offset (8).
const MATRIX: &str = "blk.0.attn_gate.weight";

#[test]
fn a_missing_or_truncated_shard() {
    let sandbox = Sandbox::new();
    let names = sandbox.write_shards("m");
    run_model(&sandbox, names[1]).ok();

    let second = fs::read(sandbox.path(names[1])).unwrap();
    for length in [second.len() - 1000, 100, 0] {
        sandbox.write(names[1], &second[..length]);
        run_model(&sandbox, names[0]).fails(&[names[1], "download"]);
    }
    fs::remove_file(sandbox.path(names[1])).unwrap();
    run_model(&sandbox, names[0]).fails(&[names[1], "missing"]);
}

#[test]
fn something_else_in_place_of_a_model() {
    let sandbox = Sandbox::new();
    sandbox.write("page.gguf", "<!DOCTYPE html><html><body>Sign in</body></html>");
    run_model(&sandbox, "page.gguf").fails(&["web page", "/resolve/"]);
    sandbox.write("pointer.gguf", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");
    run_model(&sandbox, "pointer.gguf").fails(&["LFS pointer", "git lfs pull"]);
    run_model(&sandbox, "absent.gguf").fails(&["absent.gguf", "No such file"]);
    run_model(&sandbox, "llama").fails(&["no such file", "smollm2"]);
    fs::create_dir(sandbox.path("models")).unwrap();
    run_model(&sandbox, "models").fails(&["holds no model"]);
    run_model(&sandbox, "models/typo").fails(&["models/typo", "No such file"]);
}

#[test]
fn an_unknown_type_or_architecture() {
    run_patched(MATRIX, 20, &200u32.to_le_bytes()).fails(&[MATRIX, "200"]);
    run_patched("general.architecture", 12, b"mamba999").fails(&["mamba999", "qwen4exp"]);
}

#[test]
fn a_tensor_of_the_wrong_shape() {
    run_patched(MATRIX, 12, &64u64.to_le_bytes()).fails(&[MATRIX, "shape"]);
}

#[test]
fn counts_and_offsets_beyond_the_file() {
    let huge = (1u64 << 60).to_le_bytes();
    // The counts of tensors and of keys, an array's length, a tensor's length and its offset.
    for (marker, skip) in [("GGUF", 4), ("GGUF", 12), ("tokenizer.ggml.tokens", 8), (MATRIX, 12), (MATRIX, 24)] {
        run_patched(marker, skip, &huge).fails(&["patched.gguf", "download"]);
    }
}

#[test]
fn a_draft_file_for_another_model() {
    let (model, draft) = (fixture("conformance/qwen4exp.gguf"), fixture("mini-next/mtp-mini-next-q8_0.gguf"));
    Sandbox::new().run(&["run", "-m", &model, "--mtp", &draft, "Hello!"]).fails(&["mtp-mini-next-q8_0.gguf"]);
}

#[test]
fn a_picture_for_a_model_without_a_tower() {
    let picture = fixture("conformance/vision.png");
    Sandbox::new().run(&["run", "-m", &mini_next(), "--image", &picture, "What is this?"]).fails(&["--mmproj"]);
}

#[test]
fn bad_token_files() {
    let sandbox = Sandbox::new();
    for (ids, phrases) in
        [("[1, 3072]", ["3072", "out of range"]), ("[1, -2]", ["ids.json", "-2"]), ("1 2", ["JSON", "[760"])]
    {
        sandbox.write("ids.json", ids);
        for command in ["run", "score"] {
            sandbox.run(&[command, "-m", &mini_next(), "--tokens", "ids.json"]).fails(&phrases);
        }
    }
}

#[test]
fn a_prompt_beyond_the_context() {
    let (sandbox, text) = (Sandbox::new(), "word ".repeat(300));
    sandbox.write("text", &text);
    let model = ["-m", &mini_next(), "--max-context", "256"];
    sandbox.run(&[&["run", &text], &model[..]].concat()).fails(&["256", "--max-context"]);
    sandbox
        .run(&[&["score", "--text", "text", "--logits", "out.npy"], &model[..]].concat())
        .fails(&["256", "--max-context"]);
    assert!(!sandbox.path("out.npy").exists());
}

#[test]
fn a_gpu_that_is_not_there() {
    let outcome = Sandbox::new().run(&["run", "-m", &mini_next(), "--device", "cuda:99", "Hello!"]);
    // The cause depends on the machine and the build: no driver, no such GPU, or no CUDA code.
    let cause = strata_kernels::Device::cuda(99).err().unwrap().to_string();
    outcome.fails(&[&cause, if cause.contains("without nvcc") { "cargo xtask setup" } else { "--device cpu" }]);
    assert!(!cause.contains("--"), "a library names no flag: {cause}");
}

#[test]
fn an_old_driver() {
    let sandbox = Sandbox::new();
    sandbox.write("driver.c", "int cuDriverGetVersion(int* version) { *version = 12040; return 0; }");
    let mut compile = std::process::Command::new("cc");
    compile.args(["-shared", "-o", "libcuda.so", "driver.c"]).current_dir(sandbox.path(""));
    assert!(compile.status().unwrap().success());
    let run = |device| {
        let mut command = sandbox.command(&["run", "-m", &mini_next(), "--device", device, "-n", "4", "Hello!"]);
        Outcome::of(command.env("LD_LIBRARY_PATH", sandbox.path("")), b"")
    };
    run("cuda").fails(&["CUDA 12.4", "580"]);
    let fallback = run("auto");
    fallback.ok();
    assert!(fallback.stderr.contains("warning: running on the CPU"));
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_memory_on_cuda() {
    let arguments = ["run", "-m", &mini_next(), "--device", "cuda", "--vram", "8MiB", "Hello!"];
    Sandbox::new().run(&arguments).fails(&["GPU memory", "--vram"]);
}

#[test]
fn a_closed_stdout_ends_quietly() {
    let (sandbox, model) = (Sandbox::new(), mini_next());
    for arguments in
        [&["run", "-m", &model, "Count from 1 to 200"][..], &["inspect", "-m", &model], &["completions", "zsh"]]
    {
        let (_, writer) = std::io::pipe().unwrap();
        let outcome = Outcome::of(sandbox.command(arguments).stdout(writer), b"");
        assert!(outcome.code == Some(141) && !outcome.stderr.contains("error"), "{outcome:?}");
    }
}
