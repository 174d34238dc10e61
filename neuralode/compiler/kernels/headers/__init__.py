"""The CUDA that kernels include."""
