"""The GPUs that a script believes in."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

NEEDS_GPU = "needs a real GPU. replicasim runs PyTorch on CPUs, so the script needs a way round it."

_Device = torch.device


class Devices:
    def __init__(self, count: int, notify: Callable[[], object]) -> None:
        self.count, self.current, self.used = count, 0, False
        self._notify = notify

    def select(self, device: Any) -> None:
        self._use()
        index = device if isinstance(device, int) else _Device(device).index or 0
        if index >= self.count:
            raise RuntimeError(
                f"There is no GPU {index}: replicasim stands in for one for each of this "
                f"machine's {self.count} ranks."
            )
        self.current = max(index, 0)

    def on_cpu(self, device: Any) -> Any:
        """The CPU if this names a GPU, and otherwise the argument as it is."""
        if isinstance(device, str):
            is_gpu = device.partition(":")[0] == "cuda"
        else:
            is_gpu = type(device) is int or (type(device) is _Device and device.type == "cuda")
        if not is_gpu:
            return device
        self._use()
        return _Device("cpu") if type(device) is _Device else "cpu"

    def placing(self, function: Any, position: int | None = None, name: str = "device") -> Any:
        """`function`, with the CPU for a GPU that is given by this name or at this position."""

        @wraps(function)
        def placed(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                kwargs.pop("pin_memory", None)
                if name in kwargs:
                    kwargs[name] = self.on_cpu(kwargs[name])
            if position is not None and len(args) > position:
                args = (*args[:position], self.on_cpu(args[position]), *args[position + 1 :])
            return function(*args, **kwargs)

        return placed

    def _use(self) -> None:
        if not self.used:
            self.used = True
            self._notify()
