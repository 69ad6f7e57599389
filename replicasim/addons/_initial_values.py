"""Where a variable factory's values come from."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.host_data import to_numpy
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, from_torch

Source = Callable[[], Any] | Iterable[Any]

# The names of the positional parameters of NumPy's functions whose shape is an argument.
_FILLS = {
    np.zeros: ("shape", "dtype"),
    np.ones: ("shape", "dtype"),
    np.empty: ("shape", "dtype"),
    np.full: ("shape", "fill_value", "dtype"),
}
_DRAWS = {
    "normal": ("loc", "scale", "size"),
    "uniform": ("low", "high", "size"),
    "standard_normal": ("size", "dtype"),
    "random": ("size", "dtype"),
}


class InitialValues:
    """The values of a function or an iterable, which all have one shape and are cast to one dtype.

    While a program is only inspected, a function is not called unless nothing else tells the shape.
    """

    def __init__(
        self, source: Source, dtype: dtypes.dtype | None, shape: Iterable[int] | None
    ) -> None:
        self._first: list[Array] = []
        self._values: Iterator[Any]
        stated = None if shape is None else TensorSpec(shape, dtype or dtypes.float32)
        if callable(source):
            self._values = (source() for _ in count())
            if is_inspected():
                self.spec = stated or _foreseen(source, dtype) or _spec(_trial(source), dtype)
                return
            _trial(source)
        elif isinstance(source, Iterable):
            self._values = iter(source)
        else:
            raise ValueError(f"data_iter must be a function or an iterable, not {source!r}.")
        self._first.append(self._drawn())
        self.spec = stated or _spec(self._first[0], dtype)
        self._check(self._first[0])

    def next(self) -> Array:
        value = self._first.pop() if self._first else self._drawn()
        self._check(value)
        return to_numpy(np.asarray(value), self.spec.dtype, copy=False)

    def _drawn(self) -> Array:
        for value in self._values:
            return _array(value)
        raise ValueError("data_iter has run out. It needs a value for each group of each variable.")

    def _check(self, value: Array) -> None:
        if value.shape != self.spec.shape:
            raise ValueError(
                f"data_iter gave a value of shape {value.shape}, not {self.spec.shape}."
            )


def is_inspected() -> bool:
    """Whether the current Ir will never run."""
    return bool(context._graphs) and not context.ir._keeps_weights


def _trial(function: Callable[[], Any]) -> Array:
    try:
        value = function()
    except Exception as cause:
        raise ValueError(
            f"data_iter must be a function of no arguments, but calling it raised {cause!r}."
        ) from cause
    return _array(value)


def _array(value: Any) -> Array:
    array = from_torch(value)
    if not isinstance(array, np.ndarray | np.generic):
        raise ValueError(
            "data_iter must give arrays, NumPy scalars or torch tensors, "
            f"not {type(value).__name__}."
        )
    return np.asarray(array)


def _spec(value: Array, dtype: dtypes.dtype | None) -> TensorSpec:
    return TensorSpec(value.shape, dtype or dtypes.dtype.as_dtype(value))


def _foreseen(function: object, dtype: dtypes.dtype | None) -> TensorSpec | None:
    """What a `partial` of one of NumPy's or SciPy's usual initialisers will return."""
    if not isinstance(function, partial):
        return None
    inner: Any = function.func
    owner, name = getattr(inner, "__self__", None), getattr(inner, "__name__", "")
    stats = sys.modules.get("scipy.stats")
    names: tuple[str, ...] | None
    if isinstance(owner, np.random.RandomState | np.random.Generator):
        if name in ("rand", "randn"):
            return TensorSpec(function.args, dtype or dtypes.float64)
        names = _DRAWS.get(name)
    elif stats and isinstance(owner, stats.rv_continuous) and name == "rvs":
        names = ()
    else:
        names = next((names for fill, names in _FILLS.items() if fill is inner), None)
    if names is None:
        return None
    given = dict(zip(names, function.args, strict=False)) | function.keywords
    shape = given.get("shape", given.get("size"))
    if shape is None:
        return None
    sample = np.asarray(given.get("fill_value", 0.0), given.get("dtype"))
    return TensorSpec(shape if np.ndim(shape) else [shape], _spec(sample, dtype).dtype)
