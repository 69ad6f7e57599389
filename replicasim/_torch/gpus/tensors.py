"""Tensors that are asked for on a GPU, and are made on the CPU."""

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from replicasim._torch import private
from replicasim._torch.gpus.devices import Devices
from replicasim._torch.patching import answer, is_users, returning

_FACTORIES = (
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    "normal",
    "frombuffer",
)
_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_TYPED = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def install(devices: Devices) -> None:
    private.wrap_factories(_FACTORIES, devices.placing)
    for name in _METHODS:
        setattr(torch.Tensor, name, devices.placing(getattr(torch.Tensor, name)))
    for kind in (torch.Tensor, torch.nn.Module):
        kind.to = devices.placing(kind.to, 1)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to("cuda")
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    torch.Tensor.record_stream = returning(None)
    torch.Tensor.type = _without_cuda_types(torch.Tensor.type)
    # Libraries ask in order to choose a kernel, and must hear the truth. Scripts mostly assert it.
    torch.Tensor.is_cuda = property(
        lambda tensor: devices.used and is_users(sys._getframe(1)) and not tensor.is_meta
    )
    torch.UntypedStorage.cuda = lambda storage, *_, **__: storage
    private.DeviceContext.__init__ = devices.placing(private.DeviceContext.__init__, 1)
    # The lowest number is asked first, and PyTorch's own for CUDA is 20.
    torch.serialization.register_package(
        19, returning(None), lambda data, place: data if place.startswith("cuda") else None
    )
    answer(torch.cuda, {f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TYPED})
    generator, device = torch.Generator, torch.device
    torch.Generator = _lookalike(generator, devices.placing(generator, 0), generator)

    def numbered(*args: Any, **kwargs: Any) -> Any:
        is_number = len(args) == 1 and type(args[0]) is int
        return device("cuda", *args) if is_number else device(*args, **kwargs)

    # Libraries use this class in annotations that PyTorch recognises by identity.
    answer(torch, {"device": _lookalike(device, numbered)}, is_users)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


def _without_cuda_types(method: Any) -> Any:
    @wraps(method)
    def convert(tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        dtype = dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype
        return method(tensor, dtype, *args, **kwargs)

    return convert


def _lookalike(real: type, make: Callable[..., Any], *bases: type) -> Any:
    """A class that passes for one written in C, but whose instances come from `make`."""

    class Lookalike(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    return Lookalike(real.__name__, bases, {"__module__": "torch"})
