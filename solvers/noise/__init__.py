"""Stochastic equations: the Brownian path, and the diffusion that it drives."""
