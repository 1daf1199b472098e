//! A file's tensors by name, with a record of which the description has taken, so that none is ignored.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::error::{Result, invalid, unsupported};
use crate::tensor::Tensor;

/// The endings of tensors that change no result. The first three give the ranges to which other engines round
/// activations and the KV cache. The last is in older Llama checkpoints, and follows from the RoPE base.
const HARMLESS: [&str; 4] = [".input_scale", ".k_scale", ".v_scale", ".rotary_emb.inv_freq"];

/// Tensors by their GGUF names, each with whether it has been taken.
pub(crate) struct Inventory(BTreeMap<String, (Tensor, Cell<bool>)>);

impl Inventory {
    /// Lists tensors under their own names.
    pub fn new(tensors: &[Tensor]) -> Self {
        tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.clone())).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn take(&self, name: &str) -> Result<&Tensor> {
        let missing = || invalid!("tensor {name} is missing; download or convert the model again");
        let (tensor, is_taken) = self.0.get(name).ok_or_else(missing)?;
        is_taken.set(true);
        Ok(tensor)
    }

    /// Refuses any tensor that was not taken, unless it is harmless or `is_spare` says so of its name.
    pub fn refuse_unused(&self, is_spare: impl Fn(&str) -> bool) -> Result<()> {
        let unused = self.0.iter().filter(|(name, (_, is_taken))| !is_taken.get() && !is_spare(name));
        let names = unused.map(|(_, (tensor, _))| tensor.name());
        let mut names = names.filter(|name| !HARMLESS.iter().any(|ending| name.ends_with(ending)));
        let Some(first) = names.next() else { return Ok(()) };
        let others = match names.count() {
            0 => String::new(),
            count => format!(" (nor are {count} more)"),
        };
        Err(unsupported!(
            "tensor {first} is not supported{others}, and the results would be wrong without it; use another file"
        ))
    }
}

impl FromIterator<(String, Tensor)> for Inventory {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, tensor)| (name, (tensor, Cell::new(false)))).collect())
    }
}
