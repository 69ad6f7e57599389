"""Graphs whose inputs are given by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from replicasim import ops
from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim._support.choices import check_choice
from replicasim.addons._gradient_records import GradientRecords, Saved, differentiate
from replicasim.addons.named_tensors import NamedTensors, TensorMap
from replicasim.ops._control.call import CallSiteInfo
from replicasim.ops._control.call_sites import spread
from replicasim.transforms import GradGraphInfo

if TYPE_CHECKING:
    from replicasim.addons.module import Module

__all__ = ["BoundGraph", "GraphWithNamedArgs"]

_METHODS = ("auto", "build_grad", "autodiff")


class BoundGraph:
    """A graph with the caller's tensors for some of its inputs, in the dict `args`."""

    def __init__(self, graph: Graph, args: TensorMap | None = None) -> None:
        self.graph = graph
        self.args = dict(args or {})

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """`ops.call` with these inputs and the bound ones. The entries of `args` win."""
        return self.call_with_info(*targs, args=args).outputs

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> CallSiteInfo:
        """As `call`, but returns the call site."""
        return ops.call_with_info(self.graph, *targs, inputs_dict=self.bind(args).args)

    def bind(self, args: TensorMap | None) -> BoundGraph:
        """A new one, with these inputs bound as well."""
        return BoundGraph(self.graph, {**self.args, **(args or {})})

    def subgraph_io_map(
        self, *targs: Any, args: TensorMap | None = None, outs: Iterable[Tensor] | None = None
    ) -> dict[Tensor, Tensor]:
        """From the graph's inputs to what such a call would pass, and its outputs to `outs`."""
        return {
            **dict(zip(self.graph.inputs, spread(targs), strict=False)),
            **self.bind(args).args,
            **dict(zip(self.graph.outputs, outs or (), strict=False)),
        }


class GraphWithNamedArgs:
    """A graph, with a tree `args` of the inputs that are bound by name, such as its variables."""

    def __init__(
        self,
        graph: Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: Module | None = None,
        aux: Mapping[Any, Any] | None = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
    ) -> None:
        self.graph = graph
        self.args = args or NamedTensors()
        self.called_graphs_grad_info: dict[Graph, GradGraphInfo] = GradientRecords.of(
            called_graphs_grad_info
        )
        self.autodiff_applied = False
        self._grad_graph_info, self._module = grad_graph_info, from_module
        self._aux = aux if isinstance(aux, Saved) else Saved(aux or {})

    @classmethod
    def from_grad_graph(
        cls, grad_graph_info: GradGraphInfo, args: NamedTensors | None = None
    ) -> Self:
        """The gradient graph that this describes."""
        return cls(grad_graph_info.graph, args, grad_graph_info)

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        """How a gradient graph connects to its forward graph. Any other raises `AttributeError`."""
        if self._grad_graph_info is None:
            raise AttributeError(
                f"'{self.graph.name}' has no grad_graph_info, since it is not a gradient graph."
            )
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo | None) -> None:
        self._grad_graph_info = info

    def bind(self, args: NamedTensors | None = None) -> BoundGraph:
        """Give each named input the tensor at its path in `args`, if there is one."""
        return BoundGraph(self.graph, self.args.to_mapping(args or NamedTensors()))

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """As `BoundGraph.call`, with nothing bound."""
        return BoundGraph(self.graph).call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> CallSiteInfo:
        """As `BoundGraph.call_with_info`, with nothing bound."""
        return BoundGraph(self.graph).call_with_info(*targs, args=args)

    def copy(self) -> Self:
        """Another wrapper of the same graph, with a copy of `args`."""
        origin = self._module, self._aux, self.called_graphs_grad_info
        return type(self)(self.graph, self.args.copy(), self._grad_graph_info, *origin)

    def print_schedule(self) -> str:
        """The graph as text, with a line for each op. It prints nothing."""
        graph = self.graph
        lines = [f"Graph {graph.name or '(main)'}", f"  inputs: {_listed(graph.inputs)}"]
        for node in graph._nodes:
            label = " ".join([node.op.label, *(callee.name for callee in node.op.graphs)])
            lines.append(f"    {label}({_listed(node.inputs)}) -> ({_listed(node.outputs)})")
        return "\n".join([*lines, f"  outputs: {_listed(graph.outputs)}"])

    def autodiff(
        self,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
        method: str = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        """The gradient graph, by the module's `"build_grad"`, by `"autodiff"`, or the first of
        those that is possible. A second call needs `force`."""
        check_choice("method", method, _METHODS)
        if self.autodiff_applied and not force:
            raise RuntimeError(
                f"'{self.graph.name}' has already been differentiated, which added to its outputs. "
                "Pass force=True to do it again."
            )
        if method != "autodiff" and self._module is not None and self._module.implements_grad_graph:
            gradient = self._module.create_grad_graph(self, grads_provided, grads_required)
        elif method == "build_grad":
            raise RuntimeError(f"'{self.graph.name}' was not made by a module with a build_grad.")
        else:
            info = differentiate(self, grads_provided, grads_required, called_graphs_grad_info)
            gradient = GraphWithNamedArgs.from_grad_graph(info)
        self.autodiff_applied = True
        return gradient

    def __repr__(self) -> str:
        return f"GraphWithNamedArgs[{self.graph.name} args={self.args.keys_flat()}]"


def _listed(tensors: Iterable[Tensor]) -> str:
    return ", ".join(f"{t.name}: {t.spec}" for t in tensors)
