//! `pull`, `list`, `rm` and models by name, against a hub that misbehaves.

use std::fs;
use std::path::Path;

use crate::mock_hub::{COMMIT, Fault, MockHub};
use crate::{Outcome, Sandbox, mini_next};

const FLASH_NEXT: &str = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF";

struct Setup {
    sandbox: Sandbox,
    hub: MockHub,
}

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 10_000];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Setup {
    /// The hub holds `me/model:q8_0`.
    fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        let hub = MockHub::start();
        hub.add("me/model", "model-Q8_0.gguf", &noise(0));
        hub.state().faults.extend(faults);
        Self { sandbox: Sandbox::new(), hub }
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        let mut command = self.sandbox.command(arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.hub.endpoint).env("HF_TOKEN", "secret");
        Outcome::of(command.env("NO_PROXY", "*"), b"")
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
    assert_eq!(setup.pull(), noise(0));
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
    assert_eq!(setup.pull(), noise(0));
    assert_eq!(setup.hub.offsets(), [0, 3000, 3000, 4000]);
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_bytes() {
    assert_eq!(Setup::new([Fault::CutAfter(3000), Fault::IgnoreRange]).pull(), noise(0));
}

#[test]
fn a_dead_download_gives_up_and_the_next_run_resumes_it() {
    let setup = Setup::new([3000, 0, 0, 0, 0, 0].map(Fault::CutAfter));
    setup.run(&["pull", "me/model"]).fails(&["model-Q8_0.gguf", "again to resume"]);
    assert!(setup.run(&["list"]).stderr.contains("unfinished download of 3.00 kB"));
    assert_eq!(setup.pull(), noise(0));
    assert_eq!(setup.hub.offsets().last(), Some(&3000));
}

#[test]
fn rm_drops_only_its_own_unfinished_download() {
    let setup = Setup::new([]);
    setup.pull();
    setup.hub.add("me/model", "model-Q4_0.gguf", &noise(1));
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
    setup.hub.add("me/model", "model-Q4_0.gguf", &noise(1));
    setup.run(&["pull", "me/model:q4_0"]).ok();
    setup.run(&["rm", "me/model"]).fails(&["me/model:q4_0, me/model:q8_0"]);
    assert_eq!(setup.names(), ["me/model:q4_0", "me/model:q8_0"]);
}

#[test]
fn wrong_bytes_are_never_kept() {
    let setup = Setup::new([Fault::CutAfter(3000), Fault::WrongBytes]);
    setup.run(&["pull", "me/model"]).fails(&["checksum", "again"]);
    assert!(setup.names().is_empty());
    assert_eq!(setup.pull(), noise(0));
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
fn quantisations_share_their_table_draft_layer_and_tower() {
    let setup = Setup::new([]);
    for (seed, quant) in [(1, "Q2_0"), (2, "IQ3_S")] {
        let shard = |number| format!("{quant}/Qwen3.8-Flash-Next-GSQ-RCO-{quant}-0000{number}-of-00002.gguf");
        setup.hub.add(FLASH_NEXT, &shard(1), &noise(seed));
        setup.hub.add(FLASH_NEXT, &shard(2), &noise(3));
    }
    setup.hub.add(FLASH_NEXT, "mmproj-Qwen3.8-Flash-Next-BF16.gguf", &noise(4));
    let without_draft = setup.run(&["pull", "flash-next"]);
    assert!(without_draft.ok().contains("Q2_0-00001") && without_draft.stderr.contains("warning:"));
    assert_eq!(setup.hub.offsets().len(), 3);

    setup.hub.add("unsloth/Qwen3.8-Flash-Next-GGUF", "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf", &noise(5));
    let first_shard = setup.run(&["pull", "flash-next:IQ3_S"]).ok().trim().to_owned();
    assert_eq!(setup.hub.offsets().len(), 5, "only the new first shard and the draft layer are fetched");
    assert_eq!(setup.names(), ["flash-next:q2_0", "flash-next:iq3_s"]);

    setup.run(&["rm", "flash-next"]).ok();
    assert_eq!(fs::read(first_shard.replace("00001-of", "00002-of")).unwrap(), noise(3));
    assert!(setup.run(&["list"]).ok().ends_with("40.00 kB\n"));
    setup.run(&["rm", "flash-next:iq3_s"]).ok();
    let left: Vec<_> =
        fs::read_dir(setup.sandbox.path("home/hub")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, [".locks"]);
}

#[test]
fn a_safetensors_repository_gives_a_folder_with_only_what_is_needed() {
    let setup = Setup::new([]);
    for file in ["config.json", "model.safetensors", "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"] {
        setup.hub.add("me/folder", file, file.as_bytes());
    }
    let outcome = setup.run(&["pull", "me/folder"]);
    let folder = Path::new(outcome.ok().trim());
    assert_eq!(fs::read(folder.join("tokenizer.json")).unwrap(), b"tokenizer.json");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 4);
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
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_strata"));
    let output = command.args(["run", "-m", "smollm2", "-t", "0", "-n", "16", question]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("Paris"), "{output:?}");
}
