"""Tuned forms of large operations on the CPU: transforms, products, gathers and sums over pairs."""
