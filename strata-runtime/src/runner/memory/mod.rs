//! Memory that knows nothing of models: pools of blocks, and pinned staging buffers.

pub(super) mod pool;
pub(super) mod staging;
