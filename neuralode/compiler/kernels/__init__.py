"""The schedule for work that fills a GPU: many small kernels, in a CUDA graph."""
