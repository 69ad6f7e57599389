"""The listener that writes down a rank's steps, and keeps a steady one."""

import itertools
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from replicasim import dtypes
from replicasim._program.storage import Window
from replicasim._support.source import Source, own_line
from replicasim._torch import private
from replicasim._torch.record.events import Exchange, Held, Listener, Operation, tensors_in
from replicasim._torch.record.meaning import parts_of
from replicasim._torch.record.numbers import follow_numbers
from replicasim._torch.record.ops import COPY, Decision, TorchOp
from replicasim._torch.record.pricing import dtype_of
from replicasim._torch.record.trace import Call, Event, Input, Ref, Trace, Variable, Wait

_dtype_of = cache(dtype_of)


class Tracer(Listener):
    """With `has_values`, it also takes the checksums that tell which ranks hold equal values."""

    def __init__(self, has_values: bool) -> None:
        self._has_values, self._number, self._numbers = has_values, 0, itertools.count()
        self._sizes: dict[int, int] = {}
        self._inputs: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._firsts: dict[str, tuple[Hashable, bool]] = {}
        self._later: defaultdict[str, list[Hashable]] = defaultdict(list)
        self._trace: Trace | None = None
        self._is_compiled = self._uses_items = False
        self._waits: dict[Exchange, Hashable] = {}
        self.origins: Sequence[Tensor] = ()
        self._reset([])
        if has_values:
            follow_numbers(self)
        compile = torch.compile

        @wraps(compile)
        def noting(model: Any = None, **options: Any) -> Any:
            self._is_compiled |= isinstance(model, torch.nn.Module) or hasattr(model, "__self__")
            return compile(model, **options)

        torch.compile = noting

    def _reset(self, held: Sequence[Held]) -> None:
        self._events: list[Event] = []
        self._counts = Counter[Hashable]()
        self._at_start = {h.name: self._ref(h.tensor) for h in held if h.tensor.numel()}
        # The storages whose contents are accounted for, each with the event from which they are.
        self._known = {ref.storage: -1 for ref in self._at_start.values()}
        self._loaded: set[Ref] = set()
        self._updated = 0

    def before(self, operation: Operation) -> None:
        """Take the checksums of inputs, which the op may change."""
        if not self._number or operation.op.namespace == "profiler":
            return
        self._state = _generator_state(operation) if self._has_values else None
        for argument in operation.arguments if self._has_values else ():
            for tensor in tensors_in(argument.value) if argument.is_written else ():
                self._note_old_contents(tensor)

    def after(self, operation: Operation) -> None:
        results = [x for x in tensors_in(operation.result) if _is_data(x)]
        source = Source(*operation.source)
        given = list(tensors_in([*operation.args, *operation.kwargs.values()]))
        if self._number and (results or given) and all(map(_is_data, given)):
            if all(map(_is_data, tensors_in(operation.result))):
                for op, reads, writes in parts_of(operation, self._has_values):
                    self._add_op(op, [*reads, *self.origins], writes, source, results, given)
            old = {id(x.untyped_storage()) for x in given}
            for result in (x for x in results if id(x.untyped_storage()) not in old):
                self._known.setdefault(self._ref(result).storage, len(self._events))
        for result in results:
            vars(result.untyped_storage()).setdefault("made_at", source)

    def _add_op(
        self,
        op: TorchOp,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        source: Source,
        results: Sequence[Tensor],
        given: Sequence[Tensor],
    ) -> None:
        if not (writes := [x for x in writes if x.numel()]):
            return
        self._uses_items |= bool(self.origins)
        if not all(x.numel() for x in reads):
            op = type(op)(op.called, op.settings, op.logical)
        read = self._read(reads, op.called, source)
        if self._state is not None:
            read += (self._load(self._scalar(), op.called, source, source, self._state, True),)
        is_fresh = not any(x.untyped_storage() is writes[-1].untyped_storage() for x in given)
        fresh = [x.untyped_storage() for x in results] if is_fresh else []
        written = self._written(writes, fresh, op.called, source)
        if op.packs:
            read, written = _joined(read), _joined(written)
        self._events.append(Event(op, read, written, source))

    def decided(self, origins: Sequence[Tensor], only_reads: bool = False) -> None:
        if not self._number:
            return
        with private.without_modes():
            reads = self._read(origins, "decision", source := own_line())
            key = self._noted((source, "item"), _checksum(origins[0])) if only_reads else ()
        self._events.append(Event(Decision("decision", key), reads, (self._scalar(),), source))

    def issued(self, exchange: Exchange) -> None:
        if not self._number or exchange.kind == "barrier":
            return
        kind, members, source = exchange.kind, exchange.members, Source(*exchange.source)
        channel: Hashable = members
        if kind in ("send", "recv"):
            ends = torch.distributed.get_rank(), exchange.peer
            channel = members, ends if kind == "send" else ends[::-1], exchange.tag
        self._counts[channel, kind == "send"] += 1
        key = self._waits[exchange] = channel, self._counts[channel, kind == "send"]
        reads = self._read(exchange.sent, kind, source)
        received = [x for x in exchange.received if x.numel()]
        for tensor in received if self._has_values else ():
            self._note_old_contents(tensor)
        writes = self._written(received, [], kind, source)
        if kind == "all_gather" and len(reads) == len(writes) == 1:
            reads = (self._apart(reads[0], writes[0]),)
        call = Call(kind, members, exchange.reduction, exchange.peer, key)
        self._events.append(Event(call, reads, writes, source))

    def arrived(self, exchange: Exchange) -> None:
        if key := self._waits.pop(exchange, None):
            self._events.append(Event(Wait(key), (), (), Source(*exchange.source)))

    def step_begins(self, number: int, held: Sequence[Held]) -> None:
        self._number = number
        self._waits.clear()
        self._reset(held)
        self.updating(held)

    def updating(self, held: Sequence[Held]) -> None:
        for h in (h for h in held if self._has_values and h.name not in self._firsts):
            flat = h.tensor.detach().flatten()
            self._firsts[h.name] = _checksum(flat), bool((flat == flat[:1]).all())

    def updated(self, held: Sequence[Held]) -> None:
        self._updated = len(self._events)

    def step_ends(self, number: int, held: Sequence[Held], is_last: bool) -> None:
        # What follows the last update may be no part of a step, so an earlier step is better.
        if is_last and number > 2:
            return
        events, variables = self._events[: self._updated if is_last else None], []
        used = {ref.storage for event in events for ref in event.reads + event.writes}
        for h in (h for h in held if h.tensor.numel() and _is_data(h.tensor)):
            now = self._ref(h.tensor)
            ref = self._at_start.get(h.name, now)
            if ref != now and now.storage in self._known and ref.elements == now.elements:
                # As after `parameter.data = parameter.data - change`.
                events.append(Event(COPY, (now,), (ref,), _made_at(h.tensor, h.source)))
            if self._has_values:
                self._later[h.name].append(_checksum(h.tensor))
            if ref.storage in used:
                first = self._firsts.get(h.name, (None, False))
                facts = h.source, h.owner, h.replicas, h.piece, h.declared, h.bypass
                later = tuple(self._later[h.name])
                variables.append(Variable(h.name, h.kind, ref, *facts, *first, later))
        sizes = {
            ref.storage: self._sizes[ref.storage] for e in events for ref in e.reads + e.writes
        }
        rank = int(os.environ["RANK"])
        self._trace = Trace(rank, number, events, variables, sizes)

    def result(self) -> Trace | None:
        if trace := self._trace:
            trace.inputs, trace.is_compiled = dict(self._inputs), self._is_compiled
            trace.uses_items = self._uses_items
        return trace

    def _ref(self, tensor: Tensor) -> Ref:
        storage = tensor.untyped_storage()
        if (number := vars(storage).get("number")) is None:
            number = vars(storage)["number"] = next(self._numbers)
        # Along an axis that is broadcast there is only one element.
        axes = [
            (n, s) if n > 1 and s else (1, 0)
            for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        self._sizes[number] = max(storage.nbytes(), self._sizes.get(number, 0))
        return Ref(number, Window(shape, strides, tensor.storage_offset()), _dtype_of(tensor.dtype))

    def _scalar(self) -> Ref:
        self._sizes[number := next(self._numbers)] = 1
        return Ref(number, Window((), ()), dtypes.uint8)

    def _read(self, tensors: Iterable[Tensor], reader: str, source: Source) -> tuple[Ref, ...]:
        refs = []
        for tensor in (x for x in tensors if x.numel()):
            refs.append(ref := self._ref(tensor))
            if ref.storage not in self._known and ref not in self._loaded:
                self._loaded.add(ref)
                old = vars(tensor.untyped_storage()).get("old")
                checksum = (old or _checksum(tensor)) if self._has_values else None
                self._load(ref, reader, source, _made_at(tensor, source), checksum)
        return tuple(refs)

    def _note_old_contents(self, tensor: Tensor) -> None:
        if _is_data(tensor) and tensor.numel() and self._ref(tensor).storage not in self._known:
            storage = tensor.untyped_storage()
            if "old" not in vars(storage):
                vars(storage)["old"] = _checksum(tensor.new_empty(0).set_(storage))

    def _written(
        self, tensors: Sequence[Tensor], fresh: Sequence[Any], writer: str, source: Source
    ) -> tuple[Ref, ...]:
        """What a write leaves of an older storage is an input."""
        refs = tuple(map(self._ref, tensors))
        for tensor, ref in zip(tensors, refs, strict=True):
            storage, elements = tensor.untyped_storage(), self._sizes[ref.storage] // ref.itemsize
            old = vars(storage).pop("old", None)
            is_old = ref.storage not in self._known and not any(storage is x for x in fresh)
            if is_old and ref.elements < elements:
                whole = Ref(ref.storage, Window.dense((elements,)), ref.dtype)
                self._load(whole, writer, source, _made_at(tensor, source), old)
            self._known.setdefault(ref.storage, len(self._events))
        return refs

    def _load(
        self,
        ref: Ref,
        user: str,
        used_at: Source,
        made_at: Source,
        checksum: Hashable,
        is_random: bool = False,
    ) -> Ref:
        key = self._noted((used_at, user, ref.window.shape, ref.dtype.name), checksum)
        self._events.append(Event(Input(key, is_random), (), (ref,), made_at))
        return ref

    def _noted(self, place: Hashable, checksum: Hashable) -> Hashable:
        """Keep the checksum, under a key that is the same in each step and on each rank."""
        self._counts[place] += 1
        self._inputs[key := (place, self._counts[place])].append(checksum)
        return key

    def _apart(self, part: Ref, whole: Ref) -> Ref:
        """FSDP fills its own place in a gather's result. Moved out, it is the same on all ranks."""
        start = self._known[part.storage] if part.storage == whole.storage else -1
        first, end = part.window.offset, part.end
        refs = [r for e in self._events[start:] for r in e.reads + e.writes] if start >= 0 else []
        own = [r for r in refs if r.storage == part.storage]
        if not own or not all(first <= r.window.offset and r.end <= end for r in own):
            return part
        self._sizes[number := next(self._numbers)] = (end - first) * part.itemsize

        def moved(ref: Ref) -> Ref:
            window = Window(ref.window.shape, ref.window.strides, ref.window.offset - first)
            return Ref(number, window, ref.dtype) if ref.storage == part.storage else ref

        self._events[start:] = [
            e._replace(reads=tuple(map(moved, e.reads)), writes=tuple(map(moved, e.writes)))
            for e in self._events[start:]
        ]
        return moved(part)


def _is_data(tensor: Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_meta)


def _made_at(tensor: Tensor, otherwise: Source) -> Source:
    source: Source = vars(tensor.untyped_storage()).get("made_at", otherwise)
    return source


def _joined(refs: tuple[Ref, ...]) -> tuple[Ref, ...]:
    """One run, if they lie end to end."""
    touch = (
        a.storage == b.storage and a.end == b.window.offset for a, b in itertools.pairwise(refs)
    )
    if refs and all(touch) and all(ref.is_gapless for ref in refs):
        return (refs[0].run(0, sum(ref.elements for ref in refs)),)
    return refs


def _checksum(tensor: Tensor) -> Hashable:
    if not tensor.numel():
        return 0, 0
    # Of a copy, since NumPy's view would forbid resizing the storage for good.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return tensor.numel(), zlib.crc32(copy.view(-1).view(torch.uint8).numpy())


def _generator_state(operation: Operation) -> Hashable:
    if not operation.is_random:
        return None
    given = {argument.name: argument.value for argument in operation.arguments}
    if "attention" in operation.name and not given.get("dropout_p"):
        return None
    return _checksum((given.get("generator") or torch.default_generator).get_state())
