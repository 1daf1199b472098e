//! Causal attention over the paged cache, dense or over the blocks that an indexer chooses.
//!
//! A page holds, for each KV head and token, the key and then the value. A row's list of tokens is cut at fixed places
//! into splits, which run in parallel and are merged in order, so its bits depend on nothing but the row.

pub(crate) mod attend;
mod entry;
mod head;
mod indexer;
mod layer;
mod softmax;
