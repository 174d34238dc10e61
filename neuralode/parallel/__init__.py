"""Sharing work out over an executor's workers."""
