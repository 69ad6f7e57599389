"""Gradient graphs with named arguments, which may accumulate their results."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.graph import Graph
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.node import current_source
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim.addons._building import inside
from replicasim.addons._gradient_records import differentiate, plain
from replicasim.addons.dot_tree import sanitise
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.utils import duplicate_items
from replicasim.addons.variable_factory import NamedVariableFactories, VariableFactory
from replicasim.transforms import ExpectedConnectionType, GradGraphInfo
from replicasim.transforms._grad_info import boundary
from replicasim.transforms._rewrite import credited_to

__all__ = ["autodiff", "autodiff_with_accumulation", "remap_grad_info"]

_COUNTER = "mean_accum_counter"


def autodiff(
    graph: Graph | GraphWithNamedArgs,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
) -> GraphWithNamedArgs:
    """`transforms.autodiff`, with the gradient graphs that were recorded for what `graph` calls.

    The entries of `called_graphs_grad_info` win over those, and may hold wrapped graphs.
    """
    info = differentiate(graph, grads_provided, grads_required, called_graphs_grad_info)
    return GraphWithNamedArgs.from_grad_graph(info)


def autodiff_with_accumulation(
    graph: Graph | GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    replica_groupings: NamedReplicaGrouping | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that keeps the running mean of some gradients, and its state's factories.

    The means are the named arguments `accum.<path>`, and `mean_accum_counter` counts the calls: set
    it to zero to start again. The graph returns the gradients of `grads_required`, by default none.
    """
    accumulated = list(tensors_to_accumulate_grads)
    required = [] if grads_required is None else list(grads_required)
    named = graph.args.to_dict() if isinstance(graph, GraphWithNamedArgs) else {}
    known = {t: path for path, t in named.items()}
    paths = [known.get(t) or sanitise(t.name) for t in accumulated]
    if repeated := duplicate_items(paths):
        raise ValueError(f"Two tensors to accumulate have the path '{repeated[0]}'.")

    info = differentiate(graph, grads_provided, required + accumulated, called_graphs_grad_info)
    gradients = info.graph._outputs[len(required) :]
    del info.graph._outputs[len(required) :]
    with inside(info.graph):
        state = {_COUNTER: _zeros(_COUNTER, TensorSpec((), dtypes.float32), None)}
        for path, t in zip(paths, accumulated, strict=True):
            has_own = replica_groupings is not None and path in replica_groupings
            grouping = replica_groupings[path] if replica_groupings and has_own else None
            state[f"accum.{path}"] = _zeros(f"accum.{path}", t.spec, grouping)
        counter, *means = inputs = [factory.create_input() for factory in state.values()]
        _accumulate(info.graph, counter, dict(zip(means, gradients, strict=True)))
    args = NamedTensors.pack(state, inputs)
    return NamedVariableFactories.from_dict(state), GraphWithNamedArgs.from_grad_graph(info, args)


def _zeros(name: str, spec: TensorSpec, grouping: ReplicaGrouping | None) -> VariableFactory:
    zeros = partial(np.zeros, spec.shape, spec.dtype.as_numpy())
    return VariableFactory(zeros, spec.dtype, name, by_ref=True, replica_grouping=grouping)


def _accumulate(graph: Graph, counter: Tensor, gradients: Mapping[Tensor, Tensor]) -> None:
    """Fold each gradient into its mean as soon as it is made, so that it takes memory briefly."""
    source, nodes = current_source(), graph._nodes
    made_at = {t: position for position, node in enumerate(nodes) for t in node.outputs}
    order = {node: position for position, node in enumerate(nodes)}
    for mean, gradient in gradients.items():
        with credited_to(source, gradient._placement):
            ops.var_updates.accumulate_mean_(mean, gradient, counter)
        order |= dict.fromkeys(nodes[len(order) :], made_at.get(gradient, len(order)))
    nodes.sort(key=order.__getitem__)
    with credited_to(source, counter._placement):
        counter += 1


def remap_grad_info(
    grad_info: GradGraphInfo, forward_graph: Graph, backward_graph: Graph
) -> GradGraphInfo:
    """The same connections for two other graphs, whose inputs and outputs are in that order."""
    forward = plain(forward_graph)
    twins = boundary(grad_info.forward_graph, forward.inputs, forward.outputs)
    if lost := [t for t in (*grad_info.inputs, *grad_info.outputs) if t not in twins]:
        raise ValueError(f"'{forward.name}' has no input or output in the place of {lost[0]}.")
    provided = grad_info._inputs_of(ExpectedConnectionType.FwdGrad)
    saved = grad_info._inputs_of(ExpectedConnectionType.Fwd)
    return GradGraphInfo._create(
        plain(backward_graph),
        forward,
        [twins[t] for t in provided],
        [twins[t] for t in saved],
        [twins[t] for t in grad_info.outputs],
        grad_info._gaps,
    )
