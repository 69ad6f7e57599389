"""Ops that users define in Python."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, overload

import numpy as np

from replicasim._ir.cost import Cost
from replicasim._ir.ir import Ir
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import add_node, check_tensors, numbered
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._support.words import counted
from replicasim.dtypes import float32
from replicasim.errors import KernelError, ProgramError
from replicasim.ops._math.elementwise import broadcast_shape, shared_meta_shape

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Definition:
    """The user's functions, and the attributes of one use of them."""

    name: str
    deterministic: bool
    attributes: Mapping[str, Any]
    kernel: Function = field(repr=False)
    shape_rule: Function | None = field(repr=False)
    grad: Function | None = field(repr=False)
    cost: Function | None = field(repr=False)


class Custom(Op):
    definition: Definition
    arity: int
    # What the user's `cost` said of these operands.
    stated: LogicalWork | None = None
    widens_half = False

    @property
    def label(self) -> str:
        return self.definition.name

    @property
    def deterministic(self) -> bool:
        return self.definition.deterministic

    @property
    def effect(self) -> Hashable:
        # Any two of them may share state, such as NumPy's random generator.
        return None if self.deterministic else "custom op"

    def infer(self, *inputs: Any, **_: Any) -> Sequence[TensorSpec]:
        rule = self.definition.shape_rule
        if rule is None:
            if not inputs:
                raise ProgramError("an op without inputs needs a shape_rule.")
            return [TensorSpec(inputs[0].shape, inputs[0].dtype)]
        try:
            returned = rule(*inputs, **self.definition.attributes)
        except ValueError as refusal:
            raise ProgramError(str(refusal)) from None
        specs = _listed(returned)
        if not all(isinstance(spec, TensorSpec) for spec in specs):
            raise ProgramError(
                f"shape_rule must return a TensorSpec or a tuple of them, not {returned!r}."
            )
        return specs

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        # Replicas need only the kernel, so the other functions need not be picklable.
        definition = replace(self.definition, shape_rule=None, grad=None, cost=None)
        return replace(self, definition=definition, stated=self._stated_work(inputs))

    def _stated_work(self, inputs: Sequence[TensorSpec]) -> LogicalWork | None:
        if self.definition.cost is None:
            return self.stated
        stated = self.definition.cost(*inputs, **self.definition.attributes)
        if not (isinstance(stated, Mapping) and stated.keys() <= {"flops", "bytes"}):
            raise ProgramError(f'cost must return a dict of "flops" and "bytes", not {stated!r}.')
        for name, amount in stated.items():
            if not (isinstance(amount, Real) and 0 <= float(amount) <= 1e30):
                raise ProgramError(f"cost must give {name} from 0 to 1e30, not {amount!r}.")
        floats = (spec.dtype for spec in inputs if spec.dtype.is_floating_point)
        nbytes = float(stated["bytes"]) if "bytes" in stated else None
        flops = float(stated.get("flops", 0))
        return LogicalWork(KernelKind.OPAQUE, flops, next(floats, float32), nbytes=nbytes)

    def bind(self, replica: Replica, *operands: Any, **_: Any) -> Iterable[Call]:
        split = len(operands) - self.arity
        kernel = partial(
            self.definition.kernel, *map(_read_only, operands[split:]), **self.definition.attributes
        )
        yield lambda: _store(kernel(), operands[:split])

    def cost(self, *operands: Any, **_: Any) -> Cost:
        if stated := self.stated:
            streamed = sum(x.nbytes for x in operands) if stated.nbytes is None else stated.nbytes
            return Cost(calls=4, streamed=streamed, flops=stated.flops)
        # The kernel is opaque: assume a short expression, with its results checked and copied.
        return super().cost(*operands) * 4 + Cost(calls=4)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        # No compiler can see inside it, so nothing fuses with it.
        return self.stated or LogicalWork(KernelKind.OPAQUE)

    def grad(self, *operands: Any, **_: Any) -> Sequence[Tensor | None]:
        rule = self.definition.grad
        if rule is None:
            raise ProgramError(
                "it has no gradient. Give custom_op a `grad`, or use ops.detach on its inputs."
            )
        count = (len(operands) - self.arity) // 2
        seeds, results, inputs = (
            operands[:count],
            operands[count : 2 * count],
            operands[2 * count :],
        )
        leading = (*seeds, *results) if count == 1 else (seeds, results)
        returned = rule(*leading, *inputs, **self.definition.attributes)
        gradients = [None] * len(inputs) if returned is None else _listed(returned)
        if len(gradients) != len(inputs):
            raise ProgramError(
                f"grad returned {counted(len(gradients), 'value')} for "
                f"{counted(len(inputs), 'input')}. Give None for an input that has no gradient."
            )
        for index, (g, t) in enumerate(zip(gradients, inputs, strict=True)):
            if g is not None and not (
                isinstance(g, Tensor) and (g.shape, g.dtype) == (t.shape, t.dtype)
            ):
                found = g.spec if isinstance(g, Tensor) else type(g).__name__
                raise ProgramError(
                    f"grad returned {found} for input {index}, which needs a tensor of {t.spec}."
                )
        return gradients

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [aligned(out, x) if self.elementwise else unaligned(x, "opaque") for x in inputs]


class ElementwiseCustom(Custom):
    elementwise = True

    def infer(self, *inputs: Any, **_: Any) -> Sequence[TensorSpec]:
        shape, specs = broadcast_shape(*(spec.shape for spec in inputs)), super().infer(*inputs)
        if self.definition.shape_rule and any(spec.shape != shape for spec in specs):
            raise ProgramError(f"it is elementwise, so shape_rule must give the shape {shape}.")
        return [TensorSpec(shape, spec.dtype, shared_meta_shape(*inputs)) for spec in specs]


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _store(returned: Any, results: Sequence[Array]) -> None:
    values = [] if returned is None else _listed(returned)
    if len(values) != len(results):
        raise KernelError(
            f"the kernel returned {counted(len(values), 'value')}, "
            f"but the op has {counted(len(results), 'result')}."
        )
    for index, (out, value) in enumerate(zip(results, map(np.asarray, values), strict=True)):
        if (value.shape, value.dtype) != (out.shape, out.dtype):
            raise KernelError(
                f"the kernel returned {value.dtype} {value.shape} for result {index}, which is "
                f"declared as {out.dtype} {out.shape}. Change the kernel or the shape_rule."
            )
        out[...] = value


@overload
def custom_op(
    kernel: Function,
    *,
    shape_rule: Function | None = None,
    grad: Function | None = None,
    deterministic: bool = False,
    elementwise: bool = False,
    name: str | None = None,
    cost: Function | None = None,
) -> Function: ...


@overload
def custom_op(
    *,
    shape_rule: Function | None = None,
    grad: Function | None = None,
    deterministic: bool = False,
    elementwise: bool = False,
    name: str | None = None,
    cost: Function | None = None,
) -> Callable[[Function], Function]: ...


def custom_op(
    kernel: Function | None = None,
    *,
    shape_rule: Function | None = None,
    grad: Function | None = None,
    deterministic: bool = False,
    elementwise: bool = False,
    name: str | None = None,
    cost: Function | None = None,
) -> Function:
    """Make an op from a NumPy function. Call it with the kernel, or use it as a decorator.

    The op takes tensors by position and attributes by keyword. It returns a tensor, or a tuple
    unless it has exactly one result. The functions also get the attributes, by keyword:

    - `kernel(*arrays)` returns the results, from read-only arrays.
    - `shape_rule(*specs)` returns their `TensorSpec`s, or raises `ValueError`. By default there is
      one result, of the first input's shape and dtype.
    - `grad(g, y, *inputs)` returns each input's gradient, or None, built with ops from the result
      `y` and its gradient `g`. With several results, those two are tuples.
    - `cost(*specs)` returns `{"flops": ..., "bytes": ...}` for estimates: the flops of its matrix
      products, and the bytes that it reads and writes. By default, none and each operand once.

    `deterministic` promises that the results depend on the arguments alone and that nothing else
    is changed. `elementwise` promises that the inputs broadcast and that each position is computed
    by itself.
    """
    functions = {"kernel": kernel, "shape_rule": shape_rule, "grad": grad, "cost": cost}
    for parameter, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{parameter} must be a function, not {function!r}.")

    def define(kernel: Function) -> Function:
        label = name or str(getattr(kernel, "__name__", "custom_op")).strip("<>")
        defaults = getattr(kernel, "__kwdefaults__", None) or {}

        def op(*tensors: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
            inputs = numbered(f"{label} inputs", tensors)
            check_tensors(**inputs)
            for key, value in attributes.items():
                if isinstance(value, Tensor):
                    raise TypeError(f"{label} takes tensors by position, but {key} is a keyword.")
            # The kernel runs later, and must see the attributes as they are now.
            attributes = deepcopy(defaults | attributes)
            definition = Definition(
                label, deterministic, attributes, kernel, shape_rule, grad, cost
            )
            kind = ElementwiseCustom if elementwise else Custom
            results = add_node(kind(definition, len(inputs)), inputs).outputs
            return results[0] if len(results) == 1 else tuple(results)

        op.__name__ = op.__qualname__ = label
        op.__doc__ = kernel.__doc__
        return op

    return define if kernel is None else define(kernel)
