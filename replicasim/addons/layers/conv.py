"""The two-dimensional convolution layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replicasim import ReplicaGrouping, Tensor, dtypes, ops
from replicasim.addons.layers._parameters import add_filled, add_random, from_layer, with_bias
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.utils import WeightsDict

__all__ = ["Conv2D"]


class Conv2D(Module):
    """`ops.conv` and a bias. `kernel_size` is an int or a pair; `paddings` may be a `pad_type`."""

    def __init__(
        self,
        out_channels: int,
        kernel_size: int | Sequence[int],
        strides: Sequence[int] = (1, 1),
        paddings: Sequence[int] | ops.PadType = (0, 0, 0, 0),
        dilations: Sequence[int] = (1, 1),
        groups: int = 1,
        bias: bool = True,
        available_memory_proportions: Sequence[float] | None = None,
        partials_types: Sequence[str] | None = None,
        enable_conv_dithering: Sequence[int] | None = None,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.out_channels, self.kernel_size = out_channels, kernel_size
        self.strides, self.paddings, self.dilations = strides, paddings, dilations
        self.groups, self.bias, self.replica_grouping = groups, bias, replica_grouping
        self.available_memory_proportions = available_memory_proportions
        self.partials_types, self.enable_conv_dithering = partials_types, enable_conv_dithering

    def build(self, x: Tensor) -> Tensor:
        """The layer's result for `x`, of shape `(N, C, H, W)`."""
        if x.rank != 4 or x.shape[1] % self.groups:
            raise ValueError(
                f"Conv2D needs (N, C, H, W), with {self.groups} dividing C, not {x.shape}."
            )
        kernel = np.broadcast_to(self.kernel_size, 2).tolist()
        shape = self.out_channels, x.shape[1] // self.groups, *kernel
        self.weight = add_random(self, "weight", shape, x.dtype, self.replica_grouping)
        padding: dict[str, Any] = {
            "pad_type" if isinstance(self.paddings, str) else "padding": self.paddings
        }
        y = ops.conv(
            x, self.weight, self.strides, dilation=self.dilations, groups=self.groups, **padding
        )
        if not self.bias:
            return y
        channels = 1, self.out_channels, 1, 1
        return y + add_filled(self, "bias", 0, channels, x.dtype, self.replica_grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: dtypes.dtype = dtypes.float32
    ) -> WeightsDict:
        """The variables' values from a `torch.nn.Conv2d`."""
        weight = from_layer(nn_layer.weight, dtype)
        return with_bias({variables.weight: weight}, variables, nn_layer, dtype)
