"""Asking an op what it does, by running its kernel on a few elements."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from replicasim._ir.replica import Replica
from replicasim._program.program import Step
from replicasim._program.storage import View
from replicasim._support.arrays import Array, Shape


class _Bench:
    """As much of a replica as a pure kernel needs."""

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)


def probe(step: Step, inputs: Sequence[Array], result: View, length: int) -> Array | None:
    """One result of a step, flat, if its flat inputs were these and its outputs `length` long.

    None if the op cannot say: it is not a pure function, or its kernel needs the true shapes.
    """
    op = step.op
    if not op.deterministic or op.effect is not None:
        return None

    def operand(view: View, values: Array) -> Array:
        shape = view.spec.shape
        longest = shape.index(max(shape)) if shape else None
        dtype = view.spec.dtype
        array = values.astype(dtype.as_numpy()).astype(op.kernel_dtype(dtype).as_numpy())
        return array.reshape([values.size if axis == longest else 1 for axis in range(len(shape))])

    try:
        with np.errstate(all="ignore"):
            arrays = {v: operand(v, values) for v, values in zip(step.inputs, inputs, strict=True)}
            for view in step.outputs:
                arrays.setdefault(view, operand(view, np.zeros(length if view.spec.shape else 1)))
            operands = [arrays[view] for view in step.outputs + step.inputs]
            for call in list(op.bind(cast(Replica, _Bench()), *operands)):
                call()
            return arrays[result].astype(result.spec.dtype.as_numpy()).reshape(-1)
    except Exception:
        return None
