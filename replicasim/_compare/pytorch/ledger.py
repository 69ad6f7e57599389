"""Adding a rank's tensors to its trace."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from replicasim._compare.capture import Captured, Kind, Site, measures
from replicasim._compare.pytorch.shadows import Shadows, roundoff_of
from replicasim._compare.pytorch.trace import Trace
from replicasim._compare.pytorch.writers import Writers

# How many values of intermediate tensors all ranks together keep.
KEPT_VALUES = 2**26


class Ledger:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.trace, self.shadows, self.writers = Trace(), Shadows(), Writers()
        # It is 0 during the script's set-up.
        self.step = 0
        self._room, self._largest = KEPT_VALUES // size, KEPT_VALUES

    def add(
        self, kind: Kind, site: Site, tensor: Tensor, parents: Sequence[Captured] = ()
    ) -> Captured:
        """The tensor as it is now."""
        # A later stage of a pipeline receives its first input before its first step begins.
        captured = Captured(kind, site.op, site, max(self.step, 1), {}, list(parents))
        captured.dtype = str(tensor.dtype).removeprefix("torch.")
        captured.roundoff = roundoff_of(tensor)
        self.trace.tensors.append(captured)
        if kind is Kind.INTERMEDIATE and not 0 < tensor.numel() <= self._largest:
            return captured
        exact, nudged, native = runs = self.shadows.arrays(tensor)
        captured.values[self.rank] = exact
        (found,) = measures([run.ravel() for run in runs], np.array([exact.size]))
        captured.size, captured.noise, captured.error = found
        if kind is Kind.VARIABLE:
            captured.nudged[self.rank], captured.native[self.rank] = nudged, native
        elif kind is Kind.INTERMEDIATE:
            self._room -= exact.size
            self._make_room()
        return captured

    def _make_room(self) -> None:
        while self._room < 0:
            self._largest //= 2
            for tensor in self.trace.tensors:
                if tensor.kind is Kind.INTERMEDIATE and tensor.elements > self._largest:
                    self._room += tensor.values.pop(self.rank).size
            self.trace.notes["To save memory, the largest intermediate tensors were left out."] = (
                None
            )
