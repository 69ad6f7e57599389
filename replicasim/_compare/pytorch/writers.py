"""Which captured tensors the memory behind a script's tensor last came from."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from replicasim._compare.capture import Captured
from replicasim._compare.pytorch.shadows import extent


class Writers:
    def __init__(self) -> None:
        # For each storage: ranges of bytes, each with its writers. A bucket of gradients has many.
        self._ranges = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> list[Captured]:
        if not (ranges := self._ranges.get(tensor.untyped_storage())):
            return []
        start, stop = extent(tensor)
        overlapping = (own for (a, b), own in ranges.items() if max(a, start) < min(b, stop))
        return list(dict.fromkeys(writer for own in overlapping for writer in own))

    def set(self, tensor: Tensor, writers: Sequence[Captured]) -> None:
        storage, (start, stop) = tensor.untyped_storage(), extent(tensor)
        if not writers and storage not in self._ranges:
            return
        ranges = self._ranges.setdefault(storage, {})
        if stop - start > tensor.nbytes:
            # It has gaps, whose elements keep their writers.
            ranges[start, stop] = list(dict.fromkeys([*writers, *ranges.get((start, stop), ())]))
            return
        for a, b in [(a, b) for a, b in ranges if max(a, start) < min(b, stop)]:
            earlier = ranges.pop((a, b))
            for rest in (rest for rest in ((a, start), (stop, b)) if rest[0] < rest[1]):
                ranges[rest] = [*ranges.get(rest, ()), *earlier]
        ranges[start, stop] = list(writers)
