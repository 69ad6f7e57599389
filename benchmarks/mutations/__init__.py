"""Mistakes planted in the built-in transformer, one collective at a time."""
