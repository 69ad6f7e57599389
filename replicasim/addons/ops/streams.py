"""Making a stream and using it in one step."""

from typing import Any

from replicasim import dtypes, ops
from replicasim._ir.host_data import to_numpy
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array

__all__ = ["host_load", "host_store"]


def host_load(t: Any, dtype: dtypes.dtype, name: str) -> tuple[Array, HostToDeviceStream, Tensor]:
    """The host data `t` as an array, a new stream of its shape, and a load of that stream."""
    data = to_numpy(t, dtype)
    stream = h2d_stream(data.shape, dtype, f"{name}_stream")
    return data, stream, ops.host_load(stream, name)


def host_store(t: Tensor) -> DeviceToHostStream:
    """Store `t` to a new stream, and return that."""
    stream = d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
