"""PopXL's `popxl.ir`."""

from replicasim._ir.ir import Ir

__all__ = ["Ir"]
