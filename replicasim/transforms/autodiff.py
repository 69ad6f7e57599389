"""Reverse-mode differentiation of a graph."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Literal, overload

from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim.errors import ProgramError
from replicasim.transforms._backward import Differentiator, callees_deepest_first
from replicasim.transforms._grad_info import (
    ExpectedConnection,
    ExpectedConnectionType,
    Gaps,
    GradGraphInfo,
)
from replicasim.transforms._lost_gradients import lost_gradients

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
    `return_all_grad_graphs` gives a dict of them all. If a required gradient would pass through an
    op that has none, a warning names the op.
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

    given = dict(called_graphs_grad_info or {})
    gaps: Gaps = {}
    for callee, info in given.items():
        if not isinstance(info, GradGraphInfo) or info.forward_graph is not callee:
            raise TypeError(f"called_graphs_grad_info needs the GradGraphInfo of {callee}.")
        gaps |= info._gaps
    for caller in (graph, *callees_deepest_first(graph, given, with_loops=True)) if given else ():
        for callee in caller._inlined & given.keys():
            raise ProgramError.at(
                f"called_graphs_grad_info cannot give the gradient of '{callee.name}', since "
                f"'{caller.name}' keeps tensors inside it. Keep the results of the call instead."
            )

    def missing(t: Tensor) -> ProgramError:
        losses = lost_gradients(graph, provided, [t], gaps, given)
        return ProgramError.at(
            f"Unable to provide required gradient for '{t.id}': it is unused, detached, or read "
            "only by ops that have no gradient for it. Leave it out of grads_required."
            + "".join(f"\n  {loss.source}: {loss.text}" for loss in losses)
        )

    infos = dict(given)
    differentiator = Differentiator(infos, gaps)
    differentiator.differentiate_callees(graph, with_loops=return_all_grad_graphs)
    info = differentiator.differentiate(graph, provided, required, missing)
    for loss in lost_gradients(graph, provided, required, gaps, given):
        warnings.warn(
            f"{loss.source}: {loss.text}\n  The gradients of '{graph.name}' leave that path out. "
            "If that is meant, say so with ops.detach.",
            stacklevel=2,
        )
    return infos if return_all_grad_graphs else info


def _own_tensors(
    graph: Graph, name: str, given: Iterable[Tensor] | None, default: Iterable[Tensor]
) -> list[Tensor]:
    tensors = list(default if given is None else given)
    for t in tensors:
        if t not in graph:
            raise ProgramError.at(f"{name} holds {t}, which is not in the graph '{graph.name}'.")
    return tensors
