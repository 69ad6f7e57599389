"""Ops that select, rearrange or rank elements."""
