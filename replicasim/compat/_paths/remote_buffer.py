"""PopXL's `popxl.remote_buffer`."""

from replicasim._ir.remote_buffer import RemoteBuffer, remote_buffer

__all__ = ["RemoteBuffer", "remote_buffer"]
