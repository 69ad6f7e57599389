"""Using a graph again where a function is given the same arguments."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replicasim import ops
from replicasim._ir import tracing
from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim.addons.dot_tree import DotTree
from replicasim.addons.graph import BoundGraph, GraphWithNamedArgs

__all__ = ["GraphCache", "function"]


class GraphCache:
    """Makes a graph once for each function, placement and set of arguments."""

    def __init__(self) -> None:
        # The function is kept, so that no other comes to have its address and so its hash.
        self._graphs: dict[Hashable, tuple[Graph, object]] = {}

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """As `Ir.create_graph` on the current Ir, but gives the earlier graph if there is one.

        Functions match by their hash, tensors by their spec, and other values by type and value.
        """
        key = hash(fn), call_key(fn, args, kwargs)
        if key not in self._graphs:
            self._graphs[key] = context.ir.create_graph(fn, *args, **kwargs), fn
        return self._graphs[key][0]


def function(fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """A decorator that turns each use of a function into a call of its cached graph."""
    cache = GraphCache()

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        graph = cache.create_graph(fn, *args, **kwargs)
        return ops.call(graph, tensor_arguments(fn, args, kwargs))

    return call


def tensor_arguments(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that became inputs of the function's graph, in their order."""
    arguments = tracing.bind_arguments(fn, *args, **kwargs)
    found: list[object] = []
    for name, value in arguments.arguments.items():
        parameter = arguments.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            value = list(value.values())
        found += value if isinstance(value, list | tuple) else [value]
    return [value for value in found if isinstance(value, Tensor)]


def call_key(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
    """What, besides the function, decides the graph that it would make here."""
    arguments = tracing.bind_arguments(fn, *args, **kwargs).arguments
    return context.ir, context._placement, _key(arguments)


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor | TensorSpec):
        return value.spec if isinstance(value, Tensor) else value
    if isinstance(value, BoundGraph | GraphWithNamedArgs):
        return value.graph
    kind: Any = type(value)
    if isinstance(value, DotTree):
        return kind, _key(value._map)
    if isinstance(value, Mapping):
        return kind, *map(_key, value.items())
    if isinstance(value, list | tuple):
        return kind, *map(_key, value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(_key, value))
    # By their bytes, which tell -0.0 from 0.0.
    if isinstance(value, np.ndarray | float):
        array = np.asarray(value)
        return kind, array.shape, array.dtype, array.tobytes()
    return kind, value if isinstance(value, Hashable) else _Unhashable(copy.deepcopy(value))


@dataclass(frozen=True)
class _Unhashable:
    value: object = field(hash=False)
