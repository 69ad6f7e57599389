"""Repeating one of the script's ops on the float64 forms of its operands."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from replicasim._compare.pytorch.shadows import (
    Pair,
    Shadows,
    is_dense,
    is_inexact,
    roundoff_of,
    wide_dtype,
)
from replicasim._torch.record.events import Argument, Operation, tensors_in

# What these overwrite, they do not read.
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
# The kernels of `GradScaler` take these only in float32, in which they are exact.
_SCALER_STATE = ("found_inf", "inv_scale", "grad_scale")
# Past this distance, the script's own dtypes have overflowed or the like, and it must know.
_NEAR = 0.05


def is_read(operation: Operation, argument: Argument) -> bool:
    """Whether the op's result depends on the values of this argument."""
    name = operation.name
    takes_only_shapes = name.endswith("_like") or name.startswith("new_")
    is_overwritten = argument.is_out or (argument.is_written and name in _OVERWRITING)
    return not (takes_only_shapes or is_overwritten or operation.is_random)


def operands(operation: Operation) -> Iterator[tuple[Argument, int | None, Tensor]]:
    """Each tensor that the op is given, with its argument and its place if that is a list."""
    for argument in operation.arguments:
        is_list = not isinstance(argument.value, Tensor)
        for place, tensor in enumerate(tensors_in(argument.value)):
            if argument.name not in _SCALER_STATE and is_dense(tensor):
                yield argument, place if is_list else None, tensor


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value, with `change` applied to everything in it that is not a list or a tuple."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, change) for item in value)
    return change(value)


class Repeat:
    """It is made before the op runs, and `finish` is called afterwards."""

    def __init__(self, shadows: Shadows, operation: Operation) -> None:
        self._shadows, self._operation = shadows, operation
        self._forms: dict[int, Pair] = {}
        self._written: list[Tensor] = []
        # An operand that is also written must be read in place, wherever else it is given.
        for argument, _, tensor in sorted(operands(operation), key=lambda o: o[0].is_written):
            if is_inexact(tensor) and is_read(operation, argument):
                self._forms[id(tensor)] = shadows.read(tensor, argument.is_written)
            if is_inexact(tensor) and argument.is_written:
                self._written.append(tensor)
        self._reads_floats = bool(self._forms)
        for argument in (a for a in operation.arguments if a.is_written):
            for tensor in tensors_in(argument.value):
                if not any(tensor is other for other in self._written):
                    self._forms[id(tensor)] = tensor.clone(), tensor.clone()

    def finish(self, results: list[Tensor]) -> bool:
        """Give the op's new tensors their forms. Returns false if it cannot run in float64."""
        shadows, inexact = self._shadows, list(filter(is_inexact, results))
        if not self._reads_floats:
            for tensor in (*self._written, *inexact):
                shadows.reset(tensor)
            return True
        self._forms |= {id(tensor): shadows.places(tensor) for tensor in self._written}
        try:
            exact, moved = self._run(0), self._run(1)
            own = tensors_in(self._operation.result)
            triples = zip(own, tensors_in(exact), tensors_in(moved), strict=True)
            for tensor, *forms in (t for t in triples if any(t[0] is new for new in results)):
                if is_inexact(tensor):
                    shadows.write(tensor, (forms[0], forms[1]))
                elif tensor.shape == forms[0].shape:
                    tensor.copy_(forms[0])
        except (RuntimeError, ValueError):
            for tensor in (*self._written, *inexact):
                shadows.reset(tensor, roundoff_of(tensor))
            return False
        for tensor in self._written:
            shadows.written(tensor)
        # A number that goes through Python, by `.item()`, comes back into all three runs.
        number = self._operation.result
        if isinstance(number, float) and abs(number - exact) <= _NEAR * abs(exact):
            self._operation.result = exact
        return True

    def _run(self, form: int) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return wide_dtype(value)
            return self._forms[id(value)][form] if id(value) in self._forms else value

        operation = self._operation
        named = {name: replaced(value, widened) for name, value in operation.kwargs.items()}
        return operation.op(*replaced(tuple(operation.args), widened), **named)
