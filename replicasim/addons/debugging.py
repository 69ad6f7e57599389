"""Printing at run time, which the environment variable `MODEL_LOG_LEVEL` turns on."""

import os
from typing import Any

from replicasim import Tensor, ops
from replicasim._ir.variables import as_tensor

__all__ = ["print_tensor", "print_text"]

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN")


def _rank(what: str, level: str) -> int:
    if level.upper() not in _LEVELS:
        raise ValueError(f"{what} must be one of {_LEVELS}, not {level!r}.")
    return _LEVELS.index(level.upper())


def _is_shown(level: str) -> bool:
    threshold = os.environ.get("MODEL_LOG_LEVEL") or "INFO"
    return _rank("level", level) >= _rank("MODEL_LOG_LEVEL", threshold)


def print_tensor(t: Tensor, *args: Any, level: str = "DEBUG", **kwargs: Any) -> Tensor:
    """`ops.print_tensor` if `level` is at least `MODEL_LOG_LEVEL`; otherwise `t` itself."""
    return ops.print_tensor(t, *args, **kwargs) if _is_shown(level) else t


def print_text(text: str, num: float | Tensor | None = None, level: str = "DEBUG") -> None:
    """Print text and a number, by default 0, if `level` is at least `MODEL_LOG_LEVEL`."""
    if _is_shown(level):
        ops.print_tensor(as_tensor(0 if num is None else num), text)
