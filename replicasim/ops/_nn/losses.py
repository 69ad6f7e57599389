"""The ops behind `negative_log_likelihood`."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from replicasim import dtypes
from replicasim._ir.cost import Cost
from replicasim._ir.node import apply
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._indexing.indices import BoundIndices, require_integers
from replicasim.ops._nn.fused import FusedGradient

# What keeps a probability of 0 from giving an infinite loss or gradient.
_LOSS_FLOOR = 1e-7
_GRADIENT_FLOOR = 1e-10
_HALF_FLOOR = 6.104e-5


class _Picked(NamedTuple):
    """What the labels select in one run."""

    # The rows whose label is a class and is not ignored, and where it points in the flat `probs`.
    rows: Array | slice
    positions: Array
    # A mask of the rows that are ignored, if there may be any.
    ignored: Array | None
    divisor: int


class _Labels:
    """Labels bound to their probabilities. After `pick`, `p` has each row's entry, or 0."""

    def __init__(self, replica: Replica, op: "Likelihood", probs: Array, labels: Array) -> None:
        count, classes = labels.size, probs.shape[-1]
        self.p = replica.scratch((count,), probs.dtype)
        self._probs, self._labels = probs.reshape(-1), labels.reshape(-1)
        self._indices = BoundIndices(replica, labels, classes)
        self._starts, self._ones = np.arange(count) * classes, np.ones(count, probs.dtype)
        self._reduction, self._ignore_index = op.reduction, op.ignore_index
        if op.ignore_index is not None and op.ignore_index < 0 and labels.dtype == np.uint32:
            # That is what a negative label became when it was converted.
            self._ignore_index = op.ignore_index % 2**32
        divisor = max(1, count) if op.reduction == "mean" else 1
        self._every_row = _Picked(slice(None), self._indices.values, None, divisor)

    def pick(self) -> _Picked:
        indices = self._indices
        in_range = indices.load()
        positions = np.add(indices.values, self._starts, indices.values)
        ignored = None if self._ignore_index is None else self._labels == self._ignore_index
        left_out = 0 if ignored is None else int(np.count_nonzero(ignored))
        if in_range and not left_out:
            self._probs.take(positions, None, self.p, "clip")
            return self._every_row

        rows = ~(indices.outside if ignored is None else indices.outside | ignored)
        positions = positions[rows]
        self.p.fill(0)
        self.p[rows] = self._probs[positions]
        return _Picked(rows, positions, ignored, max(1, self._every_row.divisor - left_out))

    def store_loss(self, loss: Array, picked: _Picked) -> None:
        """Fill the flat `loss`, once `p` has been replaced by its logarithm."""
        if picked.ignored is not None:
            self.p[picked.ignored] = 0
        # Subtracting from 0, unlike negating, leaves no -0.0.
        if self._reduction == "none":
            np.subtract(0, self.p, loss)
        else:
            loss[0] = 0 - self.p.dot(self._ones) / picked.divisor


class Likelihood(Op):
    reduction: str
    ignore_index: int | None
    float_only = True

    def loss_spec(self, probs: TensorSpec, labels: TensorSpec) -> TensorSpec:
        if not probs.rank:
            raise ProgramError("the probabilities need an axis for the classes.")
        return TensorSpec(labels.shape if self.reduction == "none" else (), probs.dtype)


class NllLoss(Likelihood):
    log_prob: bool
    # Kernels see float16 as float32, so they cannot tell.
    dtype: dtypes.dtype

    def infer(self, probs: TensorSpec, labels: TensorSpec) -> TensorSpec:
        require_integers("labels", labels)
        if labels.shape != probs.shape[:-1]:
            raise ProgramError(f"the labels must have the shape {probs.shape[:-1]}, one a row.")
        return self.loss_spec(probs, labels)

    def bind(self, replica: Replica, loss: Array, probs: Array, labels: Array) -> Iterable[Call]:
        bound, loss = _Labels(replica, self, probs, labels), loss.reshape(-1)
        floor = np.array(_HALF_FLOOR if self.dtype is dtypes.float16 else _LOSS_FLOOR, probs.dtype)
        p = bound.p

        def call() -> None:
            picked = bound.pick()
            if not self.log_prob:
                np.log(np.maximum(p, floor, out=p), p)
            bound.store_loss(loss, picked)

        yield call

    def cost(self, loss: TensorSpec, probs: TensorSpec, labels: TensorSpec) -> Cost:
        return Cost(calls=10, elements=4 * labels.nelms)

    def grad(self, g: Tensor, loss: Tensor, probs: Tensor, labels: Tensor) -> tuple[Tensor, None]:
        return apply(NllLossGrad(self), g=g, probs=probs, labels=labels), None


class NllLossGrad(FusedGradient):
    loss: NllLoss

    def infer(self, g: TensorSpec, probs: TensorSpec, labels: TensorSpec) -> TensorSpec:
        return TensorSpec(probs.shape, probs.dtype)

    def bind(
        self, replica: Replica, out: Array, g: Array, probs: Array, labels: Array
    ) -> Iterable[Call]:
        bound, out = _Labels(replica, self.loss, probs, labels), out.reshape(-1)
        is_half = self.loss.dtype is dtypes.float16
        floor = np.array(_HALF_FLOOR if is_half else _GRADIENT_FLOOR, probs.dtype)
        p, g = bound.p, g.reshape(-1)

        def call() -> None:
            rows, positions, _, divisor = bound.pick()
            if self.loss.log_prob:
                p.fill(1)
            else:
                np.maximum(p, floor, out=p)
            np.divide(g / -divisor, p, p)
            out.fill(0)
            out[positions] = p[rows]

        yield call

    def cost(self, out: TensorSpec, g: TensorSpec, probs: TensorSpec, labels: TensorSpec) -> Cost:
        return Cost(calls=12, streamed=out.nbytes, elements=4 * labels.nelms)


class NllLossWithSoftmaxGrad(Likelihood):
    def infer(self, probs: TensorSpec, labels: TensorSpec, g: TensorSpec) -> Sequence[TensorSpec]:
        return self.loss_spec(probs, labels), TensorSpec(probs.shape, probs.dtype)

    def check(self, probs: TensorSpec, labels: TensorSpec, g: TensorSpec) -> None:
        require_integers("labels", labels)
        if labels.nelms != (rows := math.prod(probs.shape[:-1])):
            raise ProgramError(f"there are {labels.nelms} labels for {rows} rows.")
        if g.nelms != 1 and (self.reduction != "none" or g.nelms != rows):
            raise ProgramError(
                "loss_grad must be a scalar, or with reduction 'none' have the labels' shape."
            )

    def bind(
        self, replica: Replica, loss: Array, dx: Array, probs: Array, labels: Array, g: Array
    ) -> Iterable[Call]:
        bound, loss, flat = _Labels(replica, self, probs, labels), loss.reshape(-1), dx.reshape(-1)
        probs, dx = (array.reshape(labels.size, probs.shape[-1]) for array in (probs, dx))
        floor, one = np.array(_LOSS_FLOOR, dx.dtype), np.ones((), dx.dtype)
        p, at_labels = bound.p, replica.scratch(bound.p.shape, dx.dtype)
        is_scalar = g.size == 1
        scale = replica.scratch(() if is_scalar else p.shape, dx.dtype)
        g, column = g.reshape(scale.shape), scale if is_scalar else scale[:, None]

        def call() -> None:
            picked = bound.pick()
            scale[...] = g.item() / picked.divisor if is_scalar else g
            np.multiply(probs, column, dx)
            np.multiply(np.subtract(p, one, at_labels), scale, at_labels)
            flat[picked.positions] = at_labels[picked.rows]
            if picked.ignored is not None:
                dx[picked.ignored] = 0
            np.log(np.add(p, floor, p), p)
            bound.store_loss(loss, picked)

        yield call

    def cost(
        self, loss: TensorSpec, dx: TensorSpec, probs: TensorSpec, labels: TensorSpec, g: TensorSpec
    ) -> Cost:
        return Cost(calls=16, streamed=2 * dx.nbytes, elements=6 * labels.nelms)
