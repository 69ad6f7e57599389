"""A value in a graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NewType, NoReturn, Self

from replicasim import dtypes
from replicasim._ir.handle import Handle
from replicasim._ir.locations import Placement
from replicasim._ir.spec import TensorSpec, as_shape
from replicasim._support.arrays import Shape
from replicasim._support.source import Source, user_line
from replicasim.errors import UndefinedValue

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.ir import Ir


@cache
def _method(name: str) -> Callable[..., Tensor]:
    """What a tensor's method does. Ops are built on tensors, so they are imported on first use."""
    method: Callable[..., Tensor] = import_module("replicasim.ops._operators").METHODS[name]
    return method


def _operator(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: _method(name)(self, other)


def _rebinding(name: str, symbol: str) -> Callable[[Tensor, Any], Tensor]:
    """An assignment such as `-=`, which in PopXL writes nothing but names a new tensor."""

    def assign(self: Tensor, other: Any) -> Tensor:
        result = _method(name)(self, other)
        self._rebound = self._rebound or (symbol, user_line())
        return result

    return assign


def _refuse_comparison(t: Tensor, other: object, instead: str) -> NoReturn:
    operand = "other" if isinstance(other, Tensor) else "constant(value, t.dtype)"
    raise TypeError(
        f"Python's comparisons do not look at the elements of the tensor '{t.id}'. "
        f"For a mask, use {instead.format(other=operand)}."
    )


def _ordering(instead: str) -> Callable[[Tensor, object], Any]:
    def compare(self: Tensor, other: object) -> Any:
        if isinstance(other, Tensor) or _is_host_data(other):
            _refuse_comparison(self, other, instead)
        return NotImplemented

    return compare


def _is_host_data(value: object) -> bool:
    """Whether it is a number or an array, of NumPy's or of a library like it."""
    is_array = hasattr(type(value), "__array__") and not isinstance(value, str | bytes)
    return is_array or isinstance(value, numbers.Number)


class Tensor(Handle):
    """A value in a graph, as one replica sees it. Ops, `variable` and `constant` make tensors."""

    _graph: Graph
    _name: str
    _spec: TensorSpec
    _source: Source
    # From the op that makes it, else a call that feeds it, else the first op that reads it.
    _placement: Placement | None
    # The first assignment, such as `-=`, that looks like a write to it but is none, and its line.
    _rebound: tuple[str, Source] | None = None

    def __init__(self) -> None:
        raise RuntimeError("A Tensor cannot be constructed. Use an op, `variable` or `constant`.")

    @classmethod
    def _create(
        cls,
        graph: Graph,
        name: str | None,
        spec: TensorSpec,
        source: Source | None = None,
        placement: Placement | None = None,
    ) -> Self:
        self = object.__new__(cls)
        self._graph, self._spec, self._placement = graph, spec, placement
        self._source = source or user_line()
        self._name = graph._unique_name(name or "t")
        graph._tensors[self._name] = self
        return self

    @property
    def name(self) -> str:
        """The name scopes and the name given, made unique in the graph."""
        return self._name

    @property
    def scope(self) -> str:
        """The name of the tensor's graph."""
        return self._graph.name

    @property
    def id(self) -> str:
        """The name, after the graph's name if that is not the main graph."""
        return f"{self.scope}/{self._name}" if self.scope else self._name

    @property
    def ir(self) -> Ir:
        """The Ir that owns the tensor."""
        return self._graph.ir

    @property
    def spec(self) -> TensorSpec:
        """The shape, dtype and meta shape together."""
        return self._spec

    @property
    def shape(self) -> Shape:
        """The shape on one replica."""
        return self._spec.shape

    @property
    def meta_shape(self) -> Shape:
        """For a shard, the shape of the whole tensor; otherwise `()`."""
        return self._spec.meta_shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._spec.dtype

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self._spec.rank

    @property
    def nelms(self) -> int:
        """The number of elements on one replica."""
        return self._spec.nelms

    def strides(self, shape: Iterable[int] | None = None) -> Shape:
        """The C-order strides, in bytes, of this tensor or of one of another shape."""
        extents = self.shape if shape is None else as_shape(shape)
        itemsize = self.dtype.as_numpy().itemsize
        return tuple(itemsize * math.prod(extents[axis + 1 :]) for axis in range(len(extents)))

    @property
    def ipu(self) -> int:
        """The IPU that holds it. Raises `UndefinedValue` if no op has decided that yet."""
        return self._known_placement("IPU").ipu

    @property
    def tile_set(self) -> str:
        """`"compute"` or `"io"`. Raises `UndefinedValue` if no op has decided that yet."""
        return self._known_placement("tile set").tile_set

    def _known_placement(self, what: str) -> Placement:
        if self._placement is None:
            raise UndefinedValue(f"The {what} of '{self.id}' is not known until an op uses it.")
        return self._placement

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host's copy is up to date. Only a variable's can fall behind."""
        return True

    @property
    def T(self) -> Tensor:
        """A copy with the axes reversed."""
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose_()

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """`ops.transpose` of this tensor."""
        return _method("transpose")(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """`ops.transpose_` of this tensor."""
        return _method("transpose_")(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """`ops.reshape` of this tensor."""
        return _method("reshape")(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        """`ops.reshape_` of this tensor."""
        return _method("reshape_")(self, shape)

    def flatten(self) -> Tensor:
        """`ops.flatten` of this tensor."""
        return _method("flatten")(self)

    def flatten_(self) -> Tensor:
        """`ops.flatten_` of this tensor."""
        return _method("flatten_")(self)

    def detach(self) -> Tensor:
        """`ops.detach` of this tensor."""
        return _method("detach")(self)

    def detach_(self) -> Tensor:
        """`ops.detach_` of this tensor."""
        return _method("detach_")(self)

    def diag(self) -> Tensor:
        """The main diagonal of a matrix."""
        return _method("diag")(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """`ops.ipu_copy` of this tensor."""
        return _method("ipu_copy")(self, destination, source)

    __add__, __radd__ = _operator("add"), _operator("reflected add")
    __sub__, __rsub__ = _operator("sub"), _operator("reflected sub")
    __mul__, __rmul__ = _operator("mul"), _operator("reflected mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("reflected div")
    __mod__, __rmod__ = _operator("fmod"), _operator("reflected fmod")
    __pow__, __rpow__ = _operator("pow"), _operator("reflected pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("reflected matmul")
    __and__, __rand__ = _operator("logical_and"), _operator("reflected logical_and")
    __or__, __ror__ = _operator("logical_or"), _operator("reflected logical_or")
    __getitem__ = _operator("index")

    def __iadd__(self, other: Any) -> Self:
        _method("add_")(self, other)
        return self

    __isub__, __imul__ = _rebinding("sub", "-="), _rebinding("mul", "*=")
    __itruediv__, __imod__ = _rebinding("div", "/="), _rebinding("fmod", "%=")
    __ipow__, __imatmul__ = _rebinding("pow", "**="), _rebinding("matmul", "@=")
    __iand__, __ior__ = _rebinding("logical_and", "&="), _rebinding("logical_or", "|=")

    # Tensors are dict keys, so they are equal by identity. With data, a plain False would pass for
    # a mask of zeros.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tensor):
            return self is other
        if _is_host_data(other):
            _refuse_comparison(self, other, "ops.equal(t, {other}), with ~ before it for !=")
        return NotImplemented

    __gt__, __lt__ = _ordering("ops.greater(t, {other})"), _ordering("ops.greater({other}, t)")
    __le__, __ge__ = _ordering("~ops.greater(t, {other})"), _ordering("~ops.greater({other}, t)")

    def __neg__(self) -> Tensor:
        return _method("negate")(self)

    def __invert__(self) -> Tensor:
        return _method("logical_not")(self)

    # Makes `array + tensor` reach the reflected operators.
    __array_ufunc__ = None
    # Without these, Python would iterate by indexing, adding ops as it went.
    __iter__ = None
    __contains__ = None

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"The scalar '{self.id}' has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype!r} {self.shape}]"


if TYPE_CHECKING:
    TensorByRef = Tensor
else:
    # As an annotation, marks a graph's parameter as one whose changes reach the caller.
    TensorByRef = NewType("TensorByRef", Tensor)
