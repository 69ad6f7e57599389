"""Two float64 copies of the memory behind a script's tensors: one exact, and one nudged.

A copy is laid out like the original, so views of it alias as the script's own do. Integers have no
copies: all three runs take their decisions from the exact one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from replicasim._compare.capture import FLOAT32_ROUNDOFF, nudged
from replicasim._support.arrays import Array
from replicasim._torch.buffers import bytes_from

# The exact form, and the nudged one.
Pair = tuple[Tensor, Tensor]


class _Copies(NamedTuple):
    wide: Pair
    # The original's bits when the copies last matched it. NumPy writes behind PyTorch's back.
    seen: Array
    dtype: Any


class Shadows:
    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def read(self, tensor: Tensor, to_write: bool = False) -> Pair:
        """The tensor's two forms, as they are now."""
        if not (to_write or tensor.untyped_storage() in self._copies):
            # Perhaps it is a few rows of a data set, which is not worth copying whole.
            return _widened(tensor)
        copies = self._of(tensor)
        span, now = _memory(tensor)
        if (is_new := now != copies.seen[span]).any():
            new = torch.from_numpy(now[is_new]).view(copies.dtype)
            for wide, values in zip(copies.wide, _widened(new), strict=True):
                wide.numpy()[span][is_new] = values.numpy()
            copies.seen[span] = now
        return self.places(tensor)

    def places(self, tensor: Tensor) -> Pair:
        """Where the tensor's two forms are to be written. `written` must follow."""
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        flats = self._of(tensor).wide
        exact, moved = (
            (flat.view(torch.complex128) if tensor.is_complex() else flat).as_strided(*layout)
            for flat in flats
        )
        return (exact.conj(), moved.conj()) if tensor.is_conj() else (exact, moved)

    def written(self, tensor: Tensor) -> None:
        span, now = _memory(tensor)
        self._of(tensor).seen[span] = now

    def write(self, tensor: Tensor, forms: Pair) -> None:
        for place, values in zip(self.places(tensor), forms, strict=True):
            place.copy_(values)
        self.written(tensor)

    def reset(self, tensor: Tensor, roundoff: float = FLOAT32_ROUNDOFF) -> None:
        """Take the tensor's own values, which may be off by so much, for both its forms."""
        self.write(tensor, _widened(tensor, roundoff))

    def overwritten(self, tensor: Tensor) -> None:
        if is_inexact(tensor) and tensor.untyped_storage() in self._copies:
            self.reset(tensor)

    def arrays(self, tensor: Tensor) -> list[Array]:
        """Copies of its exact, nudged and native values."""
        own = _array(tensor)
        return [*map(_array, self.read(tensor)), own] if is_inexact(tensor) else [own] * 3

    def _of(self, tensor: Tensor) -> _Copies:
        storage, dtype = tensor.untyped_storage(), tensor.dtype.to_real()
        # It is even, so that it can be seen as complex numbers.
        size = -(-storage.nbytes() // (2 * dtype.itemsize)) * 2
        copies: _Copies | None = self._copies.get(storage)
        if copies is None or copies.dtype != dtype or len(copies.seen) < size:
            # All bits set is a NaN, so any other value is filled in when it is first read.
            exact, moved = (torch.from_numpy(np.full(size, np.nan)) for _ in range(2))
            seen = np.full(size, -1, f"i{dtype.itemsize}")
            copies = self._copies[storage] = _Copies((exact, moved), seen, dtype)
        return copies


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested


def is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def roundoff_of(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) / 2 if is_inexact(tensor) else 0.0


def wide_dtype(dtype: Any) -> Any:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    return start * size, (start + (last + 1 if tensor.numel() else 0)) * size


def _memory(tensor: Tensor) -> tuple[slice, Array]:
    """Its extent as a range of real numbers, and their bits."""
    size, (start, stop) = tensor.dtype.to_real().itemsize, extent(tensor)
    return slice(start // size, stop // size), bytes_from(tensor, stop - start).view(f"i{size}")


def _widened(tensor: Tensor, roundoff: float = FLOAT32_ROUNDOFF) -> Pair:
    exact = tensor.detach().to(wide_dtype(tensor.dtype), copy=True)
    moved = torch.from_numpy(nudged(np.atleast_1d(_array(exact)), roundoff))
    moved = torch.view_as_complex(moved.contiguous()) if exact.is_complex() else moved
    return exact, torch.empty_like(exact).copy_(moved.view(exact.shape))


def _array(tensor: Tensor) -> Array:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    # `Tensor.numpy` would forbid resizing the script's own storage, so it is given a copy.
    array: Array = real.to(torch.float64, copy=True).numpy()
    return array
