"""PopXL's `popxl.ops.utils`: checks for the functions that wrap custom ops."""

from replicasim._ir.node import check_in_graph, check_tensor_ipu_and_tile_set

__all__ = ["check_in_graph", "check_tensor_ipu_and_tile_set", "convert_optional_float"]


def convert_optional_float(v: float | None) -> float | None:
    """`v` itself. PopXL wraps it for its C++ bindings."""
    return v
