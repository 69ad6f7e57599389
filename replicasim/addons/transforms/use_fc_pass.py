"""Poplar's layouts for fully connected layers, which have no counterpart here."""

from replicasim._ir.ir import Ir

__all__ = ["disable_fc_pass", "enable_fc_pass"]


def enable_fc_pass(ir: Ir) -> None:
    """Does nothing. On IPUs it plans a layer's three matrix multiplications together."""


def disable_fc_pass(ir: Ir) -> None:
    """Does nothing, like `enable_fc_pass`."""
