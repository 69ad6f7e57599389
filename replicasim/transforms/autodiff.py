"""Reverse-mode differentiation of a graph."""

import warnings
from collections.abc import Container, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Literal, overload

from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim.errors import ProgramError
from replicasim.ops._control import Invocation, Repeat
from replicasim.transforms._backward import differentiate
from replicasim.transforms._grad_info import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
)

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: Literal[False] = False,
) -> GradGraphInfo: ...
@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    *,
    return_all_grad_graphs: Literal[True],
) -> dict[Graph, GradGraphInfo]: ...
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Build a graph that turns the gradients of `grads_provided` into those of `grads_required`.

    These are tensors of `graph`: by default its outputs and its inputs. The new graph takes the
    provided gradients, then the forward tensors that it reads; `graph` and its calls gain outputs
    for those. Called graphs are differentiated too, unless `called_graphs_grad_info` has them, and
    `return_all_grad_graphs` gives a dict of them all. Loops and transfers stop the gradient.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"autodiff needs a Graph, not {graph!r}. Make one with ir.create_graph.")
    provided = _own_tensors(graph, "grads_provided", grads_provided, graph.outputs)
    required = _own_tensors(graph, "grads_required", grads_required, graph.inputs)
    if not required:
        raise ProgramError.at(f"autodiff of '{graph.name}' needs a tensor in grads_required.")
    outputs = set(graph.outputs)
    for t in provided:
        if t not in outputs:
            warnings.warn(f"'{t.id}' is in grads_provided, but is not an output.", stacklevel=2)

    infos = dict(called_graphs_grad_info or {})
    for callee, info in infos.items():
        if not isinstance(info, GradGraphInfo) or info.forward_graph is not callee:
            raise TypeError(f"called_graphs_grad_info needs the GradGraphInfo of {callee}.")
    callees = _callees_deepest_first(graph, infos, with_loops=return_all_grad_graphs)
    for checked in (graph, *callees):
        _check_pure(checked)
    for callee in callees:
        results = list(dict.fromkeys(callee.outputs))
        infos[callee] = differentiate(callee, results, callee.inputs, infos, exact=False)
    infos[graph] = differentiate(graph, provided, required, infos, exact=True)
    return infos if return_all_grad_graphs else infos[graph]


def _own_tensors(
    graph: Graph, name: str, given: Iterable[Tensor] | None, default: Iterable[Tensor]
) -> list[Tensor]:
    tensors = list(default if given is None else given)
    for t in tensors:
        if t not in graph:
            raise ProgramError.at(f"{name} holds {t}, which is not in the graph '{graph.name}'.")
    return tensors


def _callees_deepest_first(graph: Graph, done: Container[Graph], with_loops: bool) -> list[Graph]:
    calls: dict[Graph, list[Graph]] = {}
    pending = [graph]
    while pending:
        caller = pending.pop()
        if caller not in calls:
            sites = (n.op for n in caller._nodes if with_loops or not isinstance(n.op, Repeat))
            calls[caller] = [callee for op in sites for callee in op.graphs if callee not in done]
            pending += calls[caller]
    try:
        return list(TopologicalSorter(calls).static_order())[:-1]
    except CycleError as cycle:
        raise ProgramError.at(f"'{cycle.args[1][0].name}' calls itself.") from None


def _check_pure(graph: Graph) -> None:
    for node in graph._nodes:
        by_ref = isinstance(node.op, Invocation) and node.op.by_ref
        if node.modifies or by_ref:
            raise ProgramError.at(
                f"'{graph.name}' cannot be differentiated, as it contains a modifying op: "
                f"{node.op.label}{' with an input by reference' if by_ref else ''}. "
                "Make a new tensor instead, such as `x = x + y` for `x += y`.",
                node.source,
            )
