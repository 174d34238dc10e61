"""The user's functions, made ready for the loop: traced to graphs, or called as they are."""
