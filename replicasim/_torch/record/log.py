"""A step's events as they happen, and the inputs that they show it to have."""

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from replicasim import dtypes
from replicasim._program.storage import Window
from replicasim._support.source import Source
from replicasim._torch.record.pricing import dtype_of
from replicasim._torch.record.trace import Event, Input, Ref


class Log:
    """What it knows of a storage is kept on the storage, and so lasts just as long."""

    def __init__(self, has_values: bool) -> None:
        self._has_values, self._numbers = has_values, itertools.count()
        self.sizes: dict[int, int] = {}
        self.inputs: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self.start_step([])

    def start_step(self, variables: Iterable[Ref]) -> None:
        self.events: list[Event] = []
        self._counts = Counter[Hashable]()
        # The storages whose contents are accounted for, each with the event from which they are.
        self.known = {ref.storage: -1 for ref in variables}
        self._loaded: set[Ref] = set()

    def ref(self, tensor: Tensor) -> Ref:
        storage = tensor.untyped_storage()
        if (number := vars(storage).get("number")) is None:
            number = vars(storage)["number"] = next(self._numbers)
        # Along an axis that is broadcast there is only one element.
        axes = [
            (n, s) if n > 1 and s else (1, 0)
            for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        self.sizes[number] = max(storage.nbytes(), self.sizes.get(number, 0))
        return Ref(number, Window(shape, strides, tensor.storage_offset()), dtype_of(tensor.dtype))

    def scalar(self) -> Ref:
        self.sizes[number := next(self._numbers)] = 1
        return Ref(number, Window((), ()), dtypes.uint8)

    def read(self, tensors: Iterable[Tensor], reader: str, source: Source) -> tuple[Ref, ...]:
        refs = []
        for tensor in (x for x in tensors if x.numel()):
            refs.append(ref := self.ref(tensor))
            if ref.storage not in self.known and ref not in self._loaded:
                self._loaded.add(ref)
                old = vars(tensor.untyped_storage()).get("old")
                checksum = (old or checksum_of(tensor)) if self._has_values else None
                self.load(ref, reader, source, made_at_of(tensor, source), checksum)
        return tuple(refs)

    def note_old_contents(self, tensor: Tensor) -> None:
        if is_data(tensor) and tensor.numel() and self.ref(tensor).storage not in self.known:
            storage = tensor.untyped_storage()
            if "old" not in vars(storage):
                vars(storage)["old"] = checksum_of(tensor.new_empty(0).set_(storage))

    def written(
        self, tensors: Sequence[Tensor], fresh: Sequence[Any], writer: str, source: Source
    ) -> tuple[Ref, ...]:
        """What a write leaves of an older storage is an input."""
        refs = tuple(map(self.ref, tensors))
        for tensor, ref in zip(tensors, refs, strict=True):
            storage, elements = tensor.untyped_storage(), self.sizes[ref.storage] // ref.itemsize
            old = vars(storage).pop("old", None)
            is_old = ref.storage not in self.known and not any(storage is x for x in fresh)
            if is_old and ref.elements < elements:
                whole = Ref(ref.storage, Window.dense((elements,)), ref.dtype)
                self.load(whole, writer, source, made_at_of(tensor, source), old)
            self.known.setdefault(ref.storage, len(self.events))
        return refs

    def load(
        self,
        ref: Ref,
        user: str,
        used_at: Source,
        made_at: Source,
        checksum: Hashable,
        is_random: bool = False,
    ) -> Ref:
        key = self.noted((used_at, user, ref.window.shape, ref.dtype.name), checksum)
        self.events.append(Event(Input(key, is_random), (), (ref,), made_at))
        return ref

    def noted(self, place: Hashable, checksum: Hashable) -> Hashable:
        """Keep the checksum, under a key that is the same in each step and on each rank."""
        self._counts[place] += 1
        self.inputs[key := (place, self._counts[place])].append(checksum)
        return key

    def apart(self, part: Ref, whole: Ref) -> Ref:
        """FSDP fills its own place in a gather's result. Moved out, it is the same on all ranks."""
        start = self.known[part.storage] if part.storage == whole.storage else -1
        first, end = part.window.offset, part.end
        refs = [r for e in self.events[start:] for r in e.reads + e.writes] if start >= 0 else []
        own = [r for r in refs if r.storage == part.storage]
        if not own or not all(first <= r.window.offset and r.end <= end for r in own):
            return part
        self.sizes[number := next(self._numbers)] = (end - first) * part.itemsize

        def moved(ref: Ref) -> Ref:
            window = Window(ref.window.shape, ref.window.strides, ref.window.offset - first)
            return Ref(number, window, ref.dtype) if ref.storage == part.storage else ref

        self.events[start:] = [
            e._replace(reads=tuple(map(moved, e.reads)), writes=tuple(map(moved, e.writes)))
            for e in self.events[start:]
        ]
        return moved(part)


def is_data(tensor: Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_meta)


def made_at_of(tensor: Tensor, otherwise: Source) -> Source:
    source: Source = vars(tensor.untyped_storage()).get("made_at", otherwise)
    return source


def checksum_of(tensor: Tensor) -> Hashable:
    # FSDP frees the storage of a tensor that keeps its shape.
    if not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return 0, 0
    # Of a copy, since NumPy's view would forbid resizing the storage for good.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return tensor.numel(), zlib.crc32(copy.view(-1).view(torch.uint8).numpy())
