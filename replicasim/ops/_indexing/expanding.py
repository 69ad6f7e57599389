"""NumPy's ways to make a tensor larger, built on other ops."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from replicasim._ir.node import apply, check_tensors, numbered, op_error
from replicasim._ir.spec import as_shape
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._support.choices import check_choice
from replicasim.ops._indexing.gather import gather
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._indexing.slicing import concat
from replicasim.ops._math.elementwise import BroadcastTo, broadcasts_to

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def broadcast_to(t: Tensor, shape: int | Iterable[int]) -> Tensor:
    """A copy of `t`, repeated to fill `shape` by NumPy's rules of broadcasting."""
    check_tensors(t=t)
    extents = as_shape(shape if isinstance(shape, Iterable) else [shape])
    if not broadcasts_to(t.shape, extents):
        raise op_error("broadcast_to", f"it does not broadcast to the shape {extents}.", [t])
    return apply(BroadcastTo(extents), t=t)


def stack(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = numbered("ts", ts)
    if not parts:
        raise ValueError("stack needs at least one tensor.")
    check_tensors(**parts)
    shape = parts["ts[0]"].shape
    if any(t.shape != shape for t in parts.values()):
        raise op_error("stack", "the shapes must be equal.", parts.values())
    if not -len(shape) - 1 <= axis <= len(shape):
        raise op_error("stack", f"there is no axis {axis} in the result.", parts.values())
    axis %= len(shape) + 1
    return concat([reshaped(t, (*shape[:axis], 1, *shape[axis:])) for t in parts.values()], axis)


def _for_each_end(name: str, values: ArrayLike, t: Tensor) -> list[list[int]]:
    try:
        pairs: list[list[int]] = np.broadcast_to(values, (t.rank, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"{name} must be a number, a pair (before, after), or a pair for each of the "
            f"{t.rank} axes, not {values!r}."
        ) from None
    return pairs


def pad(
    t: Tensor, pad_width: ArrayLike, mode: str = "constant", constant_values: ArrayLike = 0
) -> Tensor:
    """`t` with elements added at the ends of its axes, as by `np.pad`.

    `pad_width` and `constant_values` are each a number, a pair `(before, after)`, or a pair for
    each axis. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    check_tensors(t=t)
    check_choice("mode", mode, _PAD_MODES)
    widths = _for_each_end("pad_width", pad_width, t)
    if not all(isinstance(width, int) and width >= 0 for pair in widths for width in pair):
        raise ValueError(f"pad_width must hold integers of 0 or more, not {pad_width!r}.")
    fills = _for_each_end("constant_values", constant_values, t)

    padded = t
    for axis, pair in enumerate(widths):
        if any(pair) and mode == "constant":
            shape = padded.shape
            before, after = (
                broadcast_to(constant(fill, t.dtype), (*shape[:axis], width, *shape[axis + 1 :]))
                for width, fill in zip(pair, fills[axis], strict=True)
            )
            padded = concat([before, padded, after], axis)
        elif any(pair):
            sources = np.pad(np.arange(t.shape[axis], dtype=np.int32), pair, mode)  # type: ignore[call-overload]
            padded = gather(padded, constant(sources), axis)
    # Like every op without an underscore, it gives a copy.
    return apply(BroadcastTo(t.shape), t=t) if padded is t else padded
