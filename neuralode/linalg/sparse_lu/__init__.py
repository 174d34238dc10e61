"""Sparse LU factorisation: an order found once, and routines that compile for any values."""
