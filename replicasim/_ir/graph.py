"""A list of nodes, with inputs and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.handle import Handle
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant, Variable

if TYPE_CHECKING:
    from replicasim._ir.ir import Ir
    from replicasim._ir.node import Node

T = TypeVar("T", bound=Tensor)
_hook_handles = itertools.count()


class Graph(Handle):
    """Ops in the order written. `with graph:` makes it the one that new ops are added to."""

    _ir: Ir
    _name: str
    _nodes: list[Node]
    _tensors: dict[str, Tensor]
    _inputs: list[Tensor]
    _outputs: list[Tensor]
    _by_ref_inputs: set[Tensor]
    # How deeply calls, loops and branches nest inside it.
    _depth: int
    # The nodes that call this graph, each with the graph that it is in.
    _callers: list[tuple[Graph, Node]]
    _hooks: dict[int, Callable[[Any], object]]
    # If its gradient runs it again: the tensors saved all the same, and the graphs whose calls
    # were replaced by their ops to reach those.
    _kept: set[Tensor] | None = None
    _inlined: frozenset[Graph] = frozenset()

    def __init__(self) -> None:
        raise TypeError("A Graph cannot be constructed. Use ir.main_graph or ir.create_graph.")

    @classmethod
    def _create(cls, ir: Ir, name: str) -> Graph:
        self = object.__new__(cls)
        self._ir, self._name = ir, name
        self._nodes, self._inputs, self._outputs, self._callers = [], [], [], []
        self._depth = 0
        self._tensors, self._hooks, self._by_ref_inputs = {}, {}, set()
        ir._graphs[name] = self
        return self

    @property
    def id(self) -> str:
        """The same as `name`."""
        return self._name

    @property
    def name(self) -> str:
        """Empty for the main graph; otherwise unique in the Ir."""
        return self._name

    @property
    def ir(self) -> Ir:
        """The Ir that owns the graph."""
        return self._ir

    @property
    def main_graph(self) -> Graph:
        """The main graph of its Ir."""
        return self._ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs, in the order that calls fill them."""
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs, in the order that calls return them."""
        return tuple(self._outputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The inputs, keyed by `Tensor.name`."""
        return {t.name: t for t in self._inputs}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor, in the order made."""
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, remote ones too, sorted by id."""
        return self._sorted(Variable)

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, sorted by id."""
        return self._sorted(Constant)

    def _sorted(self, kind: type[T]) -> tuple[T, ...]:
        found = {name: t for name, t in self._tensors.items() if isinstance(t, kind)}
        return tuple(found[name] for name in sorted(found))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that this one calls directly."""
        return tuple(dict.fromkeys(graph for node in self._nodes for graph in node.op.graphs))

    def get_tensor(self, tensor_id: str) -> Tensor:
        """The tensor with this id. Raises `ValueError` if there is none."""
        t = self._tensors.get(tensor_id.removeprefix(f"{self._name}/"))
        if t is None:
            raise ValueError(f"{self} has no tensor with the id '{tensor_id}'.")
        return t

    def register_op_created_hook(self, fn: Callable[[Any], object]) -> int:
        """Call `fn` with each op that is added to this graph. Returns a handle to remove it by."""
        handle = next(_hook_handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Stop calling a hook. Raises `ValueError` for an unknown handle."""
        if self._hooks.pop(handle, None) is None:
            raise ValueError(f"{self} has no hook with the handle {handle}.")

    def _append(self, node: Node) -> None:
        node.number = next(self._ir._node_numbers)
        self._nodes.append(node)
        for graph in dict.fromkeys(node.op.graphs):
            graph._callers.append((self, node))
        for hook in list(self._hooks.values()):
            hook(node)

    def _unique_name(self, wanted: str) -> str:
        """`wanted` within the active name scopes, with a suffix if that is taken."""
        name = stem = "/".join((*context.name_scopes, wanted))
        while name in self._tensors or (not self._name and name in self._ir._streams):
            name = f"{stem}__t{next(self._ir._name_clashes)}"
        return name

    def __enter__(self) -> Self:
        context._enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        context._leave()

    def __contains__(self, t: object) -> bool:
        if not isinstance(t, Tensor):
            raise TypeError(f"Only a Tensor can be in a graph, not {type(t).__name__}.")
        return t._graph is self

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Add an input to the current graph. Changes to a `by_ref` one reach the caller's tensor."""
    graph = context.graph
    t = Tensor._create(graph, name, TensorSpec(shape, dtype, meta_shape))
    graph._inputs.append(t)
    if by_ref:
        graph._by_ref_inputs.add(t)
    return t


def graph_output(t: Tensor) -> None:
    """Add a tensor to the current graph's outputs."""
    graph = context.graph
    if t not in graph:
        raise ValueError(f"{t} is not in the current graph, {graph}, so it cannot be its output.")
    graph._outputs.append(t)
