"""Index tensors, whose values may be out of range."""

import numpy as np

from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array
from replicasim.errors import ProgramError


def require_integers(what: str, spec: TensorSpec) -> None:
    if not spec.dtype.is_int:
        raise ProgramError(f"the {what} must be integers, not {spec.dtype.name}.")


class BoundIndices:
    """An index array as NumPy wants it: flat, native, and checked against an axis's extent."""

    def __init__(self, replica: Replica, indices: Array, extent: int) -> None:
        self.values = replica.scratch((indices.size,), np.intp)
        self.outside = replica.scratch((indices.size,), np.bool_)
        self._source, self._shaped = indices, self.values.reshape(indices.shape)
        # Unsigned, a negative index is a huge one, so one comparison checks both ends.
        self._unsigned, self._extent = self.values.view(np.uintp), np.array(extent, np.uintp)

    def load(self) -> bool:
        """At run time, fill `values` and `outside`. Returns whether all are in range."""
        self._shaped[...] = self._source
        return not np.count_nonzero(np.greater_equal(self._unsigned, self._extent, self.outside))
