//! Quantised block formats and language-model operations, on the CPU and in hand-written CUDA.
