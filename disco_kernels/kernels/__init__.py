"""The computations: a PyTorch definition of each, and the Triton and CUDA kernels that match it."""
