"""What a front end captures of one run, and all that the judge knows of it.

A run is computed three times from the same inputs: in float64, in float64 with the inputs `nudged`,
and in the program's own dtypes. The first says what the mathematics gives, the second how far
rounding can move that, and the third how much precision the program loses.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from replicasim._ir.grouping import Grouping
from replicasim._runtime.launch import limits
from replicasim._support.arrays import Array
from replicasim._support.source import Source
from replicasim._support.words import byte_size

# A float64 array for each replica that has the tensor. Their shapes may differ.
Values = dict[int, Array]

FLOAT32_ROUNDOFF = 2.0**-24


class NotComparable(Exception):
    """Why there can be no verdict."""


class Kind(Enum):
    # As it is after a step, or at the start in step 0.
    VARIABLE = "variable"
    # Data from the host: a slice of a stream, or a value that the script wrote to a variable.
    INPUT = "input"
    CONSTANT = "constant"
    OUTPUT = "output"
    INTERMEDIATE = "intermediate"


class Site(NamedTuple):
    """Where a tensor is made."""

    source: Source
    op: str
    backward: bool = False
    # The calls that led there, innermost first, each with a number that tells a line's calls apart.
    stack: tuple[tuple[Source, int], ...] = ()

    @property
    def line(self) -> tuple[Source, str, bool]:
        return self.source, self.op, self.backward


@dataclass(eq=False, slots=True)
class Captured:
    """One result of one execution of an op, on the replicas of one role."""

    kind: Kind
    name: str
    site: Site
    step: int
    # Empty if it was not kept, for instance because of its size.
    values: Values
    # What it was computed from. For a collective, that includes what other roles sent.
    parents: list[Captured] = field(default_factory=list)
    dtype: str = "float32"
    # The largest relative error of one rounding to that dtype; 0 for integers.
    roundoff: float = FLOAT32_ROUNDOFF
    # Root mean squares: of the finite values, and of their distances from the other two runs.
    size: float = 0.0
    noise: float = 0.0
    error: float = 0.0
    # The values of the other two runs. Only variables and outputs need them.
    nudged: Values = field(default_factory=dict)
    native: Values = field(default_factory=dict)
    # The op's attributes: equal in two runs if it is the same function.
    settings: Hashable = None
    # The grouping, if the op is a collective.
    over: Grouping | None = None
    # If the op draws random numbers: what they depend on, on each replica.
    seeds: dict[int, bytes] | None = None
    is_dropout: bool = False

    @property
    def elements(self) -> int:
        """On its first replica, or 0 if its values were not kept."""
        return next((array.size for array in self.values.values()), 0)


@dataclass(eq=False)
class Variable:
    """A weight, or other state. Sharded ones are whole where the front end knows their layout."""

    # Its value at the start and after each step.
    states: list[Captured]
    # For each replica that has it, a number that is the same where it should be equal.
    pieces: dict[int, int]
    # It is known to gather each replica's own terms, and so need not be equal anywhere.
    accumulates: bool = False
    # A collective reduces it, though perhaps in none of the steps that were captured.
    is_exchanged: bool = False
    is_seed: bool = False

    @property
    def name(self) -> str:
        return self.states[0].name


@dataclass(eq=False)
class Capture:
    replicas: int
    steps: int
    # Every tensor, the variables' states included, each after its parents.
    tensors: list[Captured]
    variables: list[Variable]
    # Those over which the program communicates or shares out its variables.
    groupings: Sequence[Grouping] = ()
    # By step and name, all that the host offered as input, whether or not the program read it.
    offered: dict[tuple[int, str], list[Array]] = field(default_factory=dict)
    # What the script printed, which shows what it takes an output to mean.
    printed: str = ""
    notes: list[str] = field(default_factory=list)


def nudged(array: Array, roundoff: float = FLOAT32_ROUNDOFF) -> Array:
    """Floats in float64, each moved by up to one rounding.

    The move depends only on the value, so that copies stay equal and ties stay ties. Whole numbers
    and short fractions stay as they are: they are exact, and may be masks or indices.
    """
    values = array.astype(np.float64)
    with np.errstate(all="ignore"):
        mantissas = np.frexp(values)[0]
        is_exact = (values == np.rint(values)) | (mantissas * 16 == np.rint(mantissas * 16))
        moves = np.sin(values.view(np.uint64) % np.uint64(1_000_003))
        return np.where(is_exact, values, values * (1 + roundoff * moves))


def measures(runs: Sequence[Array], lengths: Array) -> list[list[float]]:
    """The size, noise and error of each of the tensors that lie end to end in three runs."""
    exact, nudged, native = runs
    finite, starts = np.isfinite(exact), np.cumsum(lengths) - lengths
    means = []
    with np.errstate(all="ignore"):
        for values in (exact, nudged - exact, native - exact):
            squares = np.append(np.where(finite, values * values, 0), 0)
            means.append(np.add.reduceat(squares, starts) * (lengths > 0) / np.maximum(lengths, 1))
    found: list[list[float]] = np.sqrt(np.fmin(means, np.inf)).T.tolist()
    return found


def in_order(tensors: Sequence[Captured]) -> list[Captured]:
    """These and their ancestors, each after its parents, and otherwise as they are given."""
    ordered: dict[Captured, None] = {}
    seen: set[Captured] = set()
    pending = [(tensor, False) for tensor in reversed(tensors)]
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            ordered[tensor] = None
        elif tensor not in seen:
            seen.add(tensor)
            pending += [(tensor, True), *((p, False) for p in tensor.parents if p not in seen)]
    return list(ordered)


def check_memory(values: int, steps: int) -> None:
    """Refuse variables that have too many values, on all replicas together."""
    # Three runs' values at each step, and the judge's copies of them.
    needed = values * 8 * (steps + 1) * 8
    if needed > (free := limits.free_memory()):
        raise NotComparable(
            f"Comparing these variables takes about {byte_size(needed)}, but this machine has "
            f"{byte_size(free)} free. Compare fewer steps, or a smaller model."
        )
