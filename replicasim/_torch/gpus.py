"""CPUs in place of GPUs: everything that lets a script written for CUDA run without it.

The script and its libraries are told that there is a GPU for each rank. PyTorch's own code is told
the truth, so that it takes its paths for CPUs, and every tensor really is on the CPU.
"""

import inspect
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from replicasim._torch import private
from replicasim._torch.streams import Event, Stream

_FACTORIES = (
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    "normal",
    "frombuffer",
)
_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_IGNORED = (
    *("synchronize", "init", "set_stream", "empty_cache", "ipc_collect"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all"),
)
_NEEDS_GPU = (
    "needs a real GPU. replicasim runs PyTorch on CPUs, so the script needs a way round it."
)
_GPU_CODE = re.compile(
    r"CUDA_HOME|libcu|libc10_cuda|nvcc|triton|flash_attn|\bapex\b|'CUDA' backend"
)


def explain(error: BaseException) -> None:
    """Add a note to an error that comes from building or loading code for GPUs."""
    if isinstance(error, ImportError | OSError | RuntimeError) and _GPU_CODE.search(str(error)):
        error.add_note(f"A CUDA extension or kernel {_NEEDS_GPU}")


class StandIns:
    def __init__(self, count: int, notify: Callable[[], object]) -> None:
        """There seem to be `count` GPUs. `notify` is called at the first use of one."""
        self._count, self._notify, self._used = count, notify, False
        self._current = 0

    def install(self) -> None:
        self._place_tensors()
        self._adapt_classes()
        shared = self._queries()
        _answer_outsiders(torch.cuda, shared | self._cuda())
        _answer_outsiders(torch.accelerator, shared | self._accelerator())
        ranges = dict.fromkeys(("range_push", "range_pop", "mark"), _returning(None))
        _answer_outsiders(torch.cuda.nvtx, ranges | {"range": _NoContext})
        # PyTorch itself asks for this when it logs a failed call on a group named "nccl".
        torch.cuda.nccl.version = _returning((2, 27, 0))
        private.refuse_cuda(lambda: RuntimeError(f"This use of CUDA {_NEEDS_GPU}"))
        torch.compile = _eagerly(torch.compile)
        torch.random.fork_rng = _forking_only_the_cpu(torch.random.fork_rng)
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")

    def _use(self) -> None:
        if not self._used:
            self._used = True
            self._notify()

    def _on_cpu(self, device: Any) -> Any:
        """The CPU if this names a GPU, and otherwise the argument as it is."""
        if isinstance(device, str):
            is_gpu = device.partition(":")[0] == "cuda"
        else:
            is_gpu = type(device) is int or (type(device) is torch.device and device.type == "cuda")
        if not is_gpu:
            return device
        self._use()
        return torch.device("cpu") if type(device) is torch.device else "cpu"

    def _placing(self, function: Any, position: int | None = None) -> Any:
        """`function`, with the CPU for a GPU that is given as `device` or at this position."""

        @wraps(function)
        def placed(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                kwargs.pop("pin_memory", None)
                if "device" in kwargs:
                    kwargs["device"] = self._on_cpu(kwargs["device"])
            if position is not None and len(args) > position:
                args = (*args[:position], self._on_cpu(args[position]), *args[position + 1 :])
            return function(*args, **kwargs)

        return placed

    def _place_tensors(self) -> None:
        private.wrap_factories(_FACTORIES, self._placing)
        for name in _METHODS:
            setattr(torch.Tensor, name, self._placing(getattr(torch.Tensor, name)))
        for kind in (torch.Tensor, torch.nn.Module):
            kind.to = self._placing(kind.to, 1)
        torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to("cuda")
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
        torch.Tensor.record_stream = _returning(None)
        private.DeviceContext.__init__ = self._placing(private.DeviceContext.__init__, 1)
        # The lowest number is asked first, and PyTorch's own for CUDA is 20.
        torch.serialization.register_package(
            19, _returning(None), lambda data, place: data if place.startswith("cuda") else None
        )
        real, on_cpu = torch.Generator, self._on_cpu

        class AnyGenerator(type(real)):  # type: ignore[misc]
            def __call__(cls, device: Any = "cpu") -> Any:
                return real(on_cpu(device))

            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, real)

        torch.Generator = AnyGenerator("Generator", (real,), {})

    def _adapt_classes(self) -> None:
        def autocast(given: dict[str, Any]) -> None:
            if given["device_type"] == "cuda" and given["dtype"] is None:
                given["dtype"] = torch.get_autocast_dtype("cuda")
            given["device_type"] = self._on_cpu(given["device_type"])

        _adapt(torch.autocast, autocast)
        _adapt(torch.amp.GradScaler, lambda a: a.update(device=self._on_cpu(a["device"])))
        _adapt(DeviceMesh, lambda a: a.update(device_type=self._on_cpu(a["device_type"])))
        _adapt(DistributedDataParallel, lambda a: a.update(device_ids=None, output_device=None))

    def _select(self, device: Any) -> None:
        self._use()
        index = device if isinstance(device, int) else torch.device(device).index or 0
        if index >= self._count:
            raise RuntimeError(
                f"There is no GPU {index}: replicasim stands in for one for each of this "
                f"machine's {self._count} ranks."
            )
        self._current = max(index, 0)

    def _queries(self) -> dict[str, Any]:
        """What `torch.cuda` and `torch.accelerator` have in common."""
        return {
            **dict.fromkeys(_IGNORED, _returning(None)),
            **dict.fromkeys(_MEMORY, _returning(0)),
            "memory_stats": lambda *_, **__: defaultdict(int),
            "is_available": _returning(True),
            "device_count": _returning(self._count),
            "current_stream": _returning(Stream()),
        }

    def _cuda(self) -> dict[str, Any]:
        name, memory = "CPU in place of a GPU", psutil.virtual_memory().total
        properties = SimpleNamespace(
            name=name, major=8, minor=0, total_memory=memory, multi_processor_count=1
        )
        graphs = ("CUDAGraph", "graph", "make_graphed_callables")
        return {
            **dict.fromkeys(("device", "stream"), _NoContext),
            **dict.fromkeys(("is_initialized", "is_bf16_supported"), _returning(True)),
            **dict.fromkeys(graphs, _NoGraph),
            "is_current_stream_capturing": _returning(False),
            "set_device": self._select,
            "current_device": lambda: self._current,
            "get_device_name": _returning(name),
            "get_device_capability": _returning((properties.major, properties.minor)),
            "get_device_properties": _returning(properties),
            "mem_get_info": _returning((memory, memory)),
            "memory_summary": _returning(""),
            "default_stream": _returning(Stream()),
            "Stream": Stream,
            "Event": Event,
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
            "get_rng_state_all": lambda: [torch.get_rng_state()] * self._count,
        }

    def _accelerator(self) -> dict[str, Any]:
        return {
            **dict.fromkeys(("set_device_index", "set_device_idx"), self._select),
            **dict.fromkeys(("current_device_index", "current_device_idx"), lambda: self._current),
            "current_accelerator": _returning(torch.device("cuda")),
            "device_index": _NoContext,
        }


def _answer_outsiders(module: ModuleType, answers: Mapping[str, Any]) -> None:
    """Give these in place of the module's attributes to all code but PyTorch's own."""
    known = {name: answer for name, answer in answers.items() if name in vars(module)}

    class TwoFaced(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name in known:
                asker = sys._getframe(1).f_globals.get("__name__") or ""
                if asker.partition(".")[0] != "torch":
                    return known[name]
            return super().__getattribute__(name)

    module.__class__ = TwoFaced


def _adapt(kind: Any, change: Callable[[dict[str, Any]], object]) -> None:
    """Have `change` edit the arguments, by name, of each new instance of the class."""
    init = kind.__init__
    signature = inspect.signature(init)

    @wraps(init)
    def adapted(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        change(bound.arguments)
        init(*bound.args, **bound.kwargs)

    kind.__init__ = adapted


def _eagerly(compile: Any) -> Any:
    @wraps(compile)
    def eager(model: Any = None, **_: Any) -> Any:
        # A module still gets its wrapper, which shows in the names of a checkpoint.
        torch.compiler.set_stance("force_eager")
        return compile(model, backend="eager")

    return eager


def _forking_only_the_cpu(fork: Any) -> Any:
    @wraps(fork)
    def fork_rng(devices: object = None, *args: Any, **kwargs: Any) -> Any:
        return fork([], *args, **kwargs)

    return fork_rng


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


# What PyTorch has as a class must be one here too, since annotations such as `X | None` name it.
class _NoContext(nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class _NoGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(f"A CUDA graph {_NEEDS_GPU}")
