"""Sensitivity algorithms, and the ways to make vector-Jacobian products of `f`."""
