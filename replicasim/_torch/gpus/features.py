"""The parts of PyTorch that take a GPU, or that exist only for GPUs."""

from functools import partial, wraps
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import attention
from torch.nn.parallel import DistributedDataParallel

from replicasim._torch import private
from replicasim._torch.gpus import batch_norm
from replicasim._torch.gpus.devices import Devices
from replicasim._torch.patching import adapt, answer, once_imported, returning


def install(devices: Devices) -> None:
    _mixed_precision(devices)
    adapt(DeviceMesh, lambda a: a.update(device_type=devices.on_cpu(a["device_type"])))
    adapt(DistributedDataParallel, lambda a: a.update(device_ids=None, output_device=None))
    private.fit_ddp_to_cpus()
    once_imported("torch.distributed.fsdp", _first_fsdp)
    once_imported("torch.distributed.fsdp.sharded_grad_scaler", partial(_sharded_scaler, devices))
    once_imported("torch.nn.attention.flex_attention", private.fit_flex_attention_to_cpus)
    batch_norm.install()
    adapt(torch.optim.Optimizer, _uncaptured)
    # A script that allows only kernels for GPUs would leave attention with none.
    attention.sdpa_kernel = _with_math(attention.sdpa_kernel)
    answer(torch.backends.cuda, {"enable_math_sdp": returning(None)})
    torch.compile = _eagerly(torch.compile)
    torch.random.fork_rng = _forking_only_the_cpu(torch.random.fork_rng)


def _mixed_precision(devices: Devices) -> None:
    def autocast(given: dict[str, Any]) -> None:
        if given["device_type"] == "cuda" and given["dtype"] is None:
            given["dtype"] = torch.get_autocast_dtype("cuda")
        given["device_type"] = devices.on_cpu(given["device_type"])

    adapt(torch.autocast, autocast)
    adapt(torch.amp.GradScaler, lambda a: a.update(device=devices.on_cpu(a["device"])))
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, devices.placing(getattr(torch.amp, name), name="device_type"))
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def dtype_now(device_type: str = "cuda") -> Any:
        return dtype(devices.on_cpu(device_type) if enabled("cpu") else device_type)

    asked = {
        "is_autocast_enabled": lambda device_type="cuda": enabled(devices.on_cpu(device_type)),
        "get_autocast_dtype": dtype_now,
        "get_autocast_gpu_dtype": dtype_now,
    }
    for name, function in asked.items():
        private.script_like(function, getattr(torch, name))
    answer(torch, asked)


def _uncaptured(given: dict[str, Any]) -> None:
    if given["defaults"].get("capturable"):
        given["defaults"]["capturable"] = False


def _first_fsdp(fsdp: Any) -> None:
    on_cpu = {"device_id": torch.device("cpu"), "cpu_offload": None}
    adapt(fsdp.FullyShardedDataParallel, lambda given: given.update(on_cpu))
    private.fit_fsdp_to_cpus()


def _sharded_scaler(devices: Devices, module: Any) -> None:
    adapt(module.ShardedGradScaler, lambda a: a.update(device=devices.on_cpu(a["device"])))


def _with_math(choose: Any) -> Any:
    @wraps(choose)
    def sdpa_kernel(backends: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = backends if isinstance(backends, list) else [backends]
        return choose([*chosen, attention.SDPBackend.MATH], *args, **kwargs)

    return sdpa_kernel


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
