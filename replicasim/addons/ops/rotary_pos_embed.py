"""Rotary position embedding of neighbouring features, as in GPT-J."""

import numpy as np
from numpy.typing import DTypeLike

from replicasim import Tensor, constant, dtypes
from replicasim._support.arrays import Array
from replicasim.ops._nn.rotary import rotate_heads

__all__ = ["rotary_pos_embed", "trig_table_constants", "trig_tables"]


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: DTypeLike = "float32"
) -> tuple[Array, Array]:
    """`(sin, cos)` of the angles `m * base ** (-2j / rotary_dim)`, with a row for each position.

    They are computed in float32 or wider, since float16 cannot count past 2048.
    """
    wide = np.promote_types(np_dtype, np.float32)
    rates = 1 / float(base) ** (np.arange(0, rotary_dim, 2, dtype=wide) / int(rotary_dim))
    angles = np.outer(np.arange(seq_len, dtype=wide), rates)
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: dtypes.dtype = dtypes.float32
) -> tuple[Tensor, Tensor]:
    """The `trig_tables` as constants of the current graph."""
    sin, cos = trig_tables(seq_len, rotary_dim, base, dtype.as_numpy())
    return constant(sin, dtype, "sin"), constant(cos, dtype, "cos")


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """`t`, of shape `(batch, seq, heads, d)`, with its first `rotary_dim` features turned in pairs.

    None and 0 mean all `d`. The tables may have a leading axis for the batch, and get no gradient.
    """
    return rotate_heads(t, sin, cos, rotary_dim, interleaved=True)
