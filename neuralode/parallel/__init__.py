"""Independent work: the rows of a tree in this process, or chunks of them on an executor."""
