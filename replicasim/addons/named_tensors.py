"""Trees of tensors and of arrays."""

from collections.abc import Mapping
from typing import Self

from replicasim import ops
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array
from replicasim.addons.dot_tree import DotTree

__all__ = ["NamedTensorData", "NamedTensors", "TensorMap", "print_named_tensors"]

TensorMap = Mapping[Tensor, Tensor]


class NamedTensors(DotTree[Tensor]):
    """A tree of tensors."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The leaves, sorted by their own names and not by path."""
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """Each leaf by its path."""
        return dict(self.to_dict())

    def remap(self, mapping: TensorMap) -> Self:
        """The same tree with each leaf looked up in `mapping`."""
        return self.map(mapping.__getitem__)


class NamedTensorData(DotTree[Array]):
    """A tree of arrays."""


def print_named_tensors(named_tensors: NamedTensors) -> NamedTensors:
    """`ops.print_tensor` of each leaf, with its path as the title."""
    leaves = named_tensors.to_dict().items()
    return NamedTensors.from_dict({path: ops.print_tensor(t, path) for path, t in leaves})
