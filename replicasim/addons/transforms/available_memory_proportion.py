"""Hints for Poplar's planner of matrix multiplications, which have no effect here."""

from collections.abc import Iterable

from replicasim._ir.graph import Graph
from replicasim._ir.ir import Ir

__all__ = ["set_available_memory_proportion_by_ipu", "set_graph_available_memory_proportion_by_ipu"]


def set_available_memory_proportion_by_ipu(ir: Ir, proportions: Iterable[float]) -> None:
    """Does nothing. On IPUs it limits the temporary memory of matrix multiplications."""


def set_graph_available_memory_proportion_by_ipu(
    graph: Graph, proportions: Iterable[float]
) -> None:
    """Does nothing, like `set_available_memory_proportion_by_ipu`."""
