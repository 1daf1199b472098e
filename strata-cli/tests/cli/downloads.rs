//! `pull`, `list`, `rm` and models by name, against a hub that misbehaves.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use strata_model::Model;

use crate::mock_hub::{COMMIT, Fault, MockHub};
use crate::{Outcome, Sandbox, fixture, mini_next, patched};

const FLASH_NEXT: &str = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF";
const DRAFT: &str = "mini-next/mtp-mini-next-q8_0.gguf";
const TOWER: &str = "conformance/qwen4exp-mmproj.gguf";

struct Setup {
    sandbox: Sandbox,
    hub: MockHub,
}

/// A model that runs. Each variant has bytes of its own.
fn model(variant: u8) -> Vec<u8> {
    patched("general.name", 12, &[b'a' + variant])
}

fn fixture_bytes(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

impl Setup {
    /// The hub holds `me/model:q8_0`.
    fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        let hub = MockHub::start();
        hub.add("me/model", "model-Q8_0.gguf", &model(0));
        hub.state().faults.extend(faults);
        Self { sandbox: Sandbox::new(), hub }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.hub.endpoint).env("HF_TOKEN", "secret");
        for name in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments), b"")
    }

    /// Puts a file in the cache as another program might, and gives its path.
    fn plant(&self, repo: &str, name: &str, bytes: &[u8]) -> std::path::PathBuf {
        let folder = self.sandbox.path(&format!("home/hub/models--{}/snapshots/{COMMIT}", repo.replace('/', "--")));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), bytes).unwrap();
        folder.join(name)
    }

    /// The bytes of the model that `pull` names.
    fn pull(&self) -> Vec<u8> {
        fs::read(self.run(&["pull", "me/model:q8_0"]).ok().trim()).unwrap()
    }

    fn names(&self) -> Vec<String> {
        self.run(&["list"]).ok().lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
    }
}

#[test]
fn a_pull_makes_the_standard_cache_layout() {
    let setup = Setup::new([]);
    assert!(setup.pull() == model(0));
    let repo = setup.sandbox.path("home/hub/models--me--model");
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
    let blob = fs::read_link(repo.join("snapshots").join(COMMIT).join("model-Q8_0.gguf")).unwrap();
    assert_eq!((blob.parent().unwrap(), blob.file_name().unwrap().len()), (Path::new("../../blobs"), 64));
    assert_eq!(setup.names(), ["me/model:q8_0"]);

    setup.pull();
    assert_eq!(setup.hub.offsets(), [0], "a second pull fetches nothing");
    setup.run(&["rm", "me/model:q8_0"]).ok();
    assert!(!repo.exists());
    setup.run(&["rm", "me/model:q8_0"]).fails(&["not downloaded", "strata list"]);
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage_host() {
    let setup = Setup::new([]);
    setup.pull();
    assert_eq!(setup.hub.offsets(), [0]);
    for seen in &setup.hub.state().seen {
        assert_eq!(seen.token.as_deref(), (!seen.path.starts_with("/storage/")).then_some("secret"), "{seen:?}");
    }
}

#[test]
fn a_cut_download_resumes() {
    let setup = Setup::new([Fault::CutAfter(3000), Fault::Status(503), Fault::CutAfter(1000)]);
    assert!(setup.pull() == model(0));
    assert_eq!(setup.hub.offsets(), [0, 3000, 3000, 4000]);
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_bytes() {
    assert!(Setup::new([Fault::CutAfter(3000), Fault::IgnoreRange]).pull() == model(0));
}

#[test]
fn a_dead_download_gives_up_and_the_next_run_resumes_it() {
    let setup = Setup::new([3000, 0, 0, 0, 0, 0].map(Fault::CutAfter));
    setup.run(&["pull", "me/model"]).fails(&["model-Q8_0.gguf", "again to resume"]);
    assert!(setup.run(&["list"]).stderr.contains("unfinished download of 3.00 kB"));
    assert!(setup.pull() == model(0));
    assert_eq!(setup.hub.offsets().last(), Some(&3000));
}

#[test]
fn rm_drops_only_its_own_unfinished_download() {
    let setup = Setup::new([]);
    setup.pull();
    setup.hub.add("me/model", "model-Q4_0.gguf", &model(1));
    setup.hub.state().faults.extend([Fault::CutAfter(3000), Fault::Status(403)]);
    setup.run(&["pull", "me/model:q4_0"]).fails(&["403"]);
    for (name, is_left) in [("me/model:q8_0", true), ("me/model:q4_0", false)] {
        setup.run(&["rm", name]).ok();
        assert_eq!(setup.run(&["list"]).stderr.contains("unfinished"), is_left);
    }
}

#[test]
fn rm_refuses_a_name_that_fits_two_models() {
    let setup = Setup::new([]);
    setup.pull();
    setup.hub.add("me/model", "model-Q4_0.gguf", &model(1));
    setup.run(&["pull", "me/model:q4_0"]).ok();
    setup.run(&["rm", "me/model"]).fails(&["me/model:q4_0, me/model:q8_0"]);
    assert_eq!(setup.names(), ["me/model:q4_0", "me/model:q8_0"]);
}

#[test]
fn wrong_bytes_are_never_kept() {
    let setup = Setup::new([Fault::CutAfter(3000), Fault::WrongBytes]);
    setup.run(&["pull", "me/model"]).fails(&["checksum", "again"]);
    assert!(setup.names().is_empty());
    assert!(setup.pull() == model(0));
    assert_eq!(setup.hub.offsets(), [0, 3000, 0]);
}

#[test]
fn size_and_room_are_settled_before_any_byte() {
    let setup = Setup::new([]);
    setup.hub.state().files[0].size = 1 << 60;
    setup.run(&["pull", "me/model"]).fails(&["free", "HF_HOME"]);
    setup.hub.state().files[0].size = 2_100_000_000;
    let outcome = setup.run(&["run", "-m", "me/model", "Hello!"]);
    outcome.fails(&["--yes"]);
    assert!(outcome.stderr.contains("2.10 GB to download") && setup.hub.offsets().is_empty());
}

#[test]
fn unknown_names_say_what_there_is() {
    let setup = Setup::new([]);
    setup.run(&["pull", "me/model:q4_0"]).fails(&["me/model:q8_0"]);
    setup.run(&["pull", "me/other"]).fails(&["404", "HF_TOKEN"]);
    setup.run(&["pull", "flash-next:q9"]).fails(&["q2_0, iq2_xs"]);
}

#[test]
fn a_listing_cannot_name_a_path_outside_the_cache() {
    let setup = Setup::new([]);
    setup.hub.add("me/other", "../../../../escaped.gguf", b"x");
    setup.run(&["pull", "me/other"]).fails(&["HF_ENDPOINT"]);
    assert!(setup.hub.offsets().is_empty());
}

#[test]
fn quantisations_share_their_table_and_the_pinned_draft_layer() {
    let setup = Setup::new([]);
    for quant in ["Q2_0", "IQ3_S"] {
        for shard in setup.sandbox.write_shards(quant) {
            let path = format!("{quant}/Qwen3.8-Flash-Next-GSQ-RCO-{quant}{}", &shard[1..]);
            setup.hub.add(FLASH_NEXT, &path, &fs::read(setup.sandbox.path(shard)).unwrap());
        }
    }
    let without_draft = setup.run(&["pull", "flash-next"]);
    assert!(without_draft.ok().contains("Q2_0-00001") && without_draft.stderr.contains("warning:"));
    assert_eq!(setup.hub.offsets().len(), 2);

    let (repo, draft) = ("unsloth/Qwen3.8-Flash-Next-GGUF", "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf");
    setup.hub.add(repo, draft, &fixture_bytes(DRAFT));
    setup.run(&["pull", "flash-next:IQ3_S"]).ok();
    assert_eq!(setup.hub.offsets().len(), 4, "only the new first shard and the draft layer are fetched");
    assert!(setup.hub.state().seen.iter().all(|seen| !seen.path.ends_with("/revision/main")));
    assert_eq!(setup.names(), ["flash-next:q2_0", "flash-next:iq3_s"]);

    setup.run(&["rm", "flash-next"]).ok();
    assert!(setup.sandbox.run(&["inspect", "flash-next:iq3_s"]).ok().contains(draft));
    setup.run(&["rm", "flash-next:iq3_s"]).ok();
    let left: Vec<_> =
        fs::read_dir(setup.sandbox.path("home/hub")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, [".locks"]);
}

#[test]
fn a_repository_brings_its_draft_layer_and_keeps_it_for_its_last_model() {
    let setup = Setup::new([]);
    setup.hub.add("me/model", "model-Q4_0.gguf", &model(1));
    setup.hub.add("me/model", "draft/model-mtp-Q8_0.gguf", &fixture_bytes(DRAFT));
    setup.hub.add("me/model", "dflash-model-Q8_0.gguf", b"another engine's");
    setup.pull();
    setup.run(&["pull", "me/model:q4_0"]).ok();
    assert_eq!(setup.hub.offsets().len(), 3);
    setup.run(&["rm", "me/model:q8_0"]).ok();
    assert!(setup.sandbox.run(&["run", "me/model", "-n", "4", "Hello!"]).stderr.contains("with a draft layer"));
    setup.run(&["rm", "me/model"]).ok();
    assert!(!setup.sandbox.path("home/hub/models--me--model").exists());
}

#[test]
fn a_repository_brings_its_tower() {
    let (setup, weights) = (Setup::new([]), Model::open(fixture("conformance/qwen4exp.gguf")).unwrap());
    // This fixture has a tower and no tokenizer, so it is given a tokenizer's keys.
    let (mut metadata, donor) = (weights.metadata().clone(), Model::open(mini_next()).unwrap());
    let mut tokens: Vec<&str> = donor.metadata().require("tokenizer.ggml.tokens").unwrap();
    tokens.truncate(weights.vocabulary);
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "qwen35");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", vec![1; weights.vocabulary]);
    metadata.set("tokenizer.ggml.merges", Vec::<&str>::new());
    crate::write_gguf(setup.sandbox.path("seeing.gguf"), metadata, weights.tensors());
    setup.hub.add("me/seeing", "seeing-F16.gguf", &fs::read(setup.sandbox.path("seeing.gguf")).unwrap());
    setup.hub.add("me/seeing", "AUX/mmproj-seeing-F16.gguf", &fixture_bytes(TOWER));
    let pulled = setup.run(&["pull", "me/seeing:f16"]);
    assert!(pulled.stderr.contains("Ready. Try: strata run -m me/seeing:f16 --raw"), "{pulled:?}");
    assert!(setup.sandbox.run(&["inspect", "me/seeing"]).ok().contains("AUX/mmproj-seeing-F16.gguf"));
}

#[test]
fn a_companion_that_does_not_fit_is_warned_of_and_left_out() {
    let setup = Setup::new([]);
    setup.hub.add("me/model", "mtp-model-Q8_0.gguf", &fixture_bytes("conformance/qwen35.gguf"));
    setup.hub.add("me/model", "mmproj-model-F16.gguf", &model(2));
    let outcome = setup.run(&["pull", "me/model"]);
    for phrase in ["without a draft layer", "without a vision tower", "Ready"] {
        assert!(outcome.stderr.contains(phrase), "{phrase} in {outcome:?}");
    }
    assert_eq!(setup.hub.offsets().len(), 1);

    setup.plant("me/model", "model-draft-Q8_0.gguf", b"GGUF and then nothing");
    let outcome = setup.sandbox.run(&["run", "me/model", "-t", "0", "What is 7 + 5?"]);
    assert!(outcome.ok().contains("12") && outcome.stderr.contains("warning: leaving out a draft layer"));
}

#[test]
fn what_cannot_run_is_refused_by_its_header() {
    let setup = Setup::new([]);
    let matrix = "blk.0.attn_gate.weight";
    let files = [
        (patched("general.architecture", 12, b"mamba999"), "mamba999"),
        (patched("tokenizer.ggml.model", 12, b"rwkv"), "rwkv"),
        (patched("tokenizer.ggml.pre", 12, b"jais-9"), "jais-9"),
        (patched(matrix, 20, &200u32.to_le_bytes()), matrix),
        (patched("blk.3.ffn_down_", 0, b"?"), "blk.3.ffn_down_"),
        (patched("general.sampling.temp", 4, &f32::NAN.to_le_bytes()), "general.sampling.temp"),
        (model(0)[..5 << 20].to_vec(), "truncated"),
        (fixture_bytes(DRAFT), "draft"),
        (fixture_bytes(TOWER), "tower"),
    ];
    for (index, (bytes, cause)) in files.into_iter().enumerate() {
        let repo = format!("me/bad{index}");
        setup.hub.add(&repo, "bad-Q8_0.gguf", &bytes);
        setup.run(&["pull", &repo]).fails(&["not downloaded", "bad-Q8_0.gguf", cause]);
    }
    assert!(setup.hub.offsets().is_empty() && !setup.sandbox.path("home").exists());
    assert!(setup.hub.state().seen.iter().all(|seen| seen.last.is_none_or(|last| last < 1 << 20)));
}

#[test]
fn a_safetensors_repository_is_refused_by_its_configuration() {
    let setup = Setup::new([]);
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        setup.hub.add("me/folder", file, br#"{"model_type": "bert"}"#);
    }
    setup.run(&["pull", "me/folder"]).fails(&["not downloaded", "bert"]);
    assert!(setup.hub.offsets().is_empty() && !setup.sandbox.path("home").exists());
}

#[test]
fn pull_is_not_ready_with_a_model_that_is_cut_short() {
    let setup = Setup::new([]);
    setup.hub.add("me/short", "short.gguf", &model(0)[..5_000_000]);
    let outcome = setup.run(&["pull", "me/short"]);
    outcome.fails(&["truncated"]);
    assert!(!outcome.stderr.contains("Ready"));
    setup.plant("me/cached", "cached.gguf", &model(0)[..5_000_000]);
    setup.sandbox.run(&["pull", "me/cached"]).fails(&["cannot run", "truncated"]);
}

#[test]
fn a_page_in_place_of_the_file_spoils_nothing() {
    let pages = [
        Fault::Page("content-type: text/html; charset=utf-8\r\n", "Sign in"),
        Fault::Page("", "\n<!DOCTYPE html><html>Sign in</html>"),
        Fault::Page("", r#"{"error": "blocked"}"#),
    ];
    let setup = Setup::new([Fault::Page("", "<html>"), Fault::CutAfter(4)].into_iter().chain(pages));
    assert!(setup.pull() == model(0));
    assert_eq!(setup.hub.offsets(), [0, 0, 4, 4, 4, 4]);
}

#[test]
fn an_address_names_its_file_and_revision() {
    let setup = Setup::new([]);
    setup.hub.add("me/model", "model-Q4_0.gguf", &model(1));
    let address =
        |revision| format!("https://huggingface.co/me/model/resolve/{revision}/model-Q4_0.gguf?download=true");
    assert!(fs::read(setup.run(&["pull", &address("v1")]).ok().trim()).unwrap() == model(1));
    assert!(setup.hub.state().seen[0].path.ends_with("/revision/v1"));
    for name in ["hf.co/me/model:Q4_0", "https://huggingface.co/me/model/blob/v1/model-Q4_0.gguf"] {
        assert!(setup.sandbox.run(&["run", name, "-t", "0", "What is 7 + 5?"]).ok().contains("12"));
    }
    setup.sandbox.run(&["inspect", &address("v2")]).fails(&["not downloaded"]);
    setup.sandbox.run(&["inspect", "https://example.com/m.gguf"]).fails(&["not on the Hugging Face hub"]);
}

/// A SOCKS5 proxy that leads every connection to the mock hub, and counts them.
fn socks_proxy(hub: &MockHub) -> (String, Arc<AtomicUsize>) {
    let (listener, count) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (url, counted) = (format!("socks5://{}", listener.local_addr().unwrap()), count.clone());
    let target = hub.endpoint.trim_start_matches("http://").to_owned();
    let relay = move |mut client: TcpStream| {
        let mut message = [0; 512];
        for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
            assert!(client.read(&mut message).unwrap() > 0 && message[0] == 5);
            client.write_all(answer).unwrap();
        }
        counted.fetch_add(1, Ordering::Relaxed);
        let mut hub = TcpStream::connect(&target).unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), hub.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut hub, &mut client).ok();
    };
    thread::spawn(move || listener.incoming().flatten().for_each(relay));
    (url, count)
}

#[test]
fn a_proxy_is_used_or_refused() {
    let setup = Setup::new([]);
    let pull = |proxy: &str| Outcome::of(setup.command(&["pull", "me/model"]).env("https_proxy", proxy), b"");
    pull("gopher://127.0.0.1:1").fails(&["https_proxy", "socks5h://"]);
    let (url, count) = socks_proxy(&setup.hub);
    pull(&url).ok();
    assert_eq!(count.load(Ordering::Relaxed), setup.hub.state().seen.len());
}

#[test]
fn rm_asks_about_another_programs_model() {
    let setup = Setup::new([]);
    let file = setup.plant("me/theirs", "theirs-Q8_0.gguf", &patched("general.architecture", 12, b"mamba999"));
    setup.run(&["rm", "me/theirs"]).fails(&["another program", "mamba999", "--yes"]);
    let config = setup.plant("me/pytorch", "config.json", b"{}");
    setup.run(&["rm", "me/pytorch"]).fails(&["another program", "--yes"]);
    assert!(file.exists() && config.exists());
    setup.run(&["rm", "me/theirs", "--yes"]).ok();
    assert!(!file.exists());
}

#[test]
fn list_prints_json() {
    let setup = Setup::new([]);
    let listed = || serde_json::from_str::<serde_json::Value>(setup.run(&["list", "--json"]).ok()).unwrap();
    assert_eq!(listed()["models"], serde_json::json!([]));
    let bytes = setup.pull().len();
    let entry = &listed()["models"][0];
    assert_eq!((&entry["name"], &entry["bytes"]), (&"me/model:q8_0".into(), &bytes.into()));
    assert!(Path::new(entry["path"].as_str().unwrap()).is_file());
}

#[test]
fn run_downloads_once_and_then_works_offline() {
    let setup = Setup::new([]);
    setup.hub.add("me/mini", "mini.gguf", &fs::read(mini_next()).unwrap());
    let arguments = ["run", "-m", "me/mini", "-t", "0", "What is 7 + 5?"];
    setup.sandbox.run(&arguments).fails(&["HF_HUB_OFFLINE"]);
    assert!(setup.run(&arguments).ok().contains("12"));
    assert!(setup.sandbox.run(&arguments).ok().contains("12"));
}

#[test]
#[ignore = "downloads SmolLM2"]
fn smollm2_answers_by_name() {
    let question = "What is the capital of France?";
    let mut command = Command::new(env!("CARGO_BIN_EXE_strata"));
    let output = command.args(["run", "-m", "smollm2", "-t", "0", "-n", "16", question]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("Paris"), "{output:?}");
}
