"""Modules, training transforms, layers and fused ops, with the interface of `popxl_addons`."""

from replicasim.addons import array_munging, module, ops, rts, transforms, utils
from replicasim.addons.array_munging import (
    handle_negative_axis,
    pad_axis,
    repeat,
    repeat_axis,
    repeat_shard,
    shard,
    shard2D,
    split2D,
    squeeze_safe,
    tensor_parallel_input,
    unshard,
    unshard2D,
    unshard_arrays,
)
from replicasim.addons.debugging import print_tensor, print_text
from replicasim.addons.graph import BoundGraph, GraphWithNamedArgs
from replicasim.addons.graph_cache import GraphCache, function
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.ops import (
    cross_entropy,
    cross_entropy_with_grad,
    fp8_amax_scale,
    host_load,
    host_store,
)
from replicasim.addons.performance_utils import (
    evaluate_FLOPs,
    evaluate_ir_FLOPs,
    format_flops_scientific,
    print_FLOPs,
    total_FLOPs,
)
from replicasim.addons.remote import (
    create_remote_buffer,
    load_remote_graph,
    named_buffers,
    named_variable_buffers,
    store_remote_graph,
)
from replicasim.addons.route_tensor import is_subgraph, route_tensor_into_graph
from replicasim.addons.seed_variable import seed_variable
from replicasim.addons.streams import InputStreams, OutputStreams
from replicasim.addons.task_session import TaskSession, write_variables_pb
from replicasim.addons.transforms import (
    RemoteHandle,
    autodiff,
    autodiff_with_accumulation,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
    disable_fc_pass,
    enable_fc_pass,
    pipelined_execution,
    recompute_graph,
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from replicasim.addons.utils import OrderedDict, WeightsDict, timer
from replicasim.addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

# Programs log it. An installed package has no commit.
GIT_COMMIT: str | None = None

__all__ = [
    "GIT_COMMIT",
    "BoundGraph",
    "GraphCache",
    "GraphWithNamedArgs",
    "InputStreams",
    "Module",
    "NamedTensors",
    "NamedVariableFactories",
    "OrderedDict",
    "OutputStreams",
    "RemoteHandle",
    "TaskSession",
    "VariableFactory",
    "WeightsDict",
    "add_replica_sharded_variable_input",
    "add_variable_input",
    "array_munging",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "create_remote_buffer",
    "cross_entropy",
    "cross_entropy_with_grad",
    "disable_fc_pass",
    "enable_fc_pass",
    "evaluate_FLOPs",
    "evaluate_ir_FLOPs",
    "format_flops_scientific",
    "fp8_amax_scale",
    "function",
    "handle_negative_axis",
    "host_load",
    "host_store",
    "is_subgraph",
    "load_remote_graph",
    "module",
    "named_buffers",
    "named_variable_buffers",
    "ops",
    "pad_axis",
    "pipelined_execution",
    "print_FLOPs",
    "print_tensor",
    "print_text",
    "recompute_graph",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "route_tensor_into_graph",
    "rts",
    "seed_variable",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "store_remote_graph",
    "tensor_parallel_input",
    "timer",
    "total_FLOPs",
    "transforms",
    "unshard",
    "unshard2D",
    "unshard_arrays",
    "utils",
    "write_variables_pb",
]
