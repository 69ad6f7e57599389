"""What a GPU would be charged for one of PyTorch's ops."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from replicasim import dtypes
from replicasim._ir.logical_work import KernelKind, LogicalWork, Product, matrix_product

# Each with the position of its left factor among its tensors.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "_addmm_activation"), 1),
}
_LOOK_UPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_FLOAT8 = {"e4": dtypes.float8_143, "e5": dtypes.float8_152}


@cache
def dtype_of(torch_dtype: Any) -> dtypes.dtype:
    """Ours, or else one of the same size."""
    name = str(torch_dtype).removeprefix("torch.")
    if name.startswith("float8_"):
        return _FLOAT8.get(name[7:9], dtypes.uint8)
    found: dtypes.dtype = getattr(dtypes, name, None) or getattr(
        dtypes, f"uint{8 * torch_dtype.itemsize}"
    )
    return found


def work_of(
    name: str, given: dict[str, Any], reads: Sequence[Tensor], writes: Sequence[Tensor]
) -> LogicalWork:
    """For an op that is not pointwise. By default, it passes once over its operands."""
    if name in _PRODUCTS:
        left, right = reads[_PRODUCTS[name] :][:2]
        *batch, rows, inner = left.shape
        product = Product(math.prod(batch), rows, inner, right.shape[-1])
        return matrix_product(product, dtype_of(left.dtype))
    if name.startswith("_scaled_dot_product") and "query" in given:
        return _attention(given, is_backward=name.endswith("backward"))
    if name in ("convolution", "convolution_backward"):
        return _convolution(given, given.get("grad_output", writes[0]))
    if name in _LOOK_UPS:
        indices = sum(x.nbytes for x in reads[1:])
        return LogicalWork(KernelKind.OPAQUE, nbytes=2 * writes[0].nbytes + indices)
    return LogicalWork(KernelKind.REDUCTION)


def _attention(given: dict[str, Any], is_backward: bool) -> LogicalWork:
    """As one fused kernel, which skips the scores that a causal mask hides."""
    query, value = given["query"], given["value"]
    (queries, width), (keys, value_width) = query.shape[-2:], value.shape[-2:]
    growing = min(queries, keys) if given.get("is_causal") else 0
    seen = (growing * (growing + 1) / 2 + (queries - growing) * keys) / queries
    heads = math.prod(query.shape[:-2])
    # The backward kernel computes the scores again.
    widths = 3 * width + 2 * value_width if is_backward else width + value_width
    product = Product(heads, queries, math.ceil(seen), value_width)
    flops = 2 * heads * queries * seen * widths
    return LogicalWork(KernelKind.ATTENTION, flops, dtype_of(query.dtype), product)


def _convolution(given: dict[str, Any], result: Tensor) -> LogicalWork:
    """As products of unfolded windows, one for the result or for each gradient."""
    weight, groups = given["weight"], given["groups"]
    positions = (given["input"] if given["transposed"] else result).numel() // len(weight)
    count = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    product = Product(count * groups, positions, math.prod(weight.shape[1:]), len(weight) // groups)
    return matrix_product(product, dtype_of(weight.dtype))
