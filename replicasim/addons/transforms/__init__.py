"""Transforms of graphs with named arguments."""
