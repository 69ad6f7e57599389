"""PopXL's `popxl.streams`."""

from replicasim._ir.streams import (
    DeviceToHostStream,
    HostToDeviceStream,
    Stream,
    d2h_stream,
    h2d_stream,
)

__all__ = ["DeviceToHostStream", "HostToDeviceStream", "Stream", "d2h_stream", "h2d_stream"]
