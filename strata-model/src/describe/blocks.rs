//! Describes one layer, block by block.

use strata_kernels::Format;
use strata_kernels::ops::{MAX_ACTIVE_EXPERTS, MAX_EXPERTS, STREAMS};

use super::Describer;
use crate::architecture::Gate;
use crate::error::{Error, Result, ensure, invalid, support};
use crate::layers::{Attention, Ffn, Gdn, HyperConnection, Indexer, Layer, Mixer, Moe, Ple, Read, Routed, Swiglu};
use crate::ngram::{self, NgramHash, NgramTable};
use crate::pack::{self, Blobs};
use crate::tensor::Tensor;

const GDN_HEAD_WIDTH: usize = 128;
pub(super) const INDEXER_HEAD_WIDTH: usize = 128;
const INDEXER_BLOCK_TOKENS: usize = 4;
const CONV_TAPS: usize = 4;
const NGRAM_TOKENS: usize = 3;

impl Describer<'_> {
    /// The main model's layers.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        let with_ple: Vec<usize> = self.get("ple.layers")?.unwrap_or_default();
        support!(with_ple.len() <= 1, "n-gram embeddings in more than one layer are not supported");
        let layer = |index| {
            let ple = with_ple.contains(&index).then(|| self.ple(&format!("blk.{index}."))).transpose()?;
            Ok(Layer { ple, ..self.layer(index, self.is_recurrent(index)?)? })
        };
        let layers = (0..self.depth()?).map(layer).collect::<Result<Vec<_>>>()?;
        let sparse = |layer: &Layer| matches!(&layer.mixer, Mixer::Attention(block) if block.indexer.is_some());
        if layers.iter().enumerate().any(|(index, layer)| sparse(layer) && matches!(self.block_tokens(index), Ok(0))) {
            tracing::warn!("the file's attention.compress_ratios are zero, as one converter writes them; assuming 4");
        }
        Ok(layers)
    }

    /// The read before the head.
    pub fn head_read(&self) -> Result<Read> {
        self.read("output_hc", "output_norm", false)
    }

    pub(super) fn layer(&self, index: usize, recurrent: bool) -> Result<Layer> {
        let prefix = format!("blk.{index}.");
        let ffn_norm = self.traits.ffn_norm;
        Ok(Layer {
            ple: None,
            mixer_read: self.read(&format!("{prefix}hc_attn"), &format!("{prefix}attn_norm"), true)?,
            mixer: if recurrent {
                Mixer::Gdn(self.gdn(&prefix)?.into())
            } else {
                Mixer::Attention(self.attention(&prefix, index)?.into())
            },
            ffn_read: self.read(&format!("{prefix}hc_ffn"), &format!("{prefix}{ffn_norm}"), true)?,
            ffn: if self.traits.has_experts {
                Ffn::Moe(self.moe(&prefix)?.into())
            } else {
                Ffn::Dense(self.swiglu(&prefix, "", "feed_forward_length")?.into())
            },
        })
    }

    fn is_recurrent(&self, index: usize) -> Result<bool> {
        if self.traits.gdn_gate.is_none() {
            return Ok(false);
        }
        match self.get::<Vec<bool>>("attention.recurrent_layers")?.and_then(|layers| layers.get(index).copied()) {
            Some(recurrent) => Ok(recurrent),
            None => Ok(!(index + 1).is_multiple_of(self.get("full_attention_interval")?.unwrap_or(4))),
        }
    }

    /// The hyper-connection or the plain norm, whichever the architecture has.
    pub(super) fn read(&self, hyper: &str, plain: &str, writes: bool) -> Result<Read> {
        if self.traits.streams == 1 {
            return Ok(Read::Norm(self.norm(plain, self.width)?));
        }
        let streams = self.fixed("hyper_connection.count", STREAMS as usize)?;
        let (all, rank) = (streams * self.width, self.width_key("hyper_connection.low_rank")?);
        let (down, inject) = if writes {
            let parts = [(format!("{hyper}_down"), rank), (format!("{hyper}_inject"), streams)];
            let [down, inject] = self.side_by_side(&format!("{hyper}_down_inject"), all, parts)?;
            (down, Some(inject))
        } else {
            (self.matrix(&format!("{hyper}_down"), all, rank)?, None)
        };
        let (norm, up) = (self.norm(&format!("{hyper}_norm"), all)?, self.matrix(&format!("{hyper}_up"), rank, all)?);
        Ok(Read::Hyper(Box::new(HyperConnection { norm, down, up, inject })))
    }

    /// A layer's projections of a block's input, which a file may join.
    fn projections<const N: usize>(
        &self,
        prefix: &str,
        joined: &str,
        parts: [(&str, usize); N],
    ) -> Result<[Tensor; N]> {
        let parts = parts.map(|(name, outputs)| (format!("{prefix}{name}"), outputs));
        self.side_by_side(&format!("{prefix}{joined}"), self.width, parts)
    }

    fn gdn(&self, prefix: &str) -> Result<Gdn> {
        let head = self.fixed("ssm.state_size", GDN_HEAD_WIDTH)?;
        let taps = self.fixed("ssm.conv_kernel", CONV_TAPS)?;
        let (key_heads, value_heads) = (self.size("ssm.group_count")?, self.size("ssm.time_step_rank")?);
        ensure!(value_heads.is_multiple_of(key_heads), "{value_heads} value heads cannot share {key_heads} key heads");
        let channels = (2 * key_heads + value_heads) * head;
        let [qkv, gate] =
            self.projections(prefix, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", value_heads * head)])?;
        let [beta, alpha] =
            self.projections(prefix, "ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?;
        Ok(Gdn {
            key_heads,
            value_heads,
            silu_gate: self.traits.gdn_gate == Some(Gate::Silu),
            qkv,
            gate,
            alpha,
            beta,
            conv: self.vector(&format!("{prefix}ssm_conv1d.weight"), &[taps, channels])?,
            decay: self.vector(&format!("{prefix}ssm_a"), &[value_heads])?,
            decay_bias: self.vector(&format!("{prefix}ssm_dt.bias"), &[value_heads])?,
            norm: self.vector(&format!("{prefix}ssm_norm.weight"), &[head])?,
            output: self.matrix(&format!("{prefix}ssm_out"), value_heads * head, self.width)?,
        })
    }

    fn attention(&self, prefix: &str, index: usize) -> Result<Attention> {
        let (heads, head_width) = (self.size("attention.head_count")?, self.head_width()?);
        let kv_heads = self.get("attention.head_count_kv")?.unwrap_or(heads);
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key heads");
        let scale = self.get::<f32>("attention.scale")?.filter(|&scale| scale != 0.0);
        support!(
            scale.is_none_or(|scale| (scale * (head_width as f32).sqrt() - 1.0).abs() < 1e-5),
            "{} is not one over the root of a head's width, which is not supported; use another model",
            self.key("attention.scale")
        );
        let gated = self.traits.gated_attention;
        let parts = [("attn_q", if gated { 2 * heads } else { heads }), ("attn_k", kv_heads), ("attn_v", kv_heads)];
        let [query, key, value] =
            self.projections(prefix, "attn_qkv", parts.map(|(name, heads)| (name, heads * head_width)))?;
        let rotated = |matrix: Tensor| {
            if self.traits.interleaved_heads { matrix.with_interleaved_heads(head_width) } else { matrix }
        };
        let norm = |name: &str| gated.then(|| self.norm(&format!("{prefix}{name}"), head_width)).transpose();
        Ok(Attention {
            heads,
            kv_heads,
            head_width,
            gated,
            query: rotated(query),
            key: rotated(key),
            value,
            query_norm: norm("attn_q_norm")?,
            key_norm: norm("attn_k_norm")?,
            indexer: self.indexer(&format!("{prefix}indexer."), index)?,
            output: self.matrix(&format!("{prefix}attn_output"), heads * head_width, self.width)?,
        })
    }

    /// The tokens in an indexer's block. Zero means dense attention, unless the layer has an indexer's tensors.
    fn block_tokens(&self, index: usize) -> Result<usize> {
        let ratios: Vec<usize> = self.get("attention.compress_ratios")?.unwrap_or_default();
        let ratio = ratios.get(index).copied().unwrap_or(0);
        self.require_supported("attention.compress_ratios", ratio, &[0, INDEXER_BLOCK_TOKENS])
    }

    fn indexer(&self, prefix: &str, index: usize) -> Result<Option<Indexer>> {
        if self.block_tokens(index)? == 0 && !self.has(&format!("{prefix}q_proj")) {
            return Ok(None);
        }
        let heads = self.size("attention.indexer.head_count")?;
        let head = self.fixed("attention.indexer.key_length", INDEXER_HEAD_WIDTH)?;
        let budget_blocks = self.size("attention.indexer.top_k")? / INDEXER_BLOCK_TOKENS;
        ensure!(budget_blocks > 0, "the indexer's budget is less than one block; convert the model again");
        Ok(Some(Indexer {
            heads,
            budget_blocks,
            query: self.matrix(&format!("{prefix}q_proj"), self.width, heads * head)?,
            key: self.matrix(&format!("{prefix}k_proj"), self.width, head)?,
            query_norm: self.norm(&format!("{prefix}q_norm"), head)?,
            key_norm: self.norm(&format!("{prefix}k_norm"), head)?,
        }))
    }

    fn swiglu(&self, prefix: &str, suffix: &str, hidden_key: &str) -> Result<Swiglu> {
        let hidden = self.width_key(hidden_key)?;
        Ok(Swiglu {
            gate: self.matrix(&format!("{prefix}ffn_gate{suffix}"), self.width, hidden)?,
            up: self.matrix(&format!("{prefix}ffn_up{suffix}"), self.width, hidden)?,
            down: self.matrix(&format!("{prefix}ffn_down{suffix}"), hidden, self.width)?,
        })
    }

    fn moe(&self, prefix: &str) -> Result<Moe> {
        let count = self.size_up_to("expert_count", MAX_EXPERTS as usize)?;
        let active = self.size_up_to("expert_used_count", count.min(MAX_ACTIVE_EXPERTS as usize))?;
        let hidden = self.width_key("expert_feed_forward_length")?;
        let (formats, experts) = self.routed(prefix, count, hidden)?;
        let moe = Moe {
            count,
            active,
            hidden,
            formats,
            experts,
            router: self.matrix(&format!("{prefix}ffn_gate_inp"), self.width, count)?,
            shared_router: self.matrix(&format!("{prefix}ffn_gate_inp_shexp"), self.width, 1)?,
            shared: self.swiglu(prefix, "_shexp", "expert_shared_feed_forward_length")?,
        };
        let blob_bytes = moe.blob_layout().1;
        support!(u32::try_from(blob_bytes).is_ok(), "experts of {blob_bytes} bytes each are not supported");
        if let Routed::Packed(Blobs(blobs)) = &moe.experts {
            let fits = blobs.shape().len() == 2 && (blobs.row_bytes(), blobs.outputs()) == (blob_bytes, count);
            if !fits {
                return Err(Error::BadPack(format!("tensor {} does not fit the model's sizes", blobs.name())));
            }
        }
        Ok(moe)
    }

    fn routed(&self, prefix: &str, count: usize, hidden: usize) -> Result<([Format; 3], Routed)> {
        let (blobs, formats) = pack::blob_names(prefix);
        if self.tensors.has(&blobs) {
            pack::check_version(self.metadata)?;
            // Blobs hold their own scales, so one that lies beside them was never applied.
            let scales = ["gate", "up", "gate_up", "down"].map(|name| format!("{prefix}ffn_{name}_exps.scale"));
            if let Some(scale) = scales.iter().find(|scale| self.tensors.has(scale)) {
                return Err(Error::BadPack(format!("the pack's experts were packed without {scale}")));
            }
            let known: Vec<_> =
                self.metadata.require::<Vec<u32>>(&formats)?.into_iter().filter_map(Format::from_pack_id).collect();
            let formats =
                known.try_into().map_err(|_| Error::BadPack(format!("{formats} is not three known types")))?;
            return Ok((formats, Routed::Packed(Blobs(self.tensors.take(&blobs)?.clone()))));
        }
        let stack =
            |name: &str, inputs, outputs| self.scaled(&format!("{prefix}ffn_{name}_exps"), &[inputs, outputs, count]);
        let (gate, up) = if self.has(&format!("{prefix}ffn_gate_up_exps")) {
            stack("gate_up", self.width, 2 * hidden)?.split_rows(hidden)
        } else {
            (stack("gate", self.width, hidden)?, stack("up", self.width, hidden)?)
        };
        let down = stack("down", hidden, self.width)?;
        Ok(([gate.format(), up.format(), down.format()], Routed::Stacks(Box::new(Swiglu { gate, up, down }))))
    }

    fn ple(&self, prefix: &str) -> Result<Ple> {
        ensure!(self.traits.streams > 1, "n-gram embeddings need hyper-connections; convert the model again");
        let dilation = self.fixed("ple.ngram_size", NGRAM_TOKENS)?;
        let taps = self.fixed("ple.conv_kernel", CONV_TAPS)?;
        let table = self.ngram_table()?;
        let hash = self.ngram_hash(table.stored.outputs() as u64)?;
        let (joined, all) = (hash.heads() * table.width, self.traits.streams * self.width);
        Ok(Ple {
            hash,
            table,
            key: self.matrix(&format!("{prefix}ple_key"), joined, all)?,
            value: self.matrix(&format!("{prefix}ple_value"), joined, self.width)?,
            key_norm: self.norm(&format!("{prefix}ple_norm_key"), all)?,
            query_norm: self.norm(&format!("{prefix}ple_norm_query"), all)?,
            conv_norm: self.norm(&format!("{prefix}ple_norm_conv"), all)?,
            conv: self.vector(&format!("{prefix}ple_conv1d.weight"), &[taps, all])?,
            dilation,
        })
    }

    fn ngram_table(&self) -> Result<NgramTable> {
        let width = self.width_key("embedding_length_per_layer_input")?;
        let name = format!("{}.weight", ngram::TABLE);
        let rows = self.tensors.take(&name)?.outputs();
        let Some(id) = self.metadata.get(pack::TABLE_FORMAT_KEY)? else {
            let stored = self.tensor(&name, &[width, rows])?;
            return Ok(NgramTable {
                format: stored.format(),
                stored,
                has_checksums: false,
                width,
                readers: Default::default(),
            });
        };
        let misfit = || Error::BadPack("the n-gram table does not fit the model's sizes".into());
        let format =
            Format::from_id(id).filter(|format| width.is_multiple_of(format.block_weights())).ok_or_else(misfit)?;
        let stored = self.tensor(&name, &[pack::table_row_halves(format, width), rows])?;
        (stored.format() == Format::F16)
            .then_some(NgramTable { stored, has_checksums: true, format, width, readers: Default::default() })
            .ok_or_else(misfit)
    }

    fn ngram_hash(&self, table_rows: u64) -> Result<NgramHash> {
        let mismatch = || invalid!("the n-gram hash constants do not fit the table; download all shards again");
        let (firsts, counts): (Vec<u64>, Vec<u64>) =
            (self.require("ple.head_offsets")?, self.require("ple.head_vocab_sizes")?);
        let head_count = 2 * self.size("ple.heads_per_ngram")?;
        let inside = |(&first, &count): (&u64, &u64)| count > 0 && first.saturating_add(count) <= table_rows;
        if firsts.len() != head_count || counts.len() != head_count || !firsts.iter().zip(&counts).all(inside) {
            return Err(mismatch());
        }
        Ok(NgramHash {
            multipliers: self.require::<Vec<u64>>("ple.layer_multipliers")?.try_into().map_err(|_| mismatch())?,
            heads: firsts.into_iter().zip(counts).collect(),
            boundary: self.require("ple.eos_token_id")?,
        })
    }
}
