"""The gradient tensors that no op's own rule makes: zeros, sums and conversions."""

from collections.abc import Sequence

import numpy as np

from replicasim import ops
from replicasim._ir.node import apply
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim.ops._math.elementwise import broadcast_to
from replicasim.ops._transfers.utility import Identity


class Relabel(Identity):
    """The same values as a new tensor, which may differ in its meta shape."""

    name = "copy"
    spec: TensorSpec

    def infer(self, x: TensorSpec) -> TensorSpec:
        return self.spec


def copied(g: Tensor) -> Tensor:
    return apply(Relabel(g.spec), g=g)


def conformed(g: Tensor, spec: TensorSpec) -> Tensor:
    """`g`, which has the right shape, with the dtype and meta shape of its forward tensor."""
    if g.dtype is not spec.dtype:
        g = ops.cast(g, spec.dtype)
    return g if g.meta_shape == spec.meta_shape else apply(Relabel(spec), g=g)


def summed(parts: Sequence[Tensor], spec: TensorSpec) -> Tensor:
    """The sum of any number of gradients of this spec."""
    if parts:
        return parts[0] if len(parts) == 1 else ops.add_n(parts)
    zero = constant(np.zeros((), spec.dtype.as_numpy()), spec.dtype, "zero")
    return conformed(broadcast_to(zero, spec.shape), spec)
