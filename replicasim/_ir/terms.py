"""The terms in which an op says how it is linear."""

from collections.abc import Sequence
from typing import NamedTuple

from replicasim._ir.spec import TensorSpec

# For each input of an op, the one number that fills it, where that is known before a run.
Numbers = Sequence[float | None]


class Term(NamedTuple):
    """One of the terms that add up to an op's result. Its parts are positions among the inputs."""

    # It is linear in each of these, while the others stay as they are.
    factors: tuple[int, ...]
    # It is divided by these, or by a power of them.
    divisors: tuple[int, ...] = ()
    scale: float = 1.0


def linear_in(*inputs: int) -> list[Term]:
    """The terms of an op that adds up a linear function of each of these inputs."""
    return [Term((index,)) for index in inputs]


def linear_in_first(op: object, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
    """The `terms` method of an op that is linear in its first input alone."""
    return linear_in(0)


PRODUCT = (Term((0, 1)),)
