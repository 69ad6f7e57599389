"""The host's copy of a variable, which takes no memory until its value is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.host_data import to_numpy
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, from_torch


class HostCopy:
    """An array, or a function that makes each of its equal `parts`, given the part's number."""

    def __init__(
        self, spec: TensorSpec, make: Callable[[int], Array] | None, parts: int = 1
    ) -> None:
        self.spec = spec
        self._array: Array | None = None
        # None once the array is complete, which frees what the function holds.
        self._make = make
        self._parts, self._parts_made = parts, 0

    @staticmethod
    def of(array: Array) -> "HostCopy":
        """One that is this very array."""
        copy = HostCopy(TensorSpec(array.shape, dtypes.dtype.as_dtype(array)), None)
        copy._array = array
        return copy

    @property
    def is_made(self) -> bool:
        return self._make is None

    @property
    def is_writeable(self) -> bool:
        return self._array is None or self._array.flags.writeable

    @property
    def memory_map(self) -> Array | None:
        return self._array if isinstance(self._array, np.memmap) else None

    def read(self) -> Array:
        """The live array. If making a part raises, the next read goes on from that part."""
        array = self._allocated()
        while self._make:
            rows = array.reshape(self._parts, *array.shape[self._parts > 1 :])
            rows[self._parts_made] = self._make(self._parts_made)
            self._parts_made += 1
            if self._parts_made == self._parts:
                self._make = None
        return array

    def write(self, value: Array) -> None:
        self._allocated()[...] = value
        self._make = None

    def _allocated(self) -> Array:
        if self._array is None:
            self._array = np.empty(self.spec.shape, self.spec.dtype.as_numpy())
        return self._array


@dataclass(frozen=True)
class Conversion:
    """The arguments of `variable` that say how its data is converted."""

    dtype: dtypes.dtype | None
    downcast: bool
    log2_scale: int | None
    nan_on_overflow: bool | None

    def __call__(self, data: Any, *, copy: bool) -> Array:
        return to_numpy(
            data, self.dtype, self.downcast, copy, self.log2_scale, self.nan_on_overflow
        )


def snapshot(data: Any, convert: Conversion, *, keep: bool) -> HostCopy:
    """`data` as it is now. Without `keep`, an array is checked and only its type is taken."""
    array = from_torch(data)
    if isinstance(array, np.memmap):
        array = convert(array, copy=False)
    # An op may read a single number while the graph is built.
    if not isinstance(array, np.ndarray) or array.dtype.hasobject or array.size <= 1:
        return HostCopy.of(convert(array, copy=True))
    # One element stands for each axis that is broadcast, or that is not kept.
    stored = tuple(slice(None if keep and stride else 1) for stride in array.strides)
    distinct = convert(np.asarray(array)[stored], copy=True)
    if distinct.shape == array.shape:
        return HostCopy.of(distinct)
    spec = TensorSpec(array.shape, dtypes.dtype.as_dtype(distinct))
    return HostCopy(spec, partial(_stored, distinct if keep else None))


def _stored(distinct: Array | None, _part: int) -> Array:
    if distinct is None:
        raise RuntimeError("A variable's data was not kept, since its program is only inspected.")
    return distinct


@dataclass(frozen=True)
class Initialiser:
    """A user's function that makes a variable's value, or one group's."""

    function: Callable[..., Any]
    per_group: bool
    spec: TensorSpec
    convert: Conversion
    # The variable's line and name.
    subject: str

    def __call__(self, group: int) -> Array:
        what = f"{self.subject} for group {group}" if self.per_group else self.subject
        try:
            result = self.function(group) if self.per_group else self.function()
        except Exception as error:
            error.add_note(f"{what} raised this.")
            raise
        try:
            array = self.convert(
                np.asarray(result) if isinstance(result, np.memmap) else result, copy=False
            )
        except (TypeError, ValueError) as error:
            raise TypeError(f"{what} returned what cannot be a variable's data. {error}") from None
        if array.shape != self.spec.shape:
            raise ValueError(
                f"{what} returned shape {array.shape}, but `shape` is {self.spec.shape}."
            )
        if array.dtype != self.spec.dtype.as_numpy():
            raise TypeError(
                f"{what} returned {array.dtype} data, but without a `dtype` the variable is "
                f"{self.spec.dtype.name}. Pass the dtype that it should have."
            )
        return array
