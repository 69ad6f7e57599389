"""Filling a graph by calling a Python function with the graph's inputs."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replicasim._ir.graph import graph_input, graph_output
from replicasim._ir.module import Module
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor, TensorByRef


def graph_name(fn: Callable[..., Any]) -> str:
    named = type(fn) if isinstance(fn, Module) else fn
    if not callable(fn) or not hasattr(named, "__qualname__"):
        raise TypeError(
            f"create_graph needs a function, a method or a Module, not {type(fn).__name__}."
        )
    return named.__qualname__.replace(".<locals>", "")


def bind_arguments(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(_body(fn))
    try:
        arguments = signature.bind(*args, **kwargs)
    except TypeError as cause:
        raise ValueError(f"The arguments do not fit {graph_name(fn)}: {cause}.") from None
    arguments.apply_defaults()
    return arguments


def trace(fn: Callable[..., Any], arguments: inspect.BoundArguments) -> None:
    """Call `fn` with an input of the current graph for each tensor, and mark its outputs."""
    names = getattr(inspect.unwrap(_body(fn)), "__globals__", {})
    for name, value in arguments.arguments.items():
        parameter = arguments.signature.parameters[name]
        by_ref = _is_by_ref(parameter.annotation, names)
        if isinstance(value, Tensor | TensorSpec):
            arguments.arguments[name] = input_like(value, name, by_ref)
        elif parameter.kind is parameter.VAR_KEYWORD:
            if _holds_tensors(name, value.values()):
                arguments.arguments[name] = {k: input_like(t, k, by_ref) for k, t in value.items()}
        elif isinstance(value, list | tuple) and _holds_tensors(name, value):
            arguments.arguments[name] = [
                input_like(t, f"{name}_{index}", by_ref) for index, t in enumerate(value)
            ]

    result = fn(*arguments.args, **arguments.kwargs)
    outputs = [] if result is None else list(result) if isinstance(result, Iterable) else [result]
    for output in outputs:
        if not isinstance(output, Tensor):
            raise ValueError(
                f"{graph_name(fn)} must return a Tensor, an iterable of them or None, "
                f"but its result holds {output!r}."
            )
        graph_output(output)


def _body(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.build if isinstance(fn, Module) else fn


def input_like(template: Tensor | TensorSpec, name: str, by_ref: bool = False) -> Tensor:
    return graph_input(template.shape, template.dtype, name, by_ref, template.meta_shape)


def _holds_tensors(name: str, values: Iterable[object]) -> bool:
    kinds = {isinstance(value, Tensor | TensorSpec) for value in values}
    if len(kinds) > 1:
        raise TypeError(f"The argument '{name}' mixes tensors with other values.")
    return True in kinds


def _is_by_ref(annotation: Any, names: Mapping[str, Any]) -> bool:
    """Whether an annotation holds `TensorByRef`, perhaps under an alias among `names`."""
    if isinstance(annotation, str | typing.ForwardRef):
        # Text is not evaluated: its other names may exist only for a type checker.
        words = re.findall(r"\w+", str(annotation))
        return "TensorByRef" in words or any(_is_by_ref(names.get(word), {}) for word in words)
    parts = typing.get_args(annotation)
    return annotation is TensorByRef or any(_is_by_ref(part, names) for part in parts)
