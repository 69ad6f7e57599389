"""All of a replica's stream data for one run, in one direction, as one block of bytes."""

from collections.abc import Iterable

from replicasim._program.program import StreamSlot
from replicasim._support.arrays import Array

_ALIGNMENT = 16


class StreamStaging:
    """Where each stream's slices lie in the block. The host and the replicas share the layout."""

    def __init__(self, slots: Iterable[StreamSlot], transfers: int) -> None:
        self._transfers = transfers
        self._starts: dict[StreamSlot, int] = {}
        self.nbytes = 0
        for slot in slots:
            self._starts[slot] = self.nbytes
            self.nbytes -= transfers * slot.spec.nbytes // -_ALIGNMENT * _ALIGNMENT

    def views(self, blocks: Array) -> dict[str, Array]:
        """Each stream's part of a row of blocks, shaped `(transfers, replicas, *shape)`."""
        return {
            slot.name: blocks[:, start : start + self._transfers * slot.spec.nbytes]
            .view(slot.spec.dtype.as_numpy())
            .reshape((len(blocks), self._transfers, *slot.spec.shape), copy=False)
            .swapaxes(0, 1)
            for slot, start in self._starts.items()
        }
