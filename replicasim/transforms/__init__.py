"""Transforms, which make a graph from a graph or change how one runs."""

from replicasim.transforms._decompose_sum import decompose_sum
from replicasim.transforms._exchange import io_tile_exchange, merge_exchange
from replicasim.transforms._recompute import checkpoint, recompute, recompute_gradients
from replicasim.transforms.autodiff import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
    autodiff,
)

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "autodiff",
    "checkpoint",
    "decompose_sum",
    "io_tile_exchange",
    "merge_exchange",
    "recompute",
    "recompute_gradients",
]
