"""PopXL's `popxl.tensor`."""

import importlib.util
from collections.abc import Iterable
from typing import Any

import numpy as np

from replicasim._ir.graph import graph_input, graph_output
from replicasim._ir.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor, TensorByRef
from replicasim._ir.variables import Constant, Variable, constant, variable

__all__ = [
    "Constant",
    "HostScalarTensor",
    "HostTensor",
    "ScalarType",
    "Tensor",
    "TensorByRef",
    "TensorLike",
    "TensorSpec",
    "Variable",
    "constant",
    "graph_input",
    "graph_output",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "variable",
]

ScalarType = int | float | bool
# A torch tensor is an iterable too.
HostTensor = np.ndarray | Iterable[ScalarType]
HostScalarTensor = ScalarType | HostTensor
TensorLike = Tensor | HostScalarTensor


def __getattr__(name: str) -> Any:
    # Made on demand, since importing torch takes seconds.
    if name != "host_tensor_types":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("torch"):
        return np.ndarray, Iterable, importlib.import_module("torch").Tensor
    return np.ndarray, Iterable
