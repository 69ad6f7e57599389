"""Transforms of graphs with named arguments."""

from replicasim.addons.transforms.autodiff import autodiff, autodiff_with_accumulation
from replicasim.addons.transforms.available_memory_proportion import (
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from replicasim.addons.transforms.batch_serialisation import (
    RemoteHandle,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
)
from replicasim.addons.transforms.pipelining import pipelined_execution
from replicasim.addons.transforms.recomputation import recompute_graph
from replicasim.addons.transforms.use_fc_pass import disable_fc_pass, enable_fc_pass

__all__ = [
    "RemoteHandle",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "disable_fc_pass",
    "enable_fc_pass",
    "pipelined_execution",
    "recompute_graph",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
]
