"""Names for host arrays and what stands for them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
# One piece of a run, bound to its arrays.
Call = Callable[[], object]


def ml_dtype(name: str) -> np.dtype[Any]:
    """A dtype of ml_dtypes. Importing that can take over a second, so it waits for this call."""
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def from_torch(data: Any) -> Any:
    """A torch tensor as an array that shares its memory; anything else as it is."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(data, torch.Tensor)):
        return data
    if data.dtype is torch.bfloat16:
        return data.detach().view(torch.int16).numpy().view(ml_dtype("bfloat16"))
    return data.detach().numpy()


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a dtype, but "f" for bfloat16, which NumPy calls "V"."""
    return "f" if dtype.type.__name__ == "bfloat16" else dtype.kind


def as_float64(array: Array) -> Array:
    """A copy. Complex numbers gain a last axis of two, and float8 gives its codes."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1, dtype=np.float64)
    return (array.view(np.uint8) if array.dtype.names else array).astype(np.float64, order="C")


def same_memory(a: Array, b: Array) -> bool:
    """Whether two arrays are the very same elements."""
    return a.__array_interface__ == b.__array_interface__


def aligned_bytes(size: int, alignment: int = 64) -> Array:
    """Zeroed memory that starts on a cache line, so that kernels take one path on every replica."""
    block = np.zeros(size + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]
