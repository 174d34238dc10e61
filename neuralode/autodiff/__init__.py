"""Derivative rules, the tape, and the transforms built on them."""
