"""The module paths that exist only because PopXL has them, such as `replicasim.tensor`."""

import sys

from replicasim import ops
from replicasim._ir import float8 as fp8_utils
from replicasim._ir import host_data as utils
from replicasim._ir import module
from replicasim.compat._paths import (
    context,
    graph,
    ir,
    random_seed,
    remote_buffer,
    replica_grouping,
    streams,
    tensor,
    testing,
)
from replicasim.ops._control import call, conditional
from replicasim.ops._nn import conv, negative_log_likelihood

__all__ = [
    "context",
    "fp8_utils",
    "graph",
    "ir",
    "module",
    "random_seed",
    "remote_buffer",
    "replica_grouping",
    "streams",
    "tensor",
    "testing",
    "utils",
]

PATHS = {f"replicasim.{name}": globals()[name] for name in __all__} | {
    "replicasim.ops.call": call,
    "replicasim.ops.conditional": conditional,
    "replicasim.ops.conv": conv,
    "replicasim.ops.negative_log_likelihood": negative_log_likelihood,
}
# An import that finds its module here binds nothing on the parent, so a function that shares its
# module's name, such as `ops.call`, stays a function.
sys.modules.update(PATHS)
vars(ops)["negative_log_likelihood"] = negative_log_likelihood
