"""From text to a running program: the toolchain, the cache and launching."""
