//! Real published weights: SmolLM2's download, and a cut of it that is small enough to carry to a GPU's machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use strata_kernels::Format;
use strata_model::layers::{Ffn, Mixer, Read};
use strata_model::{Model, Tensor};

use crate::{Checkpoint, Weights, read_json};

/// The cut's layers. Layer 11 makes activations of over 20,000, but only from what these others prepare for it.
const CUT_LAYERS: [usize; 8] = [0, 1, 2, 7, 8, 9, 10, 11];
const CUT_VOCABULARY: usize = 512;
/// The key under which the cut holds a real chat in its own token ids.
pub const CUT_TEXT_KEY: &str = "test.tokens";

/// What transformers made of the model.
#[derive(Deserialize)]
pub struct Reference {
    model: String,
    revision: String,
    /// Chats, with their greedy continuations.
    pub chats: Vec<Chat>,
    /// Texts, with their token ids.
    pub tokenizer: Vec<Encoded>,
}

/// A text's token ids.
#[derive(Deserialize)]
#[expect(missing_docs, reason = "the fields are named as in the fixture")]
pub struct Encoded {
    pub text: String,
    pub ids: Vec<u32>,
    /// Present where the text does not survive encoding.
    pub decoded: Option<String>,
}

/// A chat and its reply.
#[derive(Deserialize)]
#[expect(missing_docs, reason = "the fields are named as in the fixture")]
pub struct Chat {
    pub messages: Vec<Turn>,
    pub prompt_ids: Vec<u32>,
    pub greedy_ids: Vec<u32>,
    /// By how much each token's logit beat the next best.
    pub margins: Vec<f32>,
}

/// A message.
#[derive(Deserialize)]
#[expect(missing_docs, reason = "the fields are named as in the fixture")]
pub struct Turn {
    pub role: String,
    pub content: String,
}

impl Reference {
    /// Reads the fixture.
    pub fn read() -> Self {
        read_json("conformance/smollm2.json")
    }

    /// Downloads some of the model's files into a folder under `cache`, unless they are there, and gives that folder.
    pub fn download(&self, cache: &Path, names: [&str; 2]) -> PathBuf {
        let folder = cache.join("smollm2");
        std::fs::create_dir_all(&folder).unwrap();
        let tls = ureq::tls::TlsConfig::builder().root_certs(ureq::tls::RootCerts::PlatformVerifier).build();
        let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
        for name in names.into_iter().filter(|name| !folder.join(name).exists()) {
            let url = format!("https://huggingface.co/{}/resolve/{}/{name}", self.model, self.revision);
            let mut file = tempfile::NamedTempFile::new_in(&folder).unwrap();
            std::io::copy(&mut agent.get(url).call().unwrap().body_mut().as_reader(), &mut file).unwrap();
            file.persist(folder.join(name)).unwrap();
        }
        folder
    }

    /// The same for the weights.
    pub fn download_weights(&self, cache: &Path) -> PathBuf {
        self.download(cache, ["config.json", "model.safetensors"])
    }

    /// Writes some of the model's layers in Q4_0, with only the longest chat's tokens and the first few others.
    pub fn write_cut(&self, cache: &Path, path: &Path) {
        let model = Model::open(self.download_weights(cache)).unwrap();
        let chat = self.chats.iter().max_by_key(|chat| chat.prompt_ids.len()).unwrap();
        let text = [&chat.prompt_ids[..], &chat.greedy_ids].concat();
        let used = BTreeSet::from_iter(text.iter().copied());
        let others = (0..).filter(|token| !used.contains(token));
        let kept: Vec<u32> = used.iter().copied().chain(others).take(CUT_VOCABULARY).collect();

        let mut cut = Checkpoint { metadata: model.metadata().clone(), ..Checkpoint::default() };
        cut.metadata.set("llama.block_count", CUT_LAYERS.len() as u32);
        let new_id = |token: &u32| kept.iter().position(|own| own == token).unwrap() as u32;
        cut.metadata.set(CUT_TEXT_KEY, text.iter().map(new_id).collect::<Vec<_>>());
        let mut add = |name: &str, weights| cut.tensors.insert(format!("{name}.weight"), weights);
        add("token_embd", quantise(&model.embedding, kept.iter().map(|&token| token as usize)));
        add("output_norm", norm(&model.head_read));
        for (index, layer) in CUT_LAYERS.map(|index| &model.layers[index]).into_iter().enumerate() {
            let (Mixer::Attention(attention), Ffn::Dense(ffn)) = (&layer.mixer, &layer.ffn) else { unreachable!() };
            let whole = |matrix: &Tensor| quantise(matrix, 0..matrix.outputs());
            // A GGUF holds each rotated pair's rows side by side.
            let head = attention.head_width;
            let paired = |row: usize| row / head * head + row % head / 2 + row % 2 * (head / 2);
            let rotated = |matrix: &Tensor| quantise(matrix, (0..matrix.outputs()).map(paired));
            for (name, weights) in [
                ("attn_norm", norm(&layer.mixer_read)),
                ("attn_q", rotated(&attention.query)),
                ("attn_k", rotated(&attention.key)),
                ("attn_v", whole(&attention.value)),
                ("attn_output", whole(&attention.output)),
                ("ffn_norm", norm(&layer.ffn_read)),
                ("ffn_gate", whole(&ffn.gate)),
                ("ffn_up", whole(&ffn.up)),
                ("ffn_down", whole(&ffn.down)),
            ] {
                add(&format!("blk.{index}.{name}"), weights);
            }
        }
        cut.write(path);
    }
}

fn norm(read: &Read) -> Weights {
    let Read::Norm(weights) = read else { unreachable!("SmolLM2 has one stream") };
    Weights::floats(&[weights.len()], weights.iter().copied())
}

/// Some rows of a matrix as Q4_0: a block's largest weight takes the level -8, and the others their nearest.
fn quantise(matrix: &Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Weights {
    let (shape, mut values, mut bytes) = (vec![matrix.inputs(), rows.len()], vec![0.0; matrix.inputs()], Vec::new());
    for row in rows {
        matrix.format().decode(matrix.row(row), &mut values);
        for block in values.chunks(Format::Q4_0.block_weights()) {
            let step = block.iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
            let code = |weight: &f32| (weight / step + 8.0).round().clamp(0.0, 15.0) as u8;
            let (low, high) = block.split_at(block.len() / 2);
            bytes.extend(half::f16::from_f32(step).to_le_bytes());
            bytes.extend(low.iter().zip(high).map(|(low, high)| code(low) | code(high) << 4));
        }
    }
    Weights { format: Format::Q4_0, shape, bytes }
}
