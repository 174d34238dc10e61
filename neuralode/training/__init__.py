"""Fitting parameters to a loss: optimisers, and the loop around them."""
