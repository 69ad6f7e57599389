"""Where in the reference to look for a tensor's counterpart."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.judge.counterparts import Counterpart
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.numbers import joined
from replicasim._support.arrays import Array

# How many of the places that hold one value are tried.
_MOST_HOLDERS = 8


class Places:
    def __init__(self, theirs: Graph) -> None:
        self._theirs = theirs
        self._counterparts: dict[Hashable, Counterpart] = {}
        # For each step: all its values in order, which line each is from, and those lines.
        self._indices: dict[int, tuple[Array, Array, list[Counterpart]]] = {}

    def same(self, tensor: Captured) -> list[Counterpart]:
        """From the same call stack, and from the same line."""
        return self._at([(tensor.step, tensor.site), (tensor.step, tensor.site.line)])

    def reading(self, operands: Sequence[Counterpart], tensor: Captured) -> list[Counterpart]:
        """For a line that the reference does not run: where it gives these to the same op."""
        readers = (child for c in operands for t in c.tensors for child in self._theirs.children[t])
        alike = (r for r in readers if r.site.op == tensor.site.op and r.step == tensor.step)
        return self._at(dict.fromkeys((r.step, r.site) for r in alike))[:2]

    def variables(self, step: int) -> Counterpart | None:
        """As they are when the step starts."""
        variables = self._theirs.capture.variables
        if variables and (step, Kind.VARIABLE) not in self._counterparts:
            states = [variable.states[step - 1] for variable in variables]
            self._counterparts[step, Kind.VARIABLE] = Counterpart(self._theirs, states)
        return self._counterparts.get((step, Kind.VARIABLE))

    def holding(self, tensor: Captured, values: Array) -> list[Counterpart]:
        """The lines that make any of these values in the tensor's step."""
        if (step := tensor.step) not in self._indices:
            tensors = self._theirs.capture.tensors
            lines = self._at(sorted({(step, t.site.line) for t in tensors if t.step == step}))
            flat = [joined(counterpart.own) for counterpart in lines]
            order = np.argsort(every := joined(flat))
            owners = np.repeat(np.arange(len(flat), dtype=np.int32), [a.size for a in flat])
            self._indices[step] = every[order], owners[order], lines
        every, owners, lines = self._indices[step]
        starts, ends = (every.searchsorted(values + side * 1e-6 * abs(values)) for side in (-1, 1))
        found = (owners[a:b][:_MOST_HOLDERS].tolist() for a, b in zip(starts, ends, strict=True))
        holders = (lines[owner] for owner in dict.fromkeys(o for own in found for o in own))
        # Almost any one number lies in some large tensor.
        return [line for line in holders if tensor.elements > 1 or line.own[0].size == 1]

    def _at(self, keys: Iterable[tuple[int, Hashable]]) -> list[Counterpart]:
        present = [key for key in keys if key in self._theirs.at]
        for key in present:
            if key not in self._counterparts:
                self._counterparts[key] = Counterpart(self._theirs, self._theirs.at[key])
        return [self._counterparts[key] for key in present]
