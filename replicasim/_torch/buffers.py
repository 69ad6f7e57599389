"""Tensors as the buffers of MPI calls."""

from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from replicasim._ir.replica import Mpi
from replicasim._support.arrays import Array
from replicasim._torch import private
from replicasim.ops.collectives._reduction import Reduction, Wire, wire_for

_REDUCTIONS = {
    "sum": Reduction.ADD,
    "avg": Reduction.ADD,
    "premul_sum": Reduction.ADD,
    "product": Reduction.MUL,
    "min": Reduction.MIN,
    "max": Reduction.MAX,
}
_BITWISE = {"band": Mpi.BAND, "bor": Mpi.BOR}


class Buffer:
    """Tensors of one dtype, end to end. It is their own memory if that is possible."""

    def __init__(self, tensors: Sequence[Tensor], dtype: Any = None) -> None:
        self.tensors = [_checked(tensor) for tensor in tensors]
        self.counts = [tensor.numel() for tensor in self.tensors]
        first, *rest = self.tensors
        self._specs = tuple((tensor.dtype, tensor.shape) for tensor in self.tensors)
        if any(tensor.dtype != first.dtype for tensor in rest):
            raise TypeError(f"The tensors of one call must have one dtype, not {self}.")
        dtype = dtype or first.dtype
        self._shared = not (rest or first.is_conj()) and first.is_contiguous()
        self._shared &= dtype == first.dtype
        # It is contiguous, but flat only if it is a copy.
        self.flat = first
        if not self._shared:
            self.flat = torch.cat([t.detach().reshape(-1) for t in self.tensors]).to(dtype)

    def __str__(self) -> str:
        return _described(self._specs)[0]

    @property
    def form(self) -> tuple[object, ...]:
        """Its dtype and shapes. Axes of length 1 do not count, since they move no element."""
        return _described(self._specs)[1]

    @property
    def nbytes(self) -> int:
        return sum(self.counts) * int(self.tensors[0].element_size())

    @property
    def bytes(self) -> Array:
        return bytes_from(self.flat, self.flat.nbytes)

    def in_parts(self, counts: Sequence[int]) -> list[object]:
        """As the argument of an MPI call that takes so many elements for each member."""
        return [self.bytes, [count * self.flat.element_size() for count in counts]]

    def store(self) -> None:
        """Make the tensors hold what MPI has written."""
        if not self._shared:
            fill(self.tensors, self.flat.split(self.counts))


class Reducer:
    """One of PyTorch's reductions, done the way that our own collectives do it."""

    def __init__(self, opts: Any, dtype: Any, members: int) -> None:
        self.name, self._op, self._members = reduction_name(opts), _op_of(opts), members
        self._wire: Wire | None
        if self.name in _BITWISE and not dtype.is_floating_point:
            self._wire, self.native, self.dtype = None, _BITWISE[self.name], dtype
            return
        if self.name not in _REDUCTIONS or (dtype.is_complex and self.name not in ("sum", "avg")):
            raise ValueError(f"replicasim cannot reduce {dtype} with ReduceOp.{self.name.upper()}.")
        self._wire, self.dtype = _wire(self.name, dtype)
        self.native = self._wire.native

    @property
    def in_bytes(self) -> bool:
        return self._wire is None

    @property
    def changes_input(self) -> bool:
        return self.name == "premul_sum" or bool(self._wire and self._wire.needs_encoding)

    def carrier(self, buffer: Buffer) -> Array:
        return buffer.bytes.view(self._wire.carrier_dtype) if self._wire else buffer.bytes

    def encode(self, buffer: Buffer) -> Array:
        if self.name == "premul_sum":
            buffer.flat.data.mul_(private.premultiplier(self._op))
        if self._wire and self._wire.needs_encoding:
            for call in self._wire.encode(buffer.bytes.view(self._wire.dtype)):
                call()
        return self.carrier(buffer)

    def decode(self, buffer: Buffer) -> None:
        if self._wire and (self._wire.needs_encoding or self.name == "avg"):
            values = buffer.bytes.view(self._wire.dtype)
            for call in self._wire.restore(values):
                call()
            if self.name == "avg":
                np.divide(values, self._members, out=values, casting="unsafe")
        buffer.store()


def reduction_name(opts: Any) -> str:
    """Such as "sum" or "avg", from the options of a call."""
    op = _op_of(opts)
    return str((op.op if type(op) is ReduceOp else op).name.lower())


def _op_of(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def fill(tensors: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    # Only in this mode can every tensor be written, whichever mode made it.
    with torch.inference_mode():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data.copy_(part.view(tensor.shape))


def bytes_from(tensor: Tensor, count: int) -> Array:
    """So many bytes of the tensor's own memory, from its first element on."""
    if not count:
        return np.empty(0, np.uint8)
    if not tensor.untyped_storage().nbytes():
        raise ValueError(f"The memory of this tensor of shape {list(tensor.shape)} has been freed.")
    # `Tensor.numpy` would forbid resizing the storage for good, and FSDP frees memory that way.
    view = {"data": (tensor.data_ptr(), False), "shape": (count,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=view, owner=tensor))


@cache
def _wire(reduction: str, dtype: Any) -> tuple[Wire, Any]:
    """How such tensors travel, and as which of PyTorch's dtypes."""
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    wire = wire_for(_REDUCTIONS[reduction], np.dtype(str(wide).removeprefix("torch.")), False)
    return wire, getattr(torch, wire.dtype.name)


@lru_cache(4096)
def _described(specs: tuple[tuple[Any, tuple[int, ...]], ...]) -> tuple[str, tuple[object, ...]]:
    """Tensors of these dtypes and shapes in words, and their form."""
    words = [f"{str(dtype).removeprefix('torch.')}{list(shape)}" for dtype, shape in specs]
    alike = len(words) > 1 and len(set(words)) == 1
    form = str(specs[0][0]), *(tuple(n for n in shape if n != 1) for _, shape in specs)
    return f"{len(words)} x {words[0]}" if alike else ", ".join(words), form


def _checked(tensor: Tensor) -> Tensor:
    tensor = private.plain(tensor)
    if hasattr(tensor, "placements"):
        raise TypeError("A collective cannot take a DTensor. Give it `tensor.to_local()`.")
    if tensor.layout != torch.strided or not tensor.is_cpu:
        raise TypeError(
            f"replicasim sends only dense tensors that hold data, not a {tensor.layout} tensor "
            f"on the device '{tensor.device}'."
        )
    return tensor
