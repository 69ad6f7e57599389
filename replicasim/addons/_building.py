"""What the library's own graphs are built with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from replicasim import ops
from replicasim._ir.context import context, io_tiles
from replicasim._ir.graph import Graph, graph_output
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_tensors import NamedTensors


@contextmanager
def inside(graph: Graph) -> Iterator[Graph]:
    """Make `graph` current, outside the caller's name scopes."""
    with graph, context._changed(_scopes=()):
        yield graph


def new_graph(name: str) -> AbstractContextManager[Graph]:
    return inside(context.ir.create_empty_graph(name))


def tiles(use_io_tiles: bool) -> AbstractContextManager[None]:
    return io_tiles() if use_io_tiles else nullcontext()


def moved(t: Tensor, tile_set: str, use_io_tiles: bool) -> Tensor:
    """A copy of `t` on these tiles, or `t` if it is known to lie there or IO tiles are not used."""
    if not use_io_tiles or (t._placement and t.tile_set == tile_set):
        return t
    with context._changed(_tile_set=tile_set):
        return ops.io_tile_copy(t)


def leafwise_graph(
    name: str, templates: NamedTensors, fn: Callable[[str, Tensor], Tensor]
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that gives `fn(path, t)` for each named argument, and the paths in that order."""
    paths, tensors = templates.unpack()
    with new_graph(name) as graph:
        inputs = list(map(input_like, tensors, paths))
        for path, t in zip(paths, inputs, strict=True):
            graph_output(fn(path, t))
    return GraphWithNamedArgs(graph, NamedTensors.pack(paths, inputs)), paths
