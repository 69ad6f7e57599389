"""Every use of PyTorch's private names. These are what a new release of PyTorch may break."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.jit import _builtins
from torch.utils import _device

_BACKEND = "replicasim"

# What `with torch.device(...)` and `torch.set_default_device` enter.
DeviceContext = _device.DeviceContext
# What scripts call in `torch.cuda.memory` to record their allocations.
MEMORY_HISTORY = ("_record_memory_history", "_dump_snapshot")


class ProcessGroup(dist.ProcessGroup):
    """The methods beside the collectives that PyTorch calls on a group written in Python."""

    def __init__(self, rank: int, size: int, name: str) -> None:
        super().__init__(rank, size)
        self._name, self._description = name, ""

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _device_types = (torch.device("cpu"),)

    def _allgather_base(self, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)


def replace_backends(create: Callable[[str, list[int]], ProcessGroup]) -> None:
    """Have `create` make every process group, from its name and its ranks (none, for all)."""
    dist.Backend.register_backend(
        _BACKEND,
        lambda options, _: create(options.group_id, options.global_ranks_in_group),
        extended_api=True,
        devices=["cpu"],
    )
    original = c10d._new_process_group_helper
    signature = inspect.signature(original)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        ours = {"backend": dist.Backend(_BACKEND), "backend_options": None, "device_id": None}
        group, store = original(**given | ours)
        if store is not None:
            # `get_backend` answers with the name that the script asked for.
            c10d._world.pg_map[group] = given["backend"], store
        return group, store

    c10d._new_process_group_helper = new_group
    # A build without NCCL has no default for it, and warns.
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout


def replace_init(wrap: Callable[[Any], Any]) -> None:
    """Wrap `init_process_group` in each module that has imported it."""
    init = wrap(c10d.init_process_group)
    for module in (dist, c10d, sys.modules["torch.distributed.device_mesh"]):
        vars(module)["init_process_group"] = init


def local_store() -> Any:
    store = dist.HashStore()
    # No other rank can set a key, so waiting for one is in vain.
    store.set_timeout(timedelta(seconds=5))
    return store


def plain(tensor: Any) -> Any:
    """The tensor itself, or what it stands for if it is the result of a functional collective."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def premultiplier(op: Any) -> Any:
    """The factor of a `PREMUL_SUM`."""
    return op.__getstate__()[1]


def wrap_factories(more: Iterable[str], wrap: Callable[[Any], Any]) -> None:
    """Wrap the functions of `torch` that make a tensor on a device, and those named in `more`."""
    # This caches the originals, by which `with torch.device("meta")` recognises its calls.
    names = {function.__name__ for function in _device._device_constructors()}
    for name in {*names, *more} & vars(torch).keys():
        original = getattr(torch, name)
        setattr(torch, name, wrapped := wrap(original))
        script_like(wrapped, original)


def script_like(wrapped: Any, original: Any) -> None:
    """Have TorchScript, which knows functions by identity, take this one for the original."""
    if builtin := _builtins._find_builtin(original):
        _builtins._register_builtin(wrapped, builtin)


def fuse_rms_norm() -> None:
    """Have RMSNorm take the two ops that it takes on a GPU, which keep no float32 copies."""
    from torch._decomp import decomposition_table

    aten = torch.ops.aten
    for op in (aten._fused_rms_norm, aten._fused_rms_norm_backward):
        torch.library.impl(f"aten::{op.__name__}", "CPU", decomposition_table[op.default])
    spelt_out = torch.rms_norm

    def fused(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        # A GPU has no kernel for mixed dtypes either.
        if weight is not None and weight.dtype != input.dtype:
            return spelt_out(input, normalized_shape, weight, eps)
        return aten._fused_rms_norm(input, normalized_shape, weight, eps)[0]

    script_like(fused, spelt_out)
    torch.rms_norm = fused


def fit_fsdp_to_cpus() -> None:
    """The first FSDP warns of weights on the CPU, and refuses to broadcast them."""
    checks = vars(sys.modules["torch.distributed.fsdp._init_utils"])
    for name in ("_warn_cpu_init", "_check_module_states_for_sync_module_states"):
        checks[name] = lambda *_: None
    # It would take the move for a copy, and free the original.
    sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle.to_cpu = nullcontext


def fit_ddp_to_cpus() -> None:
    """Without CUDA, DDP refuses `SyncBatchNorm` and the hooks that compress to bfloat16."""
    ddp = torch.nn.parallel.DistributedDataParallel
    check = ddp._check_comm_hook
    ddp._passing_sync_batchnorm_handle = lambda *_: None
    ddp._check_comm_hook = lambda self, hook: (
        getattr(hook, "__name__", "").startswith("bf16_compress") or check(self, hook)
    )


def fit_flex_attention_to_cpus(module: Any) -> None:
    """Only its compiled form lacks a backward pass on CPUs."""
    module._validate_device = lambda *_: None
    module._WARNINGS_SHOWN.add("flex_attention_performance")


def check_batch_norm_input(layer: Any, x: Any) -> None:
    layer._check_input_dim(x)
    layer._check_non_zero_input_channels(x)


def refuse_cuda(error: Callable[[], Exception]) -> None:
    """Raise this wherever PyTorch would start CUDA."""

    @wraps(torch.cuda._lazy_init)
    def start() -> None:
        raise error()

    torch.cuda._lazy_init = torch.cuda.random._lazy_init = start


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """Gives `run` each op on plain tensors, including those that an op on DTensors comes to."""

    supports_higher_order_operators = True
    # These are spelled with other ops and calls on a group, and some hide what they write.
    _OPENED = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor", "fsdp")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, keys = kwargs or {}, torch._C.DispatchKey
        # DTensor works out shapes by running ops on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if op.namespace in self._OPENED:
            for key in (keys.CPU, keys.CompositeExplicitAutograd):
                if op.has_kernel_for_dispatch_key(key):
                    with self:
                        return op._op_dk(key, *args, **kwargs)
        return self.run(op, args, kwargs)


def without_modes() -> Any:
    """A context in which ops go straight to their kernels."""
    return torch._C._DisableTorchDispatch()


def parameters_of(op: Any) -> list[tuple[str, bool, bool]]:
    """Each parameter's name, whether the op writes it, and whether it is only for a result."""
    listed = op._schema.arguments if hasattr(op, "_schema") else ()
    return [(p.name, bool(p.alias_info and p.alias_info.is_write), p.is_out) for p in listed]


def returns_nothing(op: Any) -> bool:
    return hasattr(op, "_schema") and not op._schema.returns


def local(tensor: Any) -> Any:
    """The plain tensor that holds this rank's elements of a DTensor, or of another wrapper."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def newest_node() -> int:
    """The number of the last node that autograd has made."""
    return int(torch.autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """The number of the node that the backward pass is in, if it is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# The frame under which all of a backward pass runs.
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__
# The attributes under which wrappers keep a module, which are no part of its parameters' names.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
