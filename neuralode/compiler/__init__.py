"""From a graph to loops, to C or CUDA, to a cached binary."""
