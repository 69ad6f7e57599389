"""Dataclass instances as the defaults of fields, which Python accepted until 3.10."""

import dataclasses
import functools
import inspect
from typing import Any

_standard = dataclasses.dataclass


@functools.wraps(_standard)
def _dataclass(cls: type | None = None, /, **options: Any) -> Any:
    if cls is None:
        return functools.partial(_dataclass, **options)
    values = (getattr(cls, name, None) for name in inspect.get_annotations(cls))
    kinds = {type(v.default if isinstance(v, dataclasses.Field) else v) for v in values}
    # Python takes an unhashable default for a mutable one. Each is hashable only during its check.
    refused: list[Any] = [k for k in kinds if dataclasses.is_dataclass(k) and k.__hash__ is None]
    for kind in refused:
        kind.__hash__ = object.__hash__
    try:
        return _standard(cls, **options)
    finally:
        for kind in refused:
            kind.__hash__ = None


def allow() -> None:
    vars(dataclasses)["dataclass"] = _dataclass
