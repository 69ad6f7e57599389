"""Following one rank's script: what it computes from its weights, in each of the three runs."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from replicasim._compare.capture import Captured, Kind, Site
from replicasim._compare.pytorch import wholes
from replicasim._compare.pytorch.ledger import Ledger
from replicasim._compare.pytorch.repeat import Repeat, is_read, operands, replaced
from replicasim._compare.pytorch.shadows import Pair, is_dense, is_inexact
from replicasim._compare.pytorch.states import States
from replicasim._compare.pytorch.trace import Trace
from replicasim._support.source import Source, TracedSource
from replicasim._torch import private
from replicasim._torch.record.events import Exchange, Held, Listener, Operation, tensors_in
from replicasim._torch.record.meaning import is_view

_Arguments = ParamSpec("_Arguments")
_COPIES = ("copy_", "clone", "_foreach_copy_")
_ONE_TO_MANY = ("broadcast", "scatter")


def _apart(method: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Only in inference mode can every tensor be read and written, whichever mode made it."""

    def apart(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        with private.without_modes(), torch.inference_mode():
            method(*args, **kwargs)

    return apart


class _Call(NamedTuple):
    forms: dict[int, Pair]
    # The keys of the messages that it receives.
    keys: list[Hashable]
    works: list[Any]


class Tracer(Listener):
    """An op is followed if it reads a weight, something received, or a followed op's result."""

    def __init__(self, steps: int) -> None:
        self._ledger = ledger = Ledger(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        self._states = States(ledger, steps)
        # The op that is running, if it is followed, and its operands' places and writers.
        self._running: dict[Operation, tuple[Repeat, list[tuple[int | None, list[Captured]]]]] = {}
        self._calls: dict[Exchange, _Call] = {}
        self._made = Counter[Hashable]()
        wholes.seed(ledger.rank)
        wholes.draw_dtensors_whole()
        # Its ops have no float64 forms.
        torch.backends.mkldnn.enabled = False
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115

    @_apart
    def before(self, operation: Operation) -> None:
        if wholes.turn_off_dropout(operation) and self._ledger.step:
            note = "Dropout was off, since PyTorch's masks depend on the number of ranks."
            self._ledger.trace.notes[note] = None
        if is_view(operation.op):
            return
        read = [(p, x) for a, p, x in operands(operation) if is_read(operation, a)]
        known = [self._writers(tensor, operation.source) for _, tensor in read]
        if any(known):
            parents = [
                (place, writers or self._given(tensor, operation.source))
                for (place, tensor), writers in zip(read, known, strict=True)
            ]
            self._running[operation] = Repeat(self._ledger.shadows, operation), parents

    @_apart
    def after(self, operation: Operation) -> None:
        if is_view(operation.op):
            return
        ledger, given = self._ledger, list(operands(operation))
        written = [(place, tensor) for argument, place, tensor in given if argument.is_written]
        if operation not in self._running:
            for _, tensor in written:
                ledger.writers.set(tensor, [])
                ledger.shadows.overwritten(tensor)
            return
        repeat, parents = self._running.pop(operation)
        storages = [tensor.untyped_storage() for *_, tensor in given]
        new = [
            (place, tensor)
            for place, tensor in enumerate(tensors_in(operation.result))
            if is_dense(tensor) and not any(tensor.untyped_storage() is s for s in storages)
        ]
        if not repeat.finish([tensor for _, tensor in new]):
            note = f"{operation.name} cannot run in float64, so its rounding widens the tolerance."
            ledger.trace.notes[note] = None
        site = _site(operation.source, operation.name)
        settings = repr([a.value for a in operation.arguments if not list(tensors_in(a.value))])
        by_place = operation.name.startswith(("_foreach_", "_fused_"))
        for place, tensor in (*written, *new):
            own = (writers for p, writers in parents if not by_place or p in (None, place))
            writers = list(dict.fromkeys(writer for writers in own for writer in writers))
            if operation.name not in _COPIES:
                writers = [ledger.add(Kind.INTERMEDIATE, site, tensor, writers)]
                writers[0].settings = settings
            ledger.writers.set(tensor, writers)

    @_apart
    def issued(self, exchange: Exchange) -> None:
        # All members must repeat the same calls, so only the dtype may decide.
        tensors = [*exchange.sent, *exchange.received]
        if not tensors or not all(is_dense(x) and is_inexact(x) for x in tensors):
            return
        ledger, (kind, peer) = self._ledger, (exchange.kind, exchange.peer)
        channel: Hashable = exchange.members
        senders: Sequence[int | None] = [peer] if kind in _ONE_TO_MANY else exchange.members
        if kind in ("send", "recv") and peer is not None:
            ends = (ledger.rank, peer) if kind == "send" else (peer, ledger.rank)
            channel, senders = (exchange.members, ends, exchange.tag), ends[:1]
            ledger.trace.neighbours.add((kind, (peer - ledger.rank) % ledger.size))
        self._made[channel] += 1
        key = channel, self._made[channel]
        if ledger.rank in senders and kind != "recv":
            ledger.trace.sent[key, ledger.rank] = [
                writer
                for tensor in exchange.sent
                for writer in self._writers(tensor, exchange.source)
                or self._given(tensor, exchange.source)
            ]
        forms = {id(x): ledger.shadows.read(x, to_write=True) for x in tensors}
        self._calls[exchange] = _Call(forms, [(key, sender) for sender in senders], [])

    @_apart
    def started(self, exchange: Exchange, again: "partial[Any]") -> None:
        if not (call := self._calls.get(exchange)):
            return

        def form(number: int, value: Any) -> Any:
            return call.forms[id(private.plain(value))][number] if torch.is_tensor(value) else value

        call.works.extend(again.func(*replaced(again.args, partial(form, n))) for n in (0, 1))

    @_apart
    def arrived(self, exchange: Exchange) -> None:
        ledger = self._ledger
        if not (call := self._calls.pop(exchange, None)):
            for tensor in exchange.received:
                ledger.writers.set(tensor, [])
            return
        for work in call.works:
            work.wait()
        for tensor in exchange.received:
            ledger.shadows.written(tensor)
            result = ledger.add(Kind.INTERMEDIATE, _site(exchange.source, exchange.kind), tensor)
            result.settings = exchange.reduction
            ledger.trace.received[result] = exchange.members, call.keys
            ledger.writers.set(tensor, [result])

    @_apart
    def step_begins(self, number: int, held: Sequence[Held]) -> None:
        self._ledger.step = number
        self._states.meet(held)

    @_apart
    def meets(self, held: Sequence[Held]) -> None:
        self._states.meet(held)

    updating = meets

    @_apart
    def updated(self, held: Sequence[Held]) -> None:
        self._states.updated(held)

    @_apart
    def step_ends(self, number: int, held: Sequence[Held], is_last: bool) -> None:
        self._states.step_ends(held)
        self._ledger.trace.steps = number

    def result(self) -> Trace:
        return self._ledger.trace

    def _writers(self, tensor: Tensor, source: TracedSource) -> list[Captured]:
        ledger = self._ledger
        writers = ledger.writers.of(tensor)
        if not writers and ledger.step and tensor.requires_grad and tensor.numel():
            # Probably a weight, which will be known by name once its optimiser steps.
            writers = [ledger.add(Kind.VARIABLE, _site(source, "variable"), tensor)]
            ledger.writers.set(tensor, writers)
        return writers

    def _given(self, tensor: Tensor, source: TracedSource) -> list[Captured]:
        # The backward pass only reads again what the forward pass was given.
        if not tensor.numel() or (source.backward and tensor.dim()):
            return []
        return [self._ledger.add(Kind.CONSTANT, _site(source, "constant"), tensor)]


def _site(source: TracedSource, op: str) -> Site:
    return Site(Source(*source), op, source.backward, source.stack)
