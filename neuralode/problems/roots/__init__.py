"""Solving equations: `root`, and `steady_state`."""
