"""Digests of Python values that are equal in two processes when the values mean the same.

A `repr` will not do: it cuts arrays short, orders sets by a hash that each process seeds anew, and
says nothing of a function's code. Nor will a pickle, which depends on which objects are shared.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from replicasim._ir.handle import Handle
from replicasim._support.arrays import from_torch
from replicasim._support.source import is_installed

ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN = (str, bytes, int, float, complex, range, slice, Enum, np.dtype, type(None))
# Below this depth only types count, which keeps a long chain of objects off the call stack.
_DEEPEST = 60


class Digests:
    """Remembers each object that it has seen, so that a shared one is read once."""

    def __init__(self) -> None:
        # Each digest is kept with its object, whose id might otherwise be used again.
        self._known: dict[int, tuple[object, str]] = {}
        self._depth = 0
        # The data that functions refer to. Their own digests cover only code.
        self.captured: list[tuple[str, object]] = []

    def of(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._known:
            kind = type(value).__qualname__
            self._known[id(value)] = value, kind
            if self._depth < _DEEPEST:
                self._depth += 1
                self._known[id(value)] = value, _hashed([kind, *self._parts(from_torch(value))])
                self._depth -= 1
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Iterable[str]:
        match value:
            case np.ndarray() | np.generic():
                array = np.asarray(value)
                if array.dtype.hasobject:
                    return [self.of(array.tolist())]
                data = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                return [str(array.dtype), str(array.shape), data.hexdigest()]
            case list() | tuple():
                return map(self.of, value)
            case Set():
                return sorted(map(self.of, value))
            case Mapping():
                return sorted(f"{self.of(k)}: {self.of(v)}" for k, v in list(value.items()))
            case FunctionType():
                return self._function(value)
            case CodeType():
                return map(self.of, (value.co_code, value.co_consts, value.co_names))
            case MethodType():
                return self._held("a method", {"function": value.__func__, "self": value.__self__})
            case partial():
                arguments = {f"argument {i}": argument for i, argument in enumerate(value.args)}
                return self._held("a partial", {"func": value.func} | arguments | value.keywords)
            case type() | ModuleType():
                return [value.__name__]
            case Handle():
                return []
        if callable(value):
            state = {"__call__": type(value).__call__} | dict(getattr(value, "__dict__", {}))
            return [getattr(value, "__name__", ""), *self._held(type(value).__name__, state)]
        if is_dataclass(value):
            return [self.of(getattr(value, field.name, None)) for field in fields(value)]
        with suppress(Exception):
            # What would be sent to a replica: how to rebuild the object, and its state.
            return [self.of(value.__reduce_ex__(2))]
        return [ADDRESS.sub("", repr(value))]

    def _function(self, function: FunctionType) -> list[str]:
        code = function.__code__
        # Installed code is the same on every rank, so the names that it uses need not be followed.
        names = () if is_installed(code.co_filename) else _names_in(code)
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                found[name] = cell.cell_contents
        parameters = reversed(code.co_varnames[: code.co_argcount])
        found.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        found.update(function.__kwdefaults__ or {})
        return [self.of(code), *self._held(function.__name__, found)]

    def _held(self, holder: str, values: Mapping[str, object]) -> Iterator[str]:
        """The digests of the code among these values. The rest is put aside as data."""
        for name, value in values.items():
            if callable(value) or isinstance(value, ModuleType):
                yield self.of(value)
            else:
                self.captured.append((f"'{name}' in {holder}", value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _hashed(parts: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()
