"""A transformer's sizes and settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from replicasim._support.arrays import Array
from replicasim._support.choices import check_choice
from replicasim.models._errors import ModelError, check_counts, check_positive
from replicasim.models._rows import cells_of, required


class RopeScaling(NamedTuple):
    """Llama 3's slowing of the rotary frequencies, named as in `config.json`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes of a decoder-only transformer. A size that is left at 0 follows from the others.

    `gpt` has LayerNorm, biases, learned positions and a GELU MLP. `llama` has RMSNorm, rotary
    embedding and a SwiGLU MLP, or with `experts` a mixture of them, as in Mixtral.
    """

    family: str
    layers: int
    hidden: int
    heads: int
    vocab: int
    # The longest sequence.
    positions: int = 2048
    kv_heads: int = 0
    head_size: int = 0
    ffn: int = 0
    experts: int = 0
    top_k: int = 2
    # Whether the embedding is also the output matrix. None ties it in the gpt family only.
    tied: bool | None = None
    norm_epsilon: float = 1e-5
    # For gpt: the exact GELU in place of its tanh approximation.
    exact_gelu: bool = False
    rope_base: float = 10000.0
    rope_scaling: RopeScaling | None = None
    # Training drops the results of attention and the MLP, the embeddings, and attention's weights.
    dropout: float = 0.0
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    # Generation stops at any of these.
    end_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_choice("family", self.family, ("gpt", "llama"), ModelError)
        given = ("layers", "hidden", "heads", "vocab", "positions", "top_k")
        check_counts(ModelError, 1, **{name: getattr(self, name) for name in given})
        optional = ("kv_heads", "head_size", "ffn", "experts")
        check_counts(ModelError, 0, **{name: getattr(self, name) for name in optional})
        if not self.head_size and self.hidden % self.heads:
            raise ModelError(f"heads ({self.heads}) does not divide hidden ({self.hidden}).")
        filled = {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": self.head_size or self.hidden // self.heads,
            "ffn": self.ffn or 4 * self.hidden,
            "tied": self.family == "gpt" if self.tied is None else self.tied,
            "rope_scaling": self.rope_scaling and RopeScaling(*self.rope_scaling),
            "end_tokens": tuple(self.end_tokens),
        }
        for name, value in filled.items():
            object.__setattr__(self, name, value)
        self._check_settings()

    def _check_settings(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"kv_heads ({self.kv_heads}) does not divide heads ({self.heads}).")
        if self.family == "llama" and self.head_size % 2:
            raise ModelError(f"Rotary embedding needs an even head_size, not {self.head_size}.")
        if self.experts and self.family != "llama":
            raise ModelError("Only the llama family can have experts.")
        if 0 < self.experts < self.top_k:
            raise ModelError(f"top_k ({self.top_k}) is more than experts ({self.experts}).")
        for name in ("tied", "exact_gelu"):
            check_choice(name, getattr(self, name), (False, True), ModelError)
        for token in self.end_tokens:
            # Some configs have -1 for none.
            check_counts(ModelError, -1, end_tokens=token)
        check_positive(ModelError, rope_base=self.rope_base)
        if s := self.rope_scaling:
            check_positive(ModelError, factor=s.factor, high_freq_factor=s.high_freq_factor)
            check_counts(ModelError, 0, original_max_position_embeddings=s[-1])
            if not s.low_freq_factor < s.high_freq_factor:
                raise ModelError(f"{s} needs the low factor below the high one.")
        limits = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), 1.0)
        for name, limit in (limits | {"norm_epsilon": math.inf}).items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < limit:
                raise ModelError(f"{name} must be at least 0 and below {limit}, not {value!r}.")

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Config:
        """From a table's row, with the columns from `family` to `seq`. Cells may be text."""
        cells, names = cells_of(row), ("family", "layers", "hidden", "heads", "kv_heads", "ffn")
        settings = {name: required(cells, name) for name in (*names, "vocab")}
        return cls(positions=required(cells, "seq"), **settings)

    @property
    def has_dropout(self) -> bool:
        """Whether training draws random numbers."""
        return bool(self.dropout or self.embedding_dropout or self.attention_dropout)


def rotary_frequencies(config: Config) -> Array:
    """The angle by which each pair of a head's features turns from one position to the next."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if config.rope_scaling is None:
        return frequencies
    factor, low, high, positions = config.rope_scaling
    # Pairs that turn often in the original context keep their speed, and the slowest are scaled.
    kept = np.clip((positions * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / factor))
