"""Applying a plan to the network: a function for each kind of parallelism inside a layer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import replicasim as rs
from replicasim import Graph, ReplicaGrouping, Tensor, ops, transforms
from replicasim.models._plan import Mesh
from replicasim.models._transformer import Function, Tensors, Transformer, plain_attention
from replicasim.ops import collectives


def apply_plan(mesh: Mesh) -> Transformer:
    plan = mesh.plan
    model = Transformer(mesh.config, plan.micro_batch, mesh.seq, mesh.dtype, plan.capacity_factor)
    if plan.attention == "plain":
        model = replace(model, attend=plain_attention, needs_mask=True)
    if plan.kernels != "eager":
        # One kernel for both ops has no result in between to save.
        model = replace(model, swiglu=partial(transforms.checkpoint, model.swiglu))
    if plan.recompute == "selective" and mesh.follows_megatron:
        model = recompute_attention(model)
    if mesh.splits_sequence:
        model = sequence_parallel(model, mesh.tensor, regather=mesh.follows_megatron)
    elif plan.tp > 1:
        model = tensor_parallel(model, mesh.tensor)
    if plan.cp > 1:
        model = context_parallel(model, mesh.context)
    if plan.ep > 1:
        model = expert_parallel(model, mesh.expert)
    return model


def own_part(t: Tensor, group: ReplicaGrouping) -> Tensor:
    """This member's run of a vector."""
    return collectives.replicated_slice(t, 0, group).flatten()


def _split_wide_axes(
    model: Transformer, group: ReplicaGrouping, enter: Function, leave: Function
) -> Transformer:
    """Each member has some of the heads, of the MLP's features and of the vocabulary."""

    def look_up(table: Tensor, tokens: Tensor) -> Tensor:
        first = ops.replica_index(group) * table.shape[0]
        return leave(ops.gather(table, tokens - first, zero_OOR=True))

    return replace(
        model,
        look_up=look_up,
        widen=lambda x, matrices: model.widen(enter(x), matrices),
        narrow=lambda x, matrix: leave(model.narrow(x, matrix)),
        own_heads=lambda heads: own_part(model.own_heads(heads), group),
    )


def tensor_parallel(model: Transformer, group: ReplicaGrouping) -> Transformer:
    """Between the blocks, every member has every row."""
    enter = partial(collectives.replicated_all_reduce_identical_inputs, op="add", group=group)
    leave = partial(collectives.replicated_all_reduce_identical_grad_inputs, op="add", group=group)
    return _split_wide_axes(model, group, enter, leave)


def sequence_parallel(model: Transformer, group: ReplicaGrouping, regather: bool) -> Transformer:
    """Tensor parallelism in which, between the blocks, each member has a run of the positions.

    With `regather` a block saves only its own rows, and gathers them again for the backward pass.
    """

    def enter(x: Tensor) -> Tensor:
        rows = x.rank - 2
        return collectives.replicated_all_gather(
            x, rows, group, "concat", gradient="reduce_scatter"
        )

    def leave(x: Tensor) -> Tensor:
        return collectives.replicated_reduce_scatter(x, "add", group, axis=x.rank - 2)

    split = _split_wide_axes(model, group, enter, leave)

    def widen(x: Tensor, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        return transforms.checkpoint(split.widen, x, matrices)

    return replace(
        split,
        widen=widen if regather else split.widen,
        held_positions=lambda positions: own_part(positions, group),
    )


def context_parallel(model: Transformer, group: ReplicaGrouping) -> Transformer:
    """Each member reads a run of the positions, and attends over all of them with some heads."""

    def to_heads(t: Tensor) -> Tensor:
        batch, heads, seq, size = t.shape
        # Where there are too few heads of keys and values to go round, members get copies.
        if (copies := group.group_size // math.gcd(heads, group.group_size)) > 1:
            t = ops.broadcast_to(t[:, :, None], (batch, heads, copies, seq, size))
            t = t.reshape((batch, heads * copies, seq, size))
        return collectives.replicated_all_to_all(t, 1, 2, group)

    def attend(q: Tensor, k: Tensor, v: Tensor, p: float, given: Tensors) -> Tensor:
        mixed = model.attend(to_heads(q), to_heads(k), to_heads(v), p, given)
        return collectives.replicated_all_to_all(mixed, 2, 1, group)

    return replace(
        model,
        attend=attend,
        read_positions=lambda positions: own_part(positions, group),
        own_heads=lambda heads: own_part(model.own_heads(heads), group),
    )


def expert_parallel(model: Transformer, group: ReplicaGrouping) -> Transformer:
    """Each member has some of the experts, and runs them on the rows of all members."""

    def at_experts(experts: Function, rows: Tensor) -> Tensor:
        results = experts(collectives.replicated_all_to_all(rows, 0, 1, group))
        return collectives.replicated_all_to_all(results, 1, 0, group)

    return replace(model, at_experts=at_experts)


def recompute_attention(model: Transformer) -> Transformer:
    """Megatron's selective recomputation: all that lies between queries and attention's result."""

    def attend(q: Tensor, k: Tensor, v: Tensor, p: float, given: Tensors) -> Tensor:
        def core(q: Tensor, k: Tensor, v: Tensor, **given: Tensor) -> Tensor:
            return model.attend(q, k, v, p, given)

        result: Tensor = transforms.checkpoint(core, q, k, v, **given)
        return result

    return replace(model, attend=attend)


def recomputed_layer(model: Transformer, mesh: Mesh, **inputs: rs.TensorSpec) -> Graph:
    """torchtitan's recomputation.

    `selective` keeps the results of flash attention, of every second projection and of
    reduce-scatters.
    """
    kept: list[Tensor] = []

    def widen(x: Tensor, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        products = model.widen(x, matrices)
        kept.extend(products[::2])
        return products

    def narrow(x: Tensor, matrix: Tensor) -> Tensor:
        product = model.narrow(x, matrix)
        kept.extend([product] * mesh.splits_sequence)
        return product

    def layer(x: Tensor, **given: Tensor) -> Tensor:
        return replace(model, widen=widen, narrow=narrow).layer(x, given)

    graph = mesh.ir.create_graph(layer, **inputs)
    if mesh.plan.recompute == "full":
        return transforms.recompute(graph)
    return transforms.recompute(graph, [*kept, *["attention"] * (mesh.plan.attention == "flash")])
