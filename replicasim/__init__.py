"""Run PopXL programs on CPUs, with an MPI rank for each replica."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "replicasim runs on Linux and macOS. On Windows, install it inside WSL: "
        "https://learn.microsoft.com/windows/wsl/install"
    )

from replicasim import compat, dtypes, errors, ops, session, transforms
from replicasim._analysis.findings.finding import Finding
from replicasim._compare.api import compare
from replicasim._compare.comparison import Comparison
from replicasim._ir.locations import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)
from replicasim._ir.module import Module
from replicasim._ir.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from replicasim._program.options import Options
from replicasim._reports.compilation import Compilation, check, compile
from replicasim._reports.tile_mapping import tile_mapping
from replicasim._support.script_context import available_replicas
from replicasim._tiles import Target, TileMapping
from replicasim.compat._paths import (
    context,
    fp8_utils,
    graph,
    ir,
    module,
    random_seed,
    replica_grouping,
    streams,
    tensor,
    testing,
    utils,
)
from replicasim.compat._paths.context import (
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
from replicasim.compat._paths.graph import Graph
from replicasim.compat._paths.ir import Ir
from replicasim.compat._paths.random_seed import create_seeds
from replicasim.compat._paths.remote_buffer import RemoteBuffer, remote_buffer
from replicasim.compat._paths.replica_grouping import ReplicaGrouping
from replicasim.compat._paths.streams import (
    DeviceToHostStream,
    HostToDeviceStream,
    d2h_stream,
    h2d_stream,
)
from replicasim.compat._paths.tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    variable,
)
from replicasim.dtypes import (
    bfloat16,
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
from replicasim.session import Session

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Compilation",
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
    "bfloat16",
    "bool",
    "check",
    "compare",
    "compat",
    "compile",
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
