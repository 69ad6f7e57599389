"""How a variable starts and how each step changes it, and how well two of them fit.

Changes are compared, not values, so that a small learning rate hides nothing.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Captured, Values, Variable
from replicasim._compare.comparison import Result
from replicasim._compare.judge.layouts import Layout
from replicasim._compare.judge.numbers import close, finite, joined, rms, size_of, tolerance
from replicasim._compare.judge.wording import How
from replicasim._support.arrays import Array

# A tolerance that is over this part of a tensor would let real mistakes through.
_LOOSEST = 0.1
# Below this size, a tensor that rounding decides is taken to be zero, as a key's bias gradient is.
NEGLIGIBLE = 1e-8


class Outcome(NamedTuple):
    result: Result
    # If it differs: the tensors that do, in the first step that they do, and how.
    tensors: Sequence[Captured] = ()
    how: How | None = None


class Fit:
    """What some replicas hold, beside what they should under one layout. Rows are steps."""

    def __init__(self, layout: str, found: Values, expected: Values, noise: Array) -> None:
        self.layout, self.found, self.expected, self.noise = layout, found, expected, noise
        have, want = side_by_side(found.values()), side_by_side(expected.values())
        self.sizes = np.array([size_of(row) for row in want])
        self.errors = np.array([rms(row) for row in have - want])
        self.tolerances = np.array(list(map(tolerance, self.sizes, noise)))
        # The first row that is out of tolerance, or the number of rows.
        self.holds_for = int(np.append(self.errors <= self.tolerances, False).argmin())
        self.holds = self.holds_for == len(noise)

    @staticmethod
    def under(
        layout: Layout, whole: Array, parts: Values, pieces: Iterable[int], noise: Array
    ) -> "Fit":
        found, expected = {}, {}
        for (replica, part), piece in zip(parts.items(), pieces, strict=True):
            expected[replica], real = layout.gather(whole, piece)
            found[replica] = part.reshape(len(part), -1)[:, real]
        return Fit(layout.description, found, expected, noise)

    @property
    def rank(self) -> tuple[int, float]:
        """Higher for a better fit."""
        return self.holds_for, 0 if self.holds else -self.errors[self.holds_for]

    def row(self, step: int) -> tuple[Values, Values, float]:
        found, expected = ({r: a[step] for r, a in v.items()} for v in (self.found, self.expected))
        return found, expected, self.noise[step]

    def relative(self, step: int) -> tuple[float, float]:
        """The error and the tolerance, as parts of the size."""
        size = max(self.sizes[step], self.tolerances[step])
        return float(self.errors[step] / size), float(self.tolerances[step] / size)

    def is_loose(self, step: int) -> bool:
        return bool(self.tolerances[step] > _LOOSEST * self.sizes[step] > _LOOSEST * NEGLIGIBLE)


class History:
    """On each replica, a variable's first value and then its changes, along a new first axis."""

    def __init__(self, variable: Variable) -> None:
        self.variable, self.name, self.states = variable, variable.name, variable.states
        self.parts = _changes(state.values for state in self.states)

    @cached_property
    def noise(self) -> Array:
        nudged = _changes(state.nudged for state in self.states)
        moves = side_by_side(nudged[r] - part for r, part in self.parts.items())
        # A change is no finer than the float64 values that it lies between.
        return np.array(
            [rms(row) + 1e-15 * s.size for row, s in zip(moves, self.states, strict=True)]
        )

    @cached_property
    def changes(self) -> bool:
        return any(part[1:].any() for part in self.parts.values())

    @cached_property
    def pieces(self) -> list[int]:
        """Each replica's piece, counted from 0."""
        numbers = sorted(set(self.variable.pieces.values()))
        return [numbers.index(self.variable.pieces[replica]) for replica in self.parts]

    @cached_property
    def distinct(self) -> list[Array]:
        """The parts that are not copies of earlier ones."""
        kept: list[Array] = []
        for part in self.parts.values():
            if not any(
                all(map(close, part, other, self.noise))
                for other in kept
                if other.shape == part.shape
            ):
                kept.append(part)
        return kept

    @cached_property
    def starts_distinct(self) -> bool:
        """Whether its first values are enough to tell its elements apart."""
        start = joined(part[0] for part in self.distinct)
        return len(np.unique(start)) > min(start.size / 2, 64)

    @property
    def native(self) -> Values:
        return _changes(state.native for state in self.states)


def _changes(states: Iterable[Values]) -> Values:
    listed = list(states)
    stacked = {replica: finite(np.stack([s[replica] for s in listed])) for replica in listed[0]}
    return {r: np.concatenate([a[:1], np.diff(a, axis=0)]) for r, a in stacked.items()}


def side_by_side(parts: Iterable[Array]) -> Array:
    """Parts with a first axis of time, as a column for each element."""
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
