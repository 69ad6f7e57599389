"""What a tensor's operators and methods do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.node import apply, check_tensors
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import as_tensor, constant
from replicasim._support.arrays import from_torch
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._indexing.slicing import Slice

_BINARY = ("add", "add_", "sub", "mul", "div", "fmod", "matmul", "logical_and", "logical_or")
_PLAIN = (
    *("negate", "logical_not", "ipu_copy"),
    *("transpose", "transpose_", "reshape", "reshape_", "flatten", "flatten_", "detach", "detach_"),
)


def _operand(value: Any, dtype: dtypes.dtype | None) -> Tensor:
    t = as_tensor(value, dtype)
    if t is not value and t.nelms == 0:
        raise ValueError(f"An operand needs at least one element, but this is {value!r}.")
    return t


def _plain(name: str, *args: Any) -> Tensor:
    op: Callable[..., Tensor] = getattr(ops, name)
    return op(*args)


def _binary(name: str, t: Tensor, other: Any) -> Tensor:
    return _plain(name, t, _operand(other, t.dtype))


def _reflected(name: str, t: Tensor, other: Any) -> Tensor:
    return _plain(name, _operand(other, t.dtype), t)


def _power_operand(t: Tensor, value: Any) -> Tensor:
    return _operand(value, t.dtype if t.dtype.is_floating_point else None)


def _pow(t: Tensor, exponent: Any) -> Tensor:
    return ops.pow(t, _power_operand(t, exponent))


def _reflected_pow(t: Tensor, base: Any) -> Tensor:
    return ops.pow(_power_operand(t, base), t)


def _diag(t: Tensor) -> Tensor:
    if t.rank != 2:
        raise ValueError(f"Only a matrix has a diagonal, but the shape is {t.shape}.")
    step = t.shape[1] + 1
    return ops.slice(t.flatten(), stop=min(t.shape) * step, step=step)


def _is_basic(key: object) -> bool:
    if key is None or key is ...:
        return True
    return isinstance(key, slice | int | np.integer) and not isinstance(key, bool)


def _index(t: Tensor, key: Any) -> Tensor:
    check_tensors(t=t)
    keys = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, keys)):
        return _basic_index(t, keys)
    if isinstance(from_torch(key), Tensor | np.ndarray | list | range):
        selector = as_tensor(key)
        if selector.dtype.is_int:
            return ops.gather(t, selector)
        if selector.dtype is dtypes.bool:
            return ops.where(selector, t, constant(0, t.dtype))
    raise TypeError(
        "An index must be ints, slices, None and ..., or one tensor, array or list of integers or "
        f"bools, not {key!r}."
    )


def _basic_index(t: Tensor, keys: tuple[Any, ...]) -> Tensor:
    count = sum(key is not None and key is not ... for key in keys)
    if count > t.rank:
        raise IndexError(f"There are {count} indices for the shape {t.shape}.")
    if keys.count(...) > 1:
        raise IndexError("An index can have only one ellipsis.")
    at = keys.index(...) if ... in keys else len(keys)
    ranges: list[range] = []
    shape = []
    for key in (*keys[:at], *[slice(None)] * (t.rank - count), *keys[at + 1 :]):
        if key is None:
            shape.append(1)
            continue
        extent = t.shape[len(ranges)]
        if isinstance(key, slice):
            ranges.append(range(extent)[key])
            shape.append(len(ranges[-1]))
        elif -extent <= key < extent:
            ranges.append(range(key % extent, key % extent + 1))
        else:
            raise IndexError(f"Index {key} is out of range in the shape {t.shape}.")
    return reshaped(apply(Slice(tuple(ranges)), t=t), shape)


METHODS: dict[str, Callable[..., Tensor]] = {name: partial(_plain, name) for name in _PLAIN}
METHODS.update({name: partial(_binary, name) for name in _BINARY})
METHODS.update({f"reflected {name}": partial(_reflected, name) for name in _BINARY})
METHODS.update({"pow": _pow, "reflected pow": _reflected_pow, "diag": _diag, "index": _index})
