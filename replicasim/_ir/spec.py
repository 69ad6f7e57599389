"""The type of a tensor."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from replicasim import dtypes
from replicasim._support.arrays import Shape

_KEYS = ("shape", "dtype", "meta_shape")


def as_shape(extents: Iterable[int]) -> Shape:
    try:
        shape = tuple(map(operator.index, extents))
    except TypeError:
        raise TypeError(f"A shape must be a sequence of integers, not {extents!r}.") from None
    if shape and min(shape) < 0:
        raise ValueError(f"A shape cannot have a negative extent: {shape}.")
    return shape


def as_dtype(dtype: object) -> dtypes.dtype:
    if not isinstance(dtype, dtypes.dtype):
        raise TypeError(f"Expected a dtype such as replicasim.float32, not {dtype!r}.")
    return dtype


class TensorSpec(Mapping[str, Any]):
    """A shape and a dtype. A shard also has a `meta_shape`: that of the whole tensor."""

    __slots__ = _KEYS

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = ()
    ) -> None:
        self.shape = as_shape(shape)
        self.dtype = as_dtype(dtype)
        self.meta_shape = () if meta_shape is None else as_shape(meta_shape)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements, in bytes."""
        return math.prod(self.shape) * self.dtype._numpy.itemsize

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        """`(shape, dtype, meta_shape)`."""
        return self.shape, self.dtype, self.meta_shape

    def to_dict(self) -> dict[str, Any]:
        """`shape`, `dtype` and `meta_shape`, by name."""
        return dict(zip(_KEYS, self.to_tuple(), strict=True))

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self.to_tuple() == other.to_tuple()

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"

    def __str__(self) -> str:
        shard = f" shard of {self.meta_shape}" if self.meta_shape else ""
        return f"{self.dtype.name} {self.shape}{shard}"
