"""Which replica holds which part of each weight, and the collectives of data parallelism."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

import replicasim as rs
from replicasim import ReplicaGrouping, Tensor
from replicasim._ir.variables import Variable
from replicasim._support.arrays import Array, Shape
from replicasim.models._plan import Mesh
from replicasim.models._weights import OUTPUT, TOKENS, Weight, weights_of_part
from replicasim.ops import collectives
from replicasim.ops._casts import in_dtype


@dataclass(frozen=True)
class Parameter:
    """A weight under a plan. Tensor and expert parallelism cut it in pieces, which ZeRO shards."""

    name: str
    weight: Weight
    mesh: Mesh

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def data_group(self) -> ReplicaGrouping:
        """The replicas that have one piece and different tokens."""
        return self.mesh.expert_data if self.weight.of_experts else self.mesh.data

    @property
    def is_sharded(self) -> bool:
        return self.mesh.plan.zero > 0 and self.data_group.group_size > 1

    @property
    def _cuts(self) -> dict[int, int]:
        """The number of pieces along each axis that is cut, the slowest to vary first."""
        plan, (_, wide_axis, of_experts) = self.mesh.plan, self.weight
        return ({0: plan.ep} if of_experts else {}) | (
            {} if wide_axis is None else {wide_axis: plan.tp}
        )

    @property
    def pieces(self) -> int:
        return math.prod(self._cuts.values())

    @property
    def shape(self) -> Shape:
        """A piece's shape. Only a vocabulary can need padding."""
        cuts = self._cuts
        return tuple(-(-size // cuts.get(axis, 1)) for axis, size in enumerate(self.weight.shape))

    def _window(self, piece: int) -> tuple[slice, ...]:
        cuts = self._cuts
        place = dict(zip(cuts, np.unravel_index(piece, [*cuts.values()]), strict=True))
        starts = (place.get(axis, 0) * size for axis, size in enumerate(self.shape))
        return tuple(slice(at, at + size) for at, size in zip(starts, self.shape, strict=True))

    def variable(
        self, name: str, values: Mapping[str, Array], dtype: rs.dtype = rs.float32
    ) -> tuple[Variable, Tensor]:
        """A variable laid out as this weight, and what ops see of it. No `values` means zeros."""

        def piece(number: int) -> Array:
            data = np.zeros(self.shape, np.float32)
            if values:
                part = np.asarray(values[name])[self._window(number)]
                data[: len(part)] = part
            return data

        grouping = self.mesh.ir.replica_grouping(stride=self.pieces)
        if self.is_sharded:
            shards = self.data_group.group_size
            return rs.replica_sharded_variable(
                piece, dtype, name, True, grouping, shards, shape=self.shape, per_group=True
            )
        variable = rs.variable(piece, dtype, name, True, grouping, shape=self.shape, per_group=True)
        return variable, variable

    def joined(self, data: Array) -> Array:
        """The whole weight, from what a session reads of such a variable."""
        whole = np.empty(self.weight.shape, np.float32)
        for number, piece in enumerate(data.reshape(self.pieces, *self.shape)):
            part = whole[self._window(number)]
            part[...] = piece[: len(part)]
        return whole


def parameters_of(mesh: Mesh, part: str) -> dict[str, Parameter]:
    """The parameters that a part of the model reads, by their names inside it."""
    aliases = {OUTPUT: TOKENS} if mesh.config.tied else {}
    return {
        name: Parameter(aliases.get(f"{part}.{name}", f"{part}.{name}"), weight, mesh)
        for name, weight in weights_of_part(mesh.config, part).items()
    }


Values = dict[Parameter, Tensor]


def _side_by_side(
    values: Values, dtype: rs.dtype, collective: Callable[[Parameter, Tensor], Tensor]
) -> Values:
    """Casts first and then collectives, grouping by grouping, so that those merge into one call."""
    cast = {parameter: in_dtype(t, dtype) for parameter, t in values.items()}
    return {p: collective(p, cast[p]) for p in sorted(cast, key=lambda p: p.weight.of_experts)}


def working_weights(masters: Values, dtype: rs.dtype) -> Values:
    """Whole pieces in the dtype of the computation."""

    def gather(parameter: Parameter, t: Tensor) -> Tensor:
        if not parameter.is_sharded:
            return t
        return collectives.replicated_all_gather(t, group=parameter.data_group)

    return _side_by_side(masters, dtype, gather)


def summed_gradients(gradients: Values, dtype: rs.dtype) -> Values:
    """The sums over the data-parallel group, laid out as the master weights are."""

    def reduce(parameter: Parameter, t: Tensor) -> Tensor:
        group = parameter.data_group
        if parameter.is_sharded:
            return collectives.replicated_reduce_scatter(t, "add", group, True)
        return t if group.group_size == 1 else collectives.replicated_all_reduce_(t, "add", group)

    return _side_by_side(gradients, dtype, reduce)


def summed_over_positions(gradients: Values, mesh: Mesh) -> Values:
    """Under sequence parallelism, a weight that is not cut has met only some of the positions."""
    whole = {p: t for p, t in gradients.items() if p.weight.wide_axis is None}
    return gradients | {
        p: collectives.replicated_all_reduce(t, "add", mesh.tensor) for p, t in whole.items()
    }
