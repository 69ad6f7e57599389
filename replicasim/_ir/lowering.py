"""What an op may ask of the compiler when it turns into simpler ops, in the `lower` pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Shape
from replicasim.dtypes import dtype

if TYPE_CHECKING:
    from replicasim._ir.op import Op


class Operand(Protocol):
    """Some elements of a buffer. It is reshaped and sliced like an array, but has no values."""

    @property
    def spec(self) -> TensorSpec: ...
    def reshape(self, shape: Shape, /) -> Self: ...
    def try_reshape(self, shape: Shape, /) -> Self | None: ...
    def __getitem__(self, slices: tuple[slice, ...], /) -> Self: ...


class Lowering(Protocol):
    @property
    def reproducible(self) -> bool:
        """Whether results must be the same bits whatever the merging and the MPI library."""

    @property
    def message_limit(self) -> int:
        """The most bytes that one MPI call may take."""

    @property
    def staging(self) -> Operand | None:
        """The step's MPI buffer, if the memory plan has placed some of its operands in one."""

    def scratch(self, shape: Shape, dtype: dtype) -> Operand:
        """Working memory that lasts until the step ends."""

    def run(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Add an op's kernel, with copies for any operands that it cannot take as they are."""

    def copy(self, out: Any, x: Any) -> None:
        """Add a copy, which may convert the dtype, unless both are the same memory."""
