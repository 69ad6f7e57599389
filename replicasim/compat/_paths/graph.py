"""PopXL's `popxl.graph`."""

from replicasim._ir.graph import Graph

__all__ = ["Graph"]
