"""From a graph to loops over buffers: lowering, fusion, addresses and barriers."""
