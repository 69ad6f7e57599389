"""Losses, collectives and fused ops that the applications use."""

import importlib
import sys

from replicasim.addons.ops.cross_entropy import cross_entropy, cross_entropy_with_grad
from replicasim.addons.ops.fp8_amax_scale import fp8_amax_scale
from replicasim.addons.ops.streams import host_load, host_store

__all__ = [
    "cross_entropy",
    "cross_entropy_with_grad",
    "fp8_amax_scale",
    "host_load",
    "host_store",
]

# In `popxl_addons` each of these is a package, with an inner module of the same name.
for _name in (
    "cross_entropy_sharded_loss",
    "cross_entropy_sharded_wr_loss",
    "fp8_amax_scale",
    "fp8_mse_scale",
    "grad_reduce_square_add",
    "group_quantize_decompress",
    "layer_norm_distributed",
    "linear_layout",
    "replicated_all_reduce_TP",
    "replicated_strided_collectives",
    "rotary_pos_embed",
    "static_sparse_ops",
):
    sys.modules[f"{__name__}.{_name}.{_name}"] = importlib.import_module(f"{__name__}.{_name}")
