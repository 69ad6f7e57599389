"""Tensors as the buffers of MPI calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from replicasim._ir.replica import Mpi
from replicasim._support.arrays import Array
from replicasim._torch import private
from replicasim.ops.collectives._reduction import Reduction, wire_for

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
        if any(tensor.dtype != first.dtype for tensor in rest):
            raise TypeError(f"The tensors of one call must have one dtype, not {self}.")
        self._shared = not rest and first.is_contiguous() and dtype in (None, first.dtype)
        flat = [tensor.reshape(-1) for tensor in self.tensors]
        self.flat = flat[0] if self._shared else torch.cat(flat).to(dtype or first.dtype)

    def __str__(self) -> str:
        specs = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors]
        alike = len(specs) > 1 and len(set(specs)) == 1
        return f"{len(specs)} x {specs[0]}" if alike else ", ".join(specs)

    @property
    def form(self) -> tuple[object, ...]:
        """Its dtype and shapes. Axes of length 1 do not count, since they move no element."""
        shapes = (tuple(n for n in tensor.shape if n != 1) for tensor in self.tensors)
        return str(self.tensors[0].dtype), *shapes

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def bytes(self) -> Array:
        if not self.flat.numel():
            return np.empty(0, np.uint8)
        # `Tensor.numpy` would forbid resizing the storage for good, and FSDP frees memory that way.
        return np.from_dlpack(self.flat.as_strided([self.flat.numel()], [1]).view(torch.uint8))

    def in_parts(self, counts: Sequence[int]) -> list[object]:
        """As the argument of an MPI call that takes so many elements for each member."""
        return [self.bytes, [count * self.flat.element_size() for count in counts]]

    def store(self) -> None:
        """Make the tensors hold what MPI has written."""
        if not self._shared:
            # Only in this mode can every tensor be written, whichever mode made it.
            with torch.inference_mode():
                for tensor, part in zip(self.tensors, self.flat.split(self.counts), strict=True):
                    tensor.data.copy_(part.view(tensor.shape))


class Reducer:
    """One of PyTorch's reductions, done the way that our own collectives do it."""

    def __init__(self, op: Any, dtype: Any, members: int) -> None:
        self.name = (op.op if type(op) is ReduceOp else op).name.lower()
        self._op, self._members = op, members
        if self.name in _BITWISE and not dtype.is_floating_point:
            self._wire, self.native, self.dtype = None, _BITWISE[self.name], dtype
            return
        if self.name not in _REDUCTIONS or (dtype.is_complex and self.name not in ("sum", "avg")):
            raise ValueError(f"replicasim cannot reduce {dtype} with ReduceOp.{self.name.upper()}.")
        wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
        held = np.dtype(str(wide).removeprefix("torch."))
        self._wire = wire_for(_REDUCTIONS[self.name], held, False)
        self.native, self.dtype = self._wire.native, getattr(torch, self._wire.dtype.name)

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
        if self._wire:
            values = buffer.bytes.view(self._wire.dtype)
            for call in self._wire.restore(values):
                call()
            if self.name == "avg":
                np.divide(values, self._members, out=values, casting="unsafe")
        buffer.store()


def _checked(tensor: Tensor) -> Tensor:
    tensor = private.plain(tensor)
    if hasattr(tensor, "placements"):
        raise TypeError("A collective cannot take a DTensor. Give it `tensor.to_local()`.")
    if tensor.layout != torch.strided or not tensor.is_cpu:
        raise TypeError(
            f"replicasim sends only dense tensors that hold data, not a {tensor.layout} tensor "
            f"on the device '{tensor.device}'."
        )
    return tensor.detach()
