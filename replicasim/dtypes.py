"""The element types of tensors."""

from __future__ import annotations

import builtins
import sys
from functools import cached_property
from typing import Any

import numpy as np

from replicasim._support.arrays import ml_dtype

__all__ = [
    "bfloat16",
    "bool",
    "complex64",
    "complex128",
    "double",
    "dtype",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype[Any], dtype] = {}


class dtype:
    """An element type. There is one object for each, such as `replicasim.float32`."""

    _name: str

    def __init__(self) -> None:
        raise TypeError("A dtype cannot be constructed. Use one such as replicasim.float32.")

    @cached_property
    def _numpy(self) -> np.dtype[Any]:
        # Only bfloat16 comes here. `_define` sets it for the others.
        return ml_dtype(self._name)

    @property
    def name(self) -> str:
        """The canonical name, such as `float32`."""
        return self._name

    @property
    def is_int(self) -> builtins.bool:
        """Whether it is a signed or unsigned integer type."""
        return self._numpy.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether it is a real float type, bfloat16 and float8 included."""
        return self._numpy.kind in "fV"

    @property
    def is_complex(self) -> builtins.bool:
        """Whether it is a complex type."""
        return self._numpy.kind == "c"

    @property
    def is_signed(self) -> builtins.bool:
        """Whether it has negative values."""
        return self._numpy.kind not in "bu"

    @cached_property
    def _is_float8(self) -> builtins.bool:
        return self._numpy.names is not None

    @cached_property
    def _is_half(self) -> builtins.bool:
        """Whether it is a 16-bit float, which kernels see as float32."""
        return self is float16 or self is bfloat16

    def as_numpy(self) -> np.dtype[Any]:
        """The NumPy dtype: for bfloat16 that of ml_dtypes, for float8 a structured byte code."""
        return self._numpy

    def as_torch(self) -> Any:
        """The PyTorch dtype. Raises `TypeError` for float8 and the wider unsigned types."""
        import torch

        if self._is_float8 or self in (uint16, uint32, uint64):
            raise TypeError(f"PyTorch has no dtype for {self._name}.")
        return getattr(torch, self._name)

    @classmethod
    def from_name(cls, name: str) -> dtype:
        """The dtype with this canonical name."""
        if name not in _BY_NAME:
            raise ValueError(f"There is no dtype named {name!r}. Choose from {list(_BY_NAME)}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The dtype that a name, a Python, NumPy or torch type, or an array stands for."""
        torch = sys.modules.get("torch")
        is_torch_tensor = torch is not None and torch.is_tensor(type_value)
        if is_torch_tensor or isinstance(type_value, np.ndarray | np.generic):
            type_value = type_value.dtype
        if isinstance(type_value, dtype):
            return type_value
        if torch and isinstance(type_value, torch.dtype):
            return cls.from_name(str(type_value).removeprefix("torch."))
        if isinstance(type_value, str) and type_value in _BY_NAME:
            return _BY_NAME[type_value]
        if type_value is builtins.float:
            return float32
        try:
            numpy = np.dtype(type_value).newbyteorder("=")
            return bfloat16 if numpy.type.__name__ == "bfloat16" else _BY_NUMPY[numpy]
        except (TypeError, ValueError, SyntaxError, KeyError):
            raise ValueError(f"There is no dtype for {type_value!r}.") from None

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        return self._name


def _define(name: str, numpy: np.dtype[Any] | None = None) -> dtype:
    defined = object.__new__(dtype)
    defined._name = name
    _BY_NAME[name] = defined
    if name != "bfloat16":
        defined._numpy = np.dtype(name) if numpy is None else numpy
        _BY_NUMPY[defined._numpy] = defined
    return defined


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float8_143 = _define("float8_143", np_dtype_float8_143)
float8_152 = _define("float8_152", np_dtype_float8_152)
# NumPy gives it the kind "V", as it does float8, so ask `is_floating_point` and not the kind.
bfloat16 = _define("bfloat16")
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")
