"""What an op is: everything that passes and replicas need to know, side by side in one class."""

from __future__ import annotations

import inspect
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, is_dataclass
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar, dataclass_transform

import numpy as np

from replicasim._ir.cost import Cost, copy, sweep
from replicasim._ir.formula import Domain, Value
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.routes import Route, aligned, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.terms import Numbers, Term, linear_in
from replicasim._ir.traffic import Share, Traffic
from replicasim._support.arrays import Array, Call, Shape
from replicasim._tiles import Target, TileMapping
from replicasim.dtypes import dtype, float32
from replicasim.errors import ProgramError

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.grouping import Grouping
    from replicasim._ir.ir import Ir
    from replicasim._ir.lowering import Lowering
    from replicasim._ir.replica import Replica
    from replicasim._ir.tensor import Tensor


class Activity(IntEnum):
    """What a profile counts a kernel's time as."""

    COMPUTE = 0
    REORDER = 1
    COMMUNICATION = 2


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """An operation with its attributes, as plain data. Each subclass is a frozen dataclass.

    An op gives `infer`, then `compute` or `bind`, and `grad` if it has one. These take their
    operands by position: results first, then inputs. A fault is a `ProgramError` that states only
    the cause; the caller adds the op, the shapes and the user's line.
    """

    # What users call it; by default the class's name in snake case.
    name: ClassVar[str]
    # Each output element depends only on the inputs' elements at the same, broadcast, position.
    elementwise: ClassVar[bool] = False
    # The kernel is right for any strides. Other kernels are given C-contiguous arrays.
    strided: ClassVar[bool] = False
    # The first input must be a float.
    float_only: ClassVar[bool] = False
    # It does no arithmetic, so it takes every dtype, float8 included, as it is.
    moves_data: ClassVar[bool] = False
    # The kernel sees 16-bit floats as float32 arrays, and its results are rounded once.
    widens_half: ClassVar[bool] = True
    # Applied in place, it shares its inputs' storage and writes nothing.
    aliases: ClassVar[bool] = False
    # It exists to put its result on another IPU or tile set, so its copy is never removed.
    relocates: ClassVar[bool] = False
    # Its first input is only the place to write to, and is not passed to the kernel.
    overwrites: ClassVar[bool] = False
    # Applying it in place to a constant is a fault. Other ops then write to a copy.
    refuses_constants: ClassVar[bool] = False
    # The inputs whose gradient is zero, or is dropped on purpose. Autodiff warns of any other
    # float input that `grad` leaves without one.
    zero_gradient_inputs: ClassVar[tuple[int, ...]] = ()
    # Its result is the same bits if its two inputs change places.
    commutes: ClassVar[bool] = False
    # It gives each member of a group its own part of one tensor.
    cuts: ClassVar[bool] = False
    # It copies several tensors of one kind, such as weights, into one buffer.
    packs: ClassVar[bool] = False
    # It stands for a choice that Python made from its inputs, while the program was recorded.
    decides: ClassVar[bool] = False
    # Its formula may be given integers after its first input, such as a step count, as floats.
    takes_counters: ClassVar[bool] = False
    # Where the CPUs multiply bfloat16, its kernel takes inputs that are all bfloat16 as they are.
    multiplies: ClassVar[bool] = False
    # How many results `compute` returns.
    results: ClassVar[int] = 1
    activity: ClassVar[Activity] = Activity.COMPUTE

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        # An inherited formula would not match a kernel of its own.
        if "formula" not in vars(cls) and vars(cls).keys() & {"bind", "compute", "ufunc"}:
            cls.formula = Op.formula  # type: ignore[method-assign]
        # Most ops add no attribute, and a dataclass takes a millisecond of each rank's start.
        if inspect.get_annotations(cls) or not is_dataclass(cls):
            dataclass(frozen=True)(cls)

    @property
    def label(self) -> str:
        """What schedules and errors call this op."""
        return self.name

    @property
    def deterministic(self) -> bool:
        """Whether equal inputs give equal results on every replica."""
        return True

    @property
    def effect(self) -> Hashable:
        """What it touches besides tensors, or None.

        An op with an effect runs even if its results are unused, and in order with other ops that
        have the same effect.
        """
        return None

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs that it calls."""
        return ()

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers. Its uint32 inputs are then its seeds."""
        return False

    def without_dropout(self) -> Op:
        return self

    def repeated(self) -> Op | None:
        """The op that gives the same results again later, as recomputation needs, if any does."""
        return self if self.deterministic else None

    def infer(self, *inputs: Any, **_: Any) -> TensorSpec | Sequence[TensorSpec]:
        """The results' specs, from the inputs' specs. By default, the first input's."""
        first: TensorSpec = inputs[0]
        return first

    def check(self, *inputs: Any, **_: Any) -> None:
        """Raise the faults in the inputs' specs that PopXL reports only when it compiles."""

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        """The op as it will run, now that the Ir's replica count and settings are final."""
        for spec in inputs:
            if spec.dtype._is_float8 and not self.moves_data:
                raise ProgramError("it has no kernel for float8.")
        if self.float_only and not inputs[0].dtype.is_floating_point:
            raise ProgramError(f"it needs floats, not {inputs[0].dtype.name}.")
        self.check(*inputs)
        return self

    def kernel_dtype(self, dtype: dtype) -> dtype:
        """The dtype in which the kernel takes an operand of this one."""
        return float32 if dtype._is_half and self.widens_half and not self.moves_data else dtype

    def lower(self, lowering: Lowering, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Add the kernels that carry it out. By default, its own."""
        lowering.run(self, outputs, inputs)

    def compute(self, *inputs: Any, **_: Any) -> Any:
        """The result, or a tuple of them, from arrays that it must leave unchanged."""
        raise NotImplementedError(f"{self.name} has no kernel.")

    def bind(self, replica: Replica, *operands: Any, **_: Any) -> Iterable[Call]:
        """The calls that fill the result arrays from the input arrays, which come after them.

        It runs once, before there are values, and should leave the calls nothing to look up or
        allocate. An op that has an in-place form must be right when its result is its first input.
        By default, one call of `compute`.
        """
        results, inputs = operands[: self.results], operands[self.results :]

        def call() -> None:
            values = self.compute(*inputs)
            for out, value in zip(results, values if self.results != 1 else [values], strict=True):
                np.copyto(out, value, casting="unsafe")

        return [call]

    def formula(self, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        """Its arithmetic on one element of each input, from which native kernels are made."""
        raise NotImplementedError(f"{self.name} has no formula.")

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        """The elements that `formula` ranges over, or None if it does not suit these operands."""
        return Domain(outputs[0].spec.shape, outputs, inputs)

    def cost(self, *operands: Any, **_: Any) -> Cost:
        """What the kernel does, from the specs of the arrays that `bind` is given.

        By default one pass over them all, or a few for `compute`, which makes temporaries.
        """
        one = sweep(*operands) if self.elementwise else sum(map(sweep, operands), Cost())
        return one * 3 if type(self).bind is Op.bind else one

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        """What an accelerator is charged for. By default, one pass over the operands."""
        return LogicalWork(KernelKind.POINTWISE if self.elementwise else KernelKind.REDUCTION)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        """How each input's elements reach a result. `constants` has the values that are known."""
        return [
            aligned(out, x)
            if self.elementwise or (out.meta_shape and x.shape == out.shape)
            else unaligned(x)
            for x in inputs
        ]

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        """The terms that add up to a result; none if it is not linear, or does not say.

        An op that only moves data is linear in that data, and not in indices or masks.
        """
        if not (self.moves_data and inputs):
            return []
        floats = [index for index, x in enumerate(inputs) if x.dtype.is_floating_point]
        return linear_in(*floats or [0])

    @property
    def mask_seed(self) -> int | None:
        """The input that seeds it, if it masks each element of its first input at random."""
        return None

    @property
    def keeps_positions(self) -> bool:
        """Whether each element of a result is made where the inputs' matching elements are."""
        return self.elementwise

    @property
    def joins_along(self) -> int | None:
        """The axis, if its result is its inputs end to end."""
        return None

    @property
    def stream_read(self) -> str | None:
        """The name of the stream, if its result is the next slice of one."""
        return None

    @property
    def stream_written(self) -> str | None:
        """The name of the stream, if its input becomes the next slice of one."""
        return None

    @property
    def remote_buffer(self) -> int | None:
        """The buffer's id, if it copies one entry of a remote buffer in or out."""
        return None

    @property
    def repeats(self) -> int | None:
        """How often its step's block runs, if it is a loop."""
        return None

    @property
    def over(self) -> Grouping | None:
        """The grouping, if its result depends on the replica's group or on its place there."""
        return None

    def made_from(self, position: int) -> Share:
        """For an op over a grouping: what the member at this position gets.

        Which replicas end up equal follows from it. By default, its own part of its own input.
        """
        return Share((position,), position)

    @property
    def cut_axis(self) -> int | None:
        """The axis, if each member of its group is left with one piece of it."""
        return None

    @property
    def gathered_axis(self) -> int | None:
        """The axis, if it lays the members' pieces end to end along one that they have."""
        return None

    @property
    def gradient_of(self) -> str | None:
        """The op that the user wrote, if autodiff made this one, which users can write too."""
        return None

    @property
    def traffic(self) -> Traffic | None:
        """What it sends, if it is a collective."""
        return None

    @property
    def rounds(self) -> Sequence[Sequence[tuple[int, int]]] | None:
        """If only some members take part: the (source, destination) pairs of each call in turn."""
        return None

    @property
    def group_settings(self) -> dict[str, Any]:
        """The attributes that must be the same in the collectives that it meets in other roles."""
        return {}

    @property
    def reduces_by(self) -> str | None:
        """The name of the reduction, if it reduces over a group's members."""
        return None

    @property
    def all_reduces(self) -> bool:
        """Whether each member gets the reduction over all members, as in no scan or scatter."""
        if self.reduces_by is None or self.cuts or not (grouping := self.over):
            return False
        return self.made_from(0) == self.made_from(grouping.size - 1) == Share(range(grouping.size))

    @property
    def merge_key(self) -> Hashable:
        """What it must share with another op of the same dtype to merge; None if it never does."""
        return None

    def merged(self, ops: Sequence[Any]) -> Op:
        """One op that does the work of these, which have its `merge_key`."""
        raise NotImplementedError(f"{self.name} does not merge.")

    def staged(self, dtype: dtype) -> tuple[bool, bool]:
        """Whether its inputs, and whether its results, lie end to end in an MPI buffer."""
        return False, False

    @property
    def cuts_shard(self) -> bool:
        """Whether its result is a shard of its input, in the order of a `reorder` attribute."""
        return False

    @property
    def joins_shards(self) -> bool:
        """Whether it puts its input's shards together, in the order of a `reorder` attribute."""
        return False

    def with_input_scaled(self, index: int, scale: float) -> Op | None:
        """The op that acts as if one input were multiplied by a power of two, if that is free."""
        return None

    def without_scaling(self, dtype: dtype) -> tuple[Op, float] | None:
        """If it ends by multiplying by a power of two: the op without that, and the factor."""
        return None

    def layout(self, index: int, spec: TensorSpec, target: Target, tile: int) -> TileMapping | None:
        """The mapping that it asks for on one input, starting from `tile`, if it prefers one."""
        return None

    def result_layout(self, spec: TensorSpec, target: Target) -> TileMapping | None:
        """The mapping that its result must have, whatever the inputs' are, if it sets one."""
        return None

    def grad(self, *operands: Any, **_: Any) -> Tensor | Sequence[Tensor | None] | None:
        """Add ops that give the inputs' gradients; None for an input that gets none.

        The operands are the results' gradients, the results, then the inputs, all as tensors of
        the gradient graph. Only those that end up being read are saved by the forward graph.
        """
        return None


class Viewable(Protocol):
    """What a view can be taken of: an array, or a description of where its elements are."""

    def reshape(self, shape: Shape, /) -> Self | None: ...
    def transpose(self, permutation: Shape, /) -> Self | None: ...
    def __getitem__(self, slices: tuple[slice, ...], /) -> Self | None: ...


V = TypeVar("V", bound=Viewable)


class ViewOp(Op):
    """An op that only rearranges or selects its input's elements, so it needs no kernel.

    In place it is a view; otherwise the compiler copies that view.
    """

    moves_data = True
    aliases = True

    def view(self, x: V) -> V | None:
        """The view of `x`, or None if `x` cannot express it. By default, all of `x`."""
        return x

    def undo(self, y: V, shape: Shape) -> V | None:
        """The input, of this shape, whose view is `y`; None if `y` does not determine it."""
        return y

    def input_layout(self, wanted: TileMapping, x: TensorSpec) -> TileMapping | None:
        """A mapping of its input that gives its result the wanted one."""
        return self.undo(wanted, x.shape)


class Copy(Op):
    """The one copy that the compiler makes, and knows how to remove."""

    elementwise = strided = moves_data = True

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_copy(out, x)

    def formula(self, x: Value) -> Value:
        return x

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return copy(out, x)


class Move(Copy):
    """A copy into an MPI buffer or out of one."""

    activity = Activity.REORDER


def bind_copy(out: Array, x: Array) -> Call:
    """A call that copies `x` into `out`, broadcasting and casting as needed."""
    return partial(out.__setitem__, ..., x)
