"""Layers with their variables. Give one a grouping with a group for each shard to shard it."""

from replicasim.addons.layers.conv import Conv2D
from replicasim.addons.layers.embedding import Embedding
from replicasim.addons.layers.group_norm import GroupNorm
from replicasim.addons.layers.layer_norm import LayerNorm
from replicasim.addons.layers.linear import Linear

__all__ = ["Conv2D", "Embedding", "GroupNorm", "LayerNorm", "Linear"]
