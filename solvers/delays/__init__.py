"""Delay equations: the past of a solve, and the echoes of its kinks and jumps."""
