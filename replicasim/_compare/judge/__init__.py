"""Matching and judging two captures, whatever made them."""
