"""Where the layers' variables get their values: initialisers, and PyTorch's layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replicasim import ReplicaGrouping, Tensor, dtypes
from replicasim._ir.host_data import to_numpy
from replicasim._support.arrays import Array, Shape
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.utils import WeightsDict


def add_random(
    layer: Module, name: str, shape: Shape, dtype: dtypes.dtype, grouping: ReplicaGrouping | None
) -> Tensor:
    """A variable that starts from a truncated normal, drawn from NumPy's global generator."""

    def draw() -> Any:
        # It takes a second to import, and inspecting a program draws nothing.
        from scipy.stats import truncnorm

        return truncnorm.rvs(-2, 2, loc=0, scale=0.02, size=shape)

    return layer.add_variable_input(name, draw, dtype, replica_grouping=grouping, shape=shape)


def add_filled(
    layer: Module,
    name: str,
    value: int,
    shape: Shape,
    dtype: dtypes.dtype,
    grouping: ReplicaGrouping | None,
) -> Tensor:
    def fill() -> Array:
        return np.full(shape, value, dtype.as_numpy())

    return layer.add_variable_input(name, fill, dtype, replica_grouping=grouping, shape=shape)


def from_layer(parameter: Any, dtype: dtypes.dtype) -> Array:
    """A copy, so that training the torch layer does not change it."""
    return to_numpy(parameter, dtype)


def with_bias(
    weights: Mapping[Any, Array], variables: NamedTensors, nn_layer: Any, dtype: dtypes.dtype
) -> WeightsDict:
    """The weights, and the torch layer's bias if the variables have one."""
    mapping = WeightsDict(weights)
    if "bias" in variables:
        if nn_layer.bias is None:
            raise ValueError("The variables have a bias, but the torch layer has none.")
        mapping[variables.bias] = from_layer(nn_layer.bias, dtype).reshape(variables.bias.shape)
    return mapping
