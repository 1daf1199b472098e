//! Tests of the `strata` binary, run as a user runs it.

mod check;
mod commands;
mod downloads;
mod errors;
mod habits;
mod kills;
#[cfg(unix)]
mod launch;
mod mock_hub;
mod overwriting;
mod replay;
mod servers;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use strata_model::gguf::{Metadata, Writer};
use strata_model::{Model, Tensor};
use tempfile::TempDir;

/// A scratch folder, which is also the working folder and the Hugging Face home of the commands run in it.
struct Sandbox(TempDir);

/// What a command printed, and its exit code.
#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn fixture(name: &str) -> String {
    std::fs::canonicalize(Path::new("../tests/fixtures").join(name)).unwrap().to_str().unwrap().to_owned()
}

fn mini_next() -> String {
    fixture("mini-next/mini-next-q8_0.gguf")
}

/// mini-next with `bytes` written `skip` bytes after the first `marker` in its file.
fn patched(marker: &str, skip: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = std::fs::read(mini_next()).unwrap();
    let at = file.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap() + marker.len() + skip;
    file[at..][..bytes.len()].copy_from_slice(bytes);
    file
}

/// Writes some of mini-next's tensors under the metadata that is given.
fn write_gguf(path: PathBuf, metadata: Metadata, tensors: &[Tensor]) {
    let mut writer = Writer::new(metadata);
    for tensor in tensors {
        writer.tensor(tensor.name(), tensor.format(), tensor.shape(), |first, out| copy_rows(tensor, first, out));
    }
    writer.write(path).unwrap();
}

fn copy_rows(tensor: &Tensor, first: usize, out: &mut [u8]) {
    for (out, row) in out.chunks_mut(tensor.row_bytes()).zip(first..) {
        out.copy_from_slice(tensor.matrix(row / tensor.outputs()).row(row % tensor.outputs()));
    }
}

impl Sandbox {
    /// Writes mini-next as two shards. Its `name` tells apart first shards whose second ones are the same.
    fn write_shards(&self, name: &str) -> [&'static str; 2] {
        let (model, names) = (Model::open(mini_next()).unwrap(), ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]);
        for (number, tensors) in model.tensors().chunks(model.tensors().len().div_ceil(2)).enumerate() {
            let mut metadata = if number == 0 { model.metadata().clone() } else { Metadata::default() };
            metadata.set("general.name", if number == 0 { name } else { "" });
            metadata.set("split.no", number as u16);
            metadata.set("split.count", 2u16);
            metadata.set("split.tensors.count", model.tensors().len() as i32);
            write_gguf(self.path(names[number]), metadata, tensors);
        }
        names
    }

    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// The command is offline, and knows nothing of the user's own cache, keys or servers.
    fn command(&self, arguments: &[&str]) -> Command {
        // Packed GPU tests run away from where they were built, and are told where the binary is.
        let binary = std::env::var_os("CARGO_BIN_EXE_strata").unwrap_or_else(|| env!("CARGO_BIN_EXE_strata").into());
        let mut command = Command::new(binary);
        command.args(arguments).current_dir(self.0.path()).env("HF_HOME", self.path("home")).env("HF_HUB_OFFLINE", "1");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN").env_remove("STRATA_API_KEY");
        command.env("XDG_CACHE_HOME", self.path("cache"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments), b"")
    }
}

impl Outcome {
    fn of(command: &mut Command, stdin: &[u8]) -> Self {
        let mut child = command.spawn().unwrap();
        // A command that is refused may end without reading.
        child.stdin.take().unwrap().write_all(stdin).ok();
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    fn ok(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        &self.stdout
    }

    /// Checks for a failure with nothing on stdout and one message that holds all of `phrases`.
    #[track_caller]
    fn fails(&self, phrases: &[&str]) {
        let errors: Vec<_> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(self.code == Some(1) && self.stdout.is_empty() && errors.len() == 1, "{self:#?}");
        assert!(phrases.iter().all(|phrase| errors[0].contains(phrase)), "{phrases:?} in {}", errors[0]);
    }
}
