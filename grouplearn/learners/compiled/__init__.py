"""The compiled backend: forward passes, backpropagation and optimizers in Numba, for one CPU core.

The kernels allocate nothing. They work in an *arena*, one float32 array per network, and most take a pointer to it as
`arena`, with the records `network` and `layers` that hold the offsets into it (see `arena.py`).

Each module builds on the previous ones: `simd`, `gemm`, `sparse_gemm`, `delta_inputs`, `layers`, `optimizer`, then
`dqn` or `sac`. For images, `reference_image`, `indexed_gemm` and `convolutions` replace the first layer. The rest of
grouplearn calls `learner`, `actor_critic` and `network`.
"""
