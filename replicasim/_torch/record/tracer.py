"""The listener that writes down a rank's steps, and keeps a steady one."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from replicasim._support.source import Source, own_line
from replicasim._torch import private
from replicasim._torch.record.events import Exchange, Held, Listener, Operation, tensors_in
from replicasim._torch.record.log import Log, checksum_of, is_data, made_at_of
from replicasim._torch.record.meaning import parts_of
from replicasim._torch.record.numbers import follow_numbers
from replicasim._torch.record.ops import COPY, Decision, TorchOp
from replicasim._torch.record.trace import Call, Event, Ref, Trace, Variable, Wait


class Tracer(Listener):
    """With `has_values`, it also takes the checksums that tell which ranks hold equal values."""

    def __init__(self, has_values: bool) -> None:
        self._has_values, self._number, self._log = has_values, 0, Log(has_values)
        self._firsts: dict[str, tuple[Hashable, bool]] = {}
        self._later: defaultdict[str, list[Hashable]] = defaultdict(list)
        self._trace: Trace | None = None
        self._is_compiled = False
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
        self._counts = Counter[Hashable]()
        self._at_start = {h.name: self._log.ref(h.tensor) for h in held if h.tensor.numel()}
        self._log.start_step(self._at_start.values())
        self._updated = 0

    def before(self, operation: Operation) -> None:
        """Take the checksums of inputs, which the op may change."""
        if not self._number or operation.op.namespace == "profiler":
            return
        self._state = _generator_state(operation) if self._has_values else None
        for argument in operation.arguments if self._has_values else ():
            for tensor in tensors_in(argument.value) if argument.is_written else ():
                self._log.note_old_contents(tensor)

    def after(self, operation: Operation) -> None:
        results = [x for x in tensors_in(operation.result) if is_data(x)]
        source = Source(*operation.source)
        given = list(tensors_in([*operation.args, *operation.kwargs.values()]))
        met = [*given, *tensors_in(operation.result)] if self._number else []
        if layouts := {x.layout for x in met} - {torch.strided}:
            raise TypeError(
                f"replicasim records only dense tensors, but {operation.name} has one of the "
                f"layout {layouts.pop()}. For an embedding, pass sparse=False."
            )
        if self._number and (results or given) and all(map(is_data, given)):
            if all(map(is_data, tensors_in(operation.result))):
                for op, reads, writes in parts_of(operation, self._has_values):
                    self._add_op(op, [*reads, *self.origins], writes, source, results, given)
            old = {id(x.untyped_storage()) for x in given}
            for result in (x for x in results if id(x.untyped_storage()) not in old):
                self._log.known.setdefault(self._log.ref(result).storage, len(self._log.events))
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
        if not all(x.numel() for x in reads):
            # Its terms count operands that are left out.
            op = replace(op, linear=())
        if self.origins:
            op = replace(op, takes_item=True)
        read = self._log.read(reads, op.called, source)
        if self._state is not None:
            read += (
                self._log.load(self._log.scalar(), op.called, source, source, self._state, True),
            )
        is_fresh = not any(x.untyped_storage() is writes[-1].untyped_storage() for x in given)
        fresh = [x.untyped_storage() for x in results] if is_fresh else []
        written = self._log.written(writes, fresh, op.called, source)
        if op.packs:
            read, written = _joined(read), _joined(written)
        self._log.events.append(Event(op, read, written, source))

    def decided(self, origins: Sequence[Tensor], only_reads: bool = False) -> None:
        if not self._number:
            return
        with private.without_modes():
            reads = self._log.read(origins, "decision", source := own_line())
            key = self._log.noted((source, "item"), checksum_of(origins[0])) if only_reads else ()
        self._log.events.append(
            Event(Decision("decision", key), reads, (self._log.scalar(),), source)
        )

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
        reads = self._log.read(exchange.sent, kind, source)
        received = [x for x in exchange.received if x.numel()]
        for tensor in received if self._has_values else ():
            self._log.note_old_contents(tensor)
        writes = self._log.written(received, [], kind, source)
        if kind == "all_gather" and len(reads) == len(writes) == 1:
            reads = (self._log.apart(reads[0], writes[0]),)
        call = Call(kind, members, exchange.reduction, exchange.peer, key)
        self._log.events.append(Event(call, reads, writes, source))

    def arrived(self, exchange: Exchange) -> None:
        if key := self._waits.pop(exchange, None):
            self._log.events.append(Event(Wait(key), (), (), Source(*exchange.source)))

    def step_begins(self, number: int, held: Sequence[Held]) -> None:
        self._number = number
        self._waits.clear()
        self._reset(held)
        self.updating(held)

    def updating(self, held: Sequence[Held]) -> None:
        for h in (h for h in held if self._has_values and h.name not in self._firsts):
            flat = h.tensor.detach().flatten()
            self._firsts[h.name] = checksum_of(flat), bool((flat == flat[:1]).all())

    meets = updating

    def updated(self, held: Sequence[Held]) -> None:
        self._updated = len(self._log.events)

    def step_ends(self, number: int, held: Sequence[Held], is_last: bool) -> None:
        # What follows the last update may be no part of a step, so an earlier step is better.
        if is_last and number > 2:
            return
        events, variables = self._log.events[: self._updated if is_last else None], []
        used = {ref.storage for event in events for ref in event.reads + event.writes}
        for h in (h for h in held if h.tensor.numel() and is_data(h.tensor)):
            now = self._log.ref(h.tensor)
            ref = self._at_start.get(h.name, now)
            if ref != now and now.storage in self._log.known and ref.elements == now.elements:
                # As after `parameter.data = parameter.data - change`.
                events.append(Event(COPY, (now,), (ref,), made_at_of(h.tensor, h.source)))
            if self._has_values:
                self._later[h.name].append(checksum_of(h.tensor))
            if ref.storage in used:
                first = self._firsts.get(h.name, (None, False))
                facts = h.source, h.owner, h.replicas, h.piece, h.declared, h.bypass
                later = tuple(self._later[h.name])
                variables.append(Variable(h.name, h.kind, ref, *facts, *first, later))
        sizes = {
            ref.storage: self._log.sizes[ref.storage] for e in events for ref in e.reads + e.writes
        }
        rank = int(os.environ["RANK"])
        self._trace = Trace(rank, number, events, variables, sizes)

    def result(self) -> Trace | None:
        if trace := self._trace:
            trace.inputs, trace.is_compiled = dict(self._log.inputs), self._is_compiled
        return trace


def _joined(refs: tuple[Ref, ...]) -> tuple[Ref, ...]:
    """One run, if they lie end to end."""
    touch = (
        a.storage == b.storage and a.end == b.window.offset for a, b in itertools.pairwise(refs)
    )
    if refs and all(touch) and all(ref.is_gapless for ref in refs):
        return (refs[0].run(0, sum(ref.elements for ref in refs)),)
    return refs


def _generator_state(operation: Operation) -> Hashable:
    if not operation.is_random:
        return None
    given = {argument.name: argument.value for argument in operation.arguments}
    if "attention" in operation.name and not given.get("dropout_p"):
        return None
    return checksum_of((given.get("generator") or torch.default_generator).get_state())
