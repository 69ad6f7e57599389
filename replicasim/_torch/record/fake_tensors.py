"""Tensors that take no memory, and ops on them that compute nothing.

PyTorch's own fake tensors are a class apart, which DDP, `.item()`, NumPy and data loaders refuse,
and for which libraries take other paths. These are plain tensors on pages that are never written,
so the system backs them with nothing. Small tensors stay real, since scripts branch on them.
"""

import math
import mmap
import os
import sys
import warnings
from collections.abc import Hashable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from replicasim._torch import private
from replicasim._torch.record.events import Operation, tensors_in
from replicasim._torch.record.meaning import is_view
from replicasim._torch.record.watch import real_kernel

# The most elements of a real tensor. Integers are cheap, and hold tokens, masks and sizes.
_MOST_FLOATS, _MOST_INTEGERS = 2**16, 2**22
# Linux would otherwise refuse a mapping that is larger than its memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class _Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    # Its position among the op's tensors, if it is one of them.
    given: int | None


def is_fake(tensor: Tensor) -> bool:
    return "is_fake" in vars(tensor.untyped_storage())


def is_large(shape: Any, dtype: Any) -> bool:
    is_float = dtype.is_floating_point or dtype.is_complex
    return math.prod(shape) > (_MOST_FLOATS if is_float else _MOST_INTEGERS)


class FakeKernel:
    """Making one also adapts the few functions that would go round the dispatcher."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        _keep_storages()
        _fuse_attention()
        private.fuse_rms_norm()
        _keep_files()
        warnings.filterwarnings("ignore", "DTensor random operators may not have complete support")

    def __call__(self, operation: Operation) -> Any:
        op, name = operation.op, operation.name
        given = list(tensors_in([*operation.args, *operation.kwargs.values()]))
        device = operation.kwargs.get("device") or (given[0].device if given else None)
        if (
            (is_view(op) and not name.startswith("resize"))
            or op.namespace == "profiler"
            or (device and device.type == "meta")
            or any(x.layout != torch.strided for x in given)
        ):
            return real_kernel(operation)
        key = op, _signature(operation.args), _signature(list(operation.kwargs.items()))
        if key not in self._known:
            self._known[key] = _infer(operation)
        if (results := self._known[key]) is NotImplemented:
            return real_kernel(operation)
        written = (x for a in operation.arguments if a.is_written for x in tensors_in(a.value))
        large = (is_large(x.shape, x.dtype) for x in (*_flat(results), *written))
        has_fakes = any(map(is_fake, given))
        if has_fakes or any(large):
            return _made(results, given, name)
        result = real_kernel(operation)
        # What a fake op should have filled must still be usable, say as an index.
        return result.zero_() if "empty" in name else result


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return None if isinstance(value, torch.Generator) else (type(value).__name__, value)


def _infer(operation: Operation) -> Any:
    """Its results, from its kernel for the meta device. NotImplemented if it must really run."""
    if private.returns_nothing(operation.op):
        return None
    metas: list[Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            layout = value.shape, value.stride()
            metas.append(torch.empty_strided(*layout, dtype=value.dtype, device="meta"))
            return metas[-1]
        if isinstance(value, list | tuple):
            return [on_meta(item) for item in value]
        return None if isinstance(value, torch.Generator) else value

    def described(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(described, value))
        if value is None:
            return None
        given = next((index for index, x in enumerate(metas) if x is value), None)
        if given is None and any(x.untyped_storage() is value.untyped_storage() for x in metas):
            raise NotImplementedError("It is a view.")
        return _Result(tuple(value.shape), value.stride(), value.dtype, given)

    args, kwargs = on_meta(operation.args), {k: on_meta(v) for k, v in operation.kwargs.items()}
    if any(name == "device" for name, *_ in private.parameters_of(operation.op)):
        kwargs["device"] = torch.device("meta")
    try:
        return described(operation.op(*args, **kwargs))
    except Exception:
        # Its result depends on values or is no tensor, or the real kernel has the error to give.
        return NotImplemented


def _flat(results: Any) -> list[_Result]:
    if isinstance(results, _Result):
        return [results]
    return [each for result in results or () for each in _flat(result)]


def _made(results: Any, given: list[Tensor], name: str) -> Any:
    if not isinstance(results, _Result):
        return results and type(results)(_made(result, given, name) for result in results)
    shape, strides, dtype, position = results
    if position is not None and given[position].shape == shape:
        return given[position]
    tensor = torch.empty(0, dtype=dtype, device="cpu") if position is None else given[position]
    elements = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if is_large(shape, dtype):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        pages = mmap.mmap(-1, elements * dtype.itemsize, flags)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        vars(storage)["is_fake"] = True
    else:
        # A loss of 1, an index of 0, and tests that find all well.
        value = int(dtype.is_floating_point or name == "all")
        storage = torch.full(
            (max(elements, 0),), value, dtype=dtype, device="cpu"
        ).untyped_storage()
    return tensor.set_(storage, 0, shape, strides)


def _keep_storages() -> None:
    """FSDP frees a storage by resizing it."""
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: (
        storage if "is_fake" in vars(storage) else resize(storage, size)
    )


def _fuse_attention() -> None:
    """A CPU would spell attention out if it had dropout, or if only GPU kernels were allowed."""
    attend = functional.scaled_dot_product_attention

    @wraps(attend)
    def fused(*args: Any, **kwargs: Any) -> Any:
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        kwargs.pop("dropout_p", None)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attend(*args, **kwargs)

    private.script_like(fused, attend)
    functional.scaled_dot_product_attention = fused


def _keep_files() -> None:
    """Fake weights must not replace a checkpoint, so what is saved to a path stays in memory."""
    save, load, saved = torch.save, torch.load, {}

    def path_of(file: Any) -> str | None:
        return os.path.abspath(file) if isinstance(file, str | os.PathLike) else None

    @wraps(save)
    def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if path := path_of(f):
            saved[path] = obj
        else:
            save(obj, f, *args, **kwargs)

    @wraps(load)
    def loading(f: Any, *args: Any, **kwargs: Any) -> Any:
        return saved[path] if (path := path_of(f)) in saved else load(f, *args, **kwargs)

    torch.save, torch.load = saving, loading
