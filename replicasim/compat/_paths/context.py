"""PopXL's `popxl.context`."""

from collections.abc import Callable
from typing import Any, TypeVar

from replicasim._ir.context import _execution_context as _execution_context
from replicasim._ir.context import (
    gcg,
    get_current_context,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)

__all__ = [
    "debug_context_frame_offset",
    "gcg",
    "get_current_context",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "in_sequence",
    "io_tiles",
    "ipu",
    "name_scope",
    "op_debug_context",
]

_F = TypeVar("_F")


def op_debug_context(name: Any) -> Any:
    """A decorator, bare or given a name, that changes nothing: every op knows its source line."""
    return name if callable(name) else lambda fn: fn


def debug_context_frame_offset(i: int) -> Callable[[_F], _F]:
    """A decorator that changes nothing: an op's source line is the innermost one of the user's."""
    return lambda fn: fn
