"""Asking an op what it does, by running its kernel on a few elements."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np

from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._program.program import Step
from replicasim._program.storage import View
from replicasim._support.arrays import Array


def run_kernel(op: Op, operands: Sequence[Array], index: int | None = None) -> None:
    """Run a pure kernel, with no real replica. One that asks for an `index` raises without it."""
    bench = SimpleNamespace(scratch=np.zeros)
    if index is not None:
        bench.index = index
    for call in list(op.bind(cast(Replica, bench), *operands)):
        call()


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
            run_kernel(op, [arrays[view] for view in step.operands])
            return arrays[result].astype(result.spec.dtype.as_numpy()).reshape(-1)
    except Exception:
        return None
