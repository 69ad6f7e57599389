"""Modules, training transforms, layers and fused ops, with the interface of `popxl_addons`."""

from replicasim.addons import array_munging, ops, transforms, utils
from replicasim.addons.array_munging import (
    handle_negative_axis,
    pad_axis,
    repeat,
    repeat_axis,
    repeat_shard,
    shard,
    shard2D,
    split2D,
    squeeze_safe,
    tensor_parallel_input,
    unshard,
    unshard2D,
    unshard_arrays,
)
from replicasim.addons.debugging import print_tensor, print_text
from replicasim.addons.ops import cross_entropy, cross_entropy_with_grad, fp8_amax_scale
from replicasim.addons.performance_utils import (
    evaluate_FLOPs,
    evaluate_ir_FLOPs,
    format_flops_scientific,
    print_FLOPs,
    total_FLOPs,
)
from replicasim.addons.utils import OrderedDict, WeightsDict, timer

# Programs log it. An installed package has no commit.
GIT_COMMIT: str | None = None

__all__ = [
    "GIT_COMMIT",
    "OrderedDict",
    "WeightsDict",
    "array_munging",
    "cross_entropy",
    "cross_entropy_with_grad",
    "evaluate_FLOPs",
    "evaluate_ir_FLOPs",
    "format_flops_scientific",
    "fp8_amax_scale",
    "handle_negative_axis",
    "ops",
    "pad_axis",
    "print_FLOPs",
    "print_tensor",
    "print_text",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "timer",
    "total_FLOPs",
    "transforms",
    "unshard",
    "unshard2D",
    "unshard_arrays",
    "utils",
]
