"""Pipeline parallelism: a role for each stage, and the transfers between them."""

from collections.abc import Callable

import replicasim as rs
from replicasim import Tensor, ops
from replicasim.models._blocks import graph_over
from replicasim.models._plan import Mesh
from replicasim.models._transformer import Tensors, integers
from replicasim.ops import collectives


def on_stage(
    mesh: Mesh, stage: int, state: Tensors, fill: Callable[[dict[str, Tensor]], None]
) -> None:
    """Add the ops that `fill` makes from `state`, for the replicas of one stage alone."""
    if mesh.plan.pp == 1:
        fill(dict(state))
        return
    graph, idle = graph_over(state, f"stage_{stage}", fill), mesh.ir.create_empty_graph("idle")
    is_here = ops.equal(ops.replica_index(mesh.pipeline), integers(stage))
    ops.conditional(is_here, graph, idle, then_inputs=list(state.values()))


def transfer(mesh: Mesh, t: Tensor, pairs: list[tuple[int, int]], receives: bool = True) -> Tensor:
    """Send `t` if this stage is a source, and give what arrives, or `t` unless it `receives`."""
    # Where a tensor-parallel group has one activation, each member sends a part of it over the
    # slow link, and the receivers gather the parts over their fast ones.
    tp = mesh.plan.tp
    in_parts = tp > 1 and not mesh.splits_sequence and t.nelms % tp == 0
    sent = collectives.replicated_slice(t.reshape_((tp, -1)), 0, mesh.tensor) if in_parts else t
    arrived = collectives.replicated_permute(sent, pairs, mesh.pipeline)
    if not receives:
        return t
    if in_parts:
        arrived = collectives.replicated_all_gather(arrived, 0, mesh.tensor, "concat")
    return arrived.reshape(t.shape)


def summed_over_ends(mesh: Mesh, gradient: Tensor) -> Tensor:
    """The sum of the first and the last stage's gradients of the table that they share."""
    stages = mesh.plan.pp
    if stages % 2:
        return collectives.replicated_all_reduce(gradient, "add", mesh.pipeline)
    size = mesh.plan.replicas // stages
    pairs = [min(s, stages - 1 - s) * size + r for s in range(stages) for r in range(size)]
    ends = mesh.ir.replica_grouping_from_assignments(pairs)
    return collectives.replicated_all_reduce(gradient, "add", ends)


def zeros(spec: rs.TensorSpec, name: str) -> Tensor:
    return ops.init(spec.shape, spec.dtype, name, "zero", spec.meta_shape)
