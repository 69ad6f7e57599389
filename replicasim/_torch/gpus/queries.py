"""What `torch.cuda` and `torch.accelerator` say and do."""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from replicasim._torch import private
from replicasim._torch.gpus.devices import NEEDS_GPU, Devices
from replicasim._torch.gpus.streams import Event, Stream
from replicasim._torch.patching import answer, returning

_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_IGNORED = (
    *("synchronize", "init", "set_stream", "empty_cache", "ipc_collect", "set_sync_debug_mode"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all"),
    *("reset_max_memory_cached", *private.MEMORY_HISTORY),
)


def install(devices: Devices) -> None:
    shared, memory = _shared(devices), psutil.virtual_memory().total
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        answer(module, shared | _cuda(devices, memory))
    for module in (torch.accelerator, torch.accelerator.memory):
        answer(module, shared | _accelerator(devices, memory))
    ranges = dict.fromkeys(("range_push", "range_pop", "mark"), returning(None))
    answer(torch.cuda.nvtx, ranges | {"range": _NoContext})
    answer(torch.cuda.profiler, dict.fromkeys(("start", "stop"), returning(None)))
    answer(torch, {"Stream": Stream, "Event": Event})
    answer(torch.distributed, {"is_nccl_available": returning(True)})
    answer(torch.version, {"cuda": "12.8"})
    # PyTorch itself asks for this when it logs a failed call on a group named "nccl".
    torch.cuda.nccl.version = returning((2, 27, 0))
    private.refuse_cuda(lambda: RuntimeError(f"This use of CUDA {NEEDS_GPU}"))


def _shared(devices: Devices) -> dict[str, Any]:
    return {
        **dict.fromkeys(_IGNORED, returning(None)),
        **dict.fromkeys(_MEMORY, returning(0)),
        "memory_stats": lambda *_, **__: defaultdict(int),
        "is_available": returning(True),
        "device_count": returning(devices.count),
        "current_stream": returning(Stream()),
    }


def _cuda(devices: Devices, memory: int) -> dict[str, Any]:
    name = "CPU in place of a GPU"
    properties = SimpleNamespace(
        name=name, major=8, minor=0, total_memory=memory, multi_processor_count=1
    )
    return {
        **dict.fromkeys(("device", "device_of", "stream"), _NoContext),
        **dict.fromkeys(("is_initialized", "is_bf16_supported"), returning(True)),
        **dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables"), _NoGraph),
        **dict.fromkeys(("memory_cached", "max_memory_cached", "utilization"), returning(0)),
        "is_current_stream_capturing": returning(False),
        "set_device": devices.select,
        "current_device": lambda: devices.current,
        "get_device_name": returning(name),
        "get_device_capability": returning((properties.major, properties.minor)),
        "get_device_properties": returning(properties),
        "mem_get_info": returning((memory, memory)),
        "memory_summary": returning(""),
        "default_stream": returning(Stream()),
        "Stream": Stream,
        "Event": Event,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * devices.count,
    }


def _accelerator(devices: Devices, memory: int) -> dict[str, Any]:
    return {
        **dict.fromkeys(("set_device_index", "set_device_idx"), devices.select),
        **dict.fromkeys(("current_device_index", "current_device_idx"), lambda: devices.current),
        "current_accelerator": returning(torch.device("cuda")),
        "device_index": _NoContext,
        "get_memory_info": returning((memory, memory)),
    }


# What PyTorch has as a class must be one here too, since annotations such as `X | None` name it.
class _NoContext(nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class _NoGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(f"A CUDA graph {NEEDS_GPU}")
