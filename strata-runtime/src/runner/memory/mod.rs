//! Memory that knows nothing of models: the arena, pools of blocks, and pinned staging buffers.

pub(super) mod arena;
pub(super) mod pool;
pub(super) mod staging;
