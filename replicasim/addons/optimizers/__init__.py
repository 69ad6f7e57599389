"""Modules that update one variable."""

from replicasim.addons.optimizers.adam import AdamOptimizerStep

__all__ = ["AdamOptimizerStep"]
