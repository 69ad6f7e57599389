"""A whole model on the host: the names and shapes of its weights, and their values."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replicasim._support.arrays import Array, Shape, from_torch
from replicasim.models._config import Config
from replicasim.models._errors import ModelError, check_counts

TOKENS, OUTPUT = "embedding.tokens", "head.tokens"
MOMENTS = ("first_moment", "second_moment")


class Weight(NamedTuple):
    shape: Shape
    # The axis that runs over attention's heads, the MLP's features or the vocabulary.
    wide_axis: int | None = None
    # Whether the first axis runs over the experts.
    of_experts: bool = False


def weights_of_part(config: Config, part: str) -> dict[str, Weight]:
    """The weights that the embedding, the head or a layer reads, by their names inside it.

    Matrices are (inputs, outputs), and the two tables of tokens have a row for each token.
    """
    hidden, is_gpt = config.hidden, config.family == "gpt"
    tokens = {"tokens": Weight((config.vocab, hidden), 0)}

    def norm(name: str) -> dict[str, Weight]:
        return {f"{name}.{kind}": Weight((hidden,)) for kind in ("weight", "bias")[: 1 + is_gpt]}

    def linear(name: str, width: int, widens: bool, experts: int = 0) -> dict[str, Weight]:
        shape, axis = ((hidden, width), 1) if widens else ((width, hidden), 0)
        matrix = Weight((experts, *shape), axis + 1, True) if experts else Weight(shape, axis)
        bias = Weight(shape[1:], 0 if widens else None)
        return {f"{name}.weight": matrix} | ({f"{name}.bias": bias} if is_gpt else {})

    if part == "embedding":
        return tokens | ({"positions": Weight((config.positions, hidden))} if is_gpt else {})
    if part == "head":
        return norm("norm") | tokens
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    return {
        **norm("attention_norm"),
        **linear("query", queries, True),
        **linear("key", keys, True),
        **linear("value", keys, True),
        **linear("output", queries, False),
        **norm("mlp_norm"),
        **({"router.weight": Weight((hidden, config.experts))} if config.experts else {}),
        **({} if is_gpt else linear("gate", config.ffn, True, config.experts)),
        **linear("up", config.ffn, True, config.experts),
        **linear("down", config.ffn, False, config.experts),
    }


def weight_shapes(config: Config) -> dict[str, Shape]:
    parts = ["embedding", *(f"layers.{layer}" for layer in range(config.layers)), "head"]
    shapes = {
        f"{part}.{name}": weight.shape
        for part in parts
        for name, weight in weights_of_part(config, part).items()
    }
    if config.tied:
        del shapes[OUTPUT]
    return shapes


def moment_shapes(config: Config) -> dict[str, Shape]:
    shapes = weight_shapes(config)
    return {f"{name}.{moment}": shape for name, shape in shapes.items() for moment in MOMENTS}


def check_shapes(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    for name, shape in expected.items():
        if found.get(name) != shape:
            raise ModelError(f"it has no {name} of shape {shape}, which the config calls for.")
    if surplus := found.keys() - expected.keys():
        raise ModelError(f"it has {min(surplus)}, for which the config has no place.")


class LazyArrays(Mapping[str, Array]):
    """Arrays that are made each time they are asked for, so that inspecting a model makes none."""

    def __init__(self, names: Collection[str], make: Callable[[str], Array]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True, eq=False)
class Model:
    """A config, whole weights by name, and the state of training. No plan has a part in it."""

    config: Config
    weights: Mapping[str, Array] = field(repr=False)
    # AdamW's state, as `<weight>.first_moment` and `<weight>.second_moment`. Empty means zeros.
    moments: Mapping[str, Array] = field(default_factory=dict, repr=False)
    steps: int = 0

    def __post_init__(self) -> None:
        check_counts(ModelError, 0, steps=self.steps)
        for name, shapes in ("weights", weight_shapes), ("moments", moment_shapes):
            arrays = getattr(self, name)
            if not isinstance(arrays, LazyArrays) and (arrays or name == "weights"):
                object.__setattr__(self, name, {k: from_torch(v) for k, v in arrays.items()})
                try:
                    check_shapes({k: np.shape(v) for k, v in arrays.items()}, shapes(self.config))
                except ModelError as cause:
                    raise ModelError(f"The model cannot be made: {cause}") from None

    @classmethod
    def random(cls, config: Config, seed: int = 0, std: float = 0.02) -> Model:
        """A model whose weights are drawn when they are needed: around 1 for norms, else 0."""
        shapes = weight_shapes(config)

        def draw(name: str) -> Array:
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            noise = generator.standard_normal(shapes[name], np.float32)
            return noise * np.float32(std) + np.float32(name.endswith("norm.weight"))

        return cls(config, LazyArrays(shapes, draw))
