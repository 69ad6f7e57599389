"""Run PopXL programs on CPUs, with an MPI rank for each replica."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "replicasim runs on Linux and macOS. On Windows, install it inside WSL: "
        "https://learn.microsoft.com/windows/wsl/install"
    )

from replicasim import (
    compat,
    context,
    dtypes,
    errors,
    fp8_utils,
    graph,
    ir,
    module,
    ops,
    random_seed,
    replica_grouping,
    session,
    streams,
    tensor,
    testing,
    transforms,
    utils,
)
from replicasim._checks import Finding, check
from replicasim._compiler.options import Options
from replicasim._ir.locations import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)
from replicasim._ir.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from replicasim._launch import available_replicas
from replicasim._tile_mapping import tile_mapping
from replicasim._tiles import Target, TileMapping
from replicasim.context import (
    gcg,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from replicasim.dtypes import (
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from replicasim.graph import Graph
from replicasim.ir import Ir
from replicasim.module import Module
from replicasim.random_seed import create_seeds
from replicasim.remote_buffer import RemoteBuffer, remote_buffer
from replicasim.replica_grouping import ReplicaGrouping
from replicasim.session import Session
from replicasim.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from replicasim.tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    variable,
)

__version__ = "0.1.0"

__all__ = [
    "DeviceToHostStream",
    "ExecutionContext",
    "Finding",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "Module",
    "Options",
    "RemoteBuffer",
    "ReplicaGrouping",
    "ReplicatedTensorSharding",
    "Session",
    "Target",
    "Tensor",
    "TensorByRef",
    "TensorLocation",
    "TensorSpec",
    "TensorStorage",
    "TileMapping",
    "TileSet",
    "available_replicas",
    "bool",
    "check",
    "compat",
    "complex64",
    "complex128",
    "constant",
    "context",
    "create_seeds",
    "d2h_stream",
    "double",
    "dtype",
    "dtypes",
    "errors",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "fp8_utils",
    "gcg",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "graph",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "half",
    "in_sequence",
    "int8",
    "int16",
    "int32",
    "int64",
    "io_tiles",
    "ipu",
    "ir",
    "module",
    "name_scope",
    "ops",
    "random_seed",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_grouping",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "session",
    "streams",
    "tensor",
    "testing",
    "tile_mapping",
    "transforms",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "utils",
    "variable",
]
