"""What is known about graphs' gradients before they are differentiated."""

from collections.abc import Iterable, Mapping
from typing import Any, Self
from weakref import WeakSet

from replicasim import transforms
from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim.errors import ProgramError
from replicasim.transforms import GradGraphInfo
from replicasim.transforms._backward import callees_deepest_first

# The graphs of modules that have a `build_grad`.
HAND_WRITTEN: WeakSet[Graph] = WeakSet()


class Saved(dict[Any, Any]):
    """What a module's `build` stored in `aux`, for one forward graph."""

    # The number of outputs that the graph had before it gained the tensors among these.
    own_outputs: int | None = None


class GradientRecords(dict[Graph, GradGraphInfo]):
    """The gradient graph to use for each of some called graphs."""

    @classmethod
    def of(cls, records: Mapping[Any, Any] | None) -> Self:
        """The same records, without the wrappers that the graphs may have."""
        pairs = (records or {}).items()
        return cls({plain(graph): getattr(g, "grad_graph_info", g) for graph, g in pairs})

    def add(self, fwd_graph: Any, grad_graph: Any) -> None:
        """Record `grad_graph` as the gradient of `fwd_graph`."""
        self.update(self.of({fwd_graph: grad_graph}))


def plain(graph: Any) -> Graph:
    """A graph, given it or a wrapper of it."""
    inner = getattr(graph, "graph", graph)
    if not isinstance(inner, Graph):
        raise TypeError(f"Expected a Graph or a GraphWithNamedArgs, not {graph!r}.")
    return inner


def differentiate(
    graph: Any,
    provided: Iterable[Tensor] | None,
    required: Iterable[Tensor] | None,
    records: Mapping[Any, Any] | None,
) -> GradGraphInfo:
    """`transforms.autodiff` with the graph's own records, over which `records` win."""
    own = getattr(graph, "called_graphs_grad_info", None)
    known, forward = GradientRecords.of(own) | GradientRecords.of(records), plain(graph)
    for callee in callees_deepest_first(forward, known, with_loops=True):
        if callee in HAND_WRITTEN:
            raise ProgramError.at(
                f"'{forward.name}' calls '{callee.name}', whose module has a build_grad, but no "
                "gradient graph is recorded for it. Call the module with call_module, or give its "
                "gradient graph in called_graphs_grad_info."
            )
    return transforms.autodiff(forward, provided, required, known)
