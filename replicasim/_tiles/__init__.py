"""Targets, tile mappings and the balanced reorder."""

from replicasim._tiles.target import Target

__all__ = ["Target"]
