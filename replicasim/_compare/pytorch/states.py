"""The values of a rank's parameters, buffers and optimiser state, step by step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from replicasim._compare.capture import Captured, Kind, NotComparable, Site, check_memory
from replicasim._compare.pytorch.ledger import Ledger
from replicasim._compare.pytorch.shadows import is_dense, is_inexact
from replicasim._compare.pytorch.trace import Kept
from replicasim._compare.pytorch.wholes import own_part
from replicasim._runtime.launch import abort
from replicasim._torch.record.events import Held


class States:
    def __init__(self, ledger: Ledger, steps: int) -> None:
        self._ledger, self._steps, self._kept = ledger, steps, ledger.trace.variables
        self._shapes: dict[str, object] = {}
        # What the optimiser last saw, for when FSDP has its weights gathered at a step's end.
        self._updated: dict[str, Held] = {}

    def meet(self, everything: Sequence[Held]) -> None:
        """Start to follow the weights that are new."""
        ledger = self._ledger
        # FSDP may have shown a module with its weights gathered, where the optimiser has shards.
        new = [
            held
            for held in _dense(everything)
            if held.kind != "state" and not self._is_followed(held)
            if held.name not in self._kept or ledger.step == 1
        ]
        if new:
            self._check_memory(everything)
        for held in new:
            earlier = ledger.writers.of(held.tensor)
            if is_inexact(held.tensor) and (ledger.step == 1 or not earlier):
                ledger.shadows.reset(held.tensor)
            if held.name in self._kept:
                earlier += self._kept[held.name].states
            start = self._follow(held, self._state(held))
            start.parents = []
            # These stood for it while it was not yet known.
            for stand_in in (tensor for tensor in earlier if tensor.kind is Kind.VARIABLE):
                stand_in.parents = [start]
            ledger.writers.set(held.tensor, [start])

    def updated(self, everything: Sequence[Held]) -> None:
        for held in _dense(everything):
            if held.name not in self._kept and self._ledger.writers.of(held.tensor):
                # An optimiser makes its state in its first step.
                state = self._state(held)
                zeros = {rank: np.zeros_like(array) for rank, array in state.values.items()}
                start = Captured(Kind.VARIABLE, held.name, state.site, 0, zeros, [], state.dtype)
                start.roundoff, start.nudged, start.native = state.roundoff, zeros, zeros
                self._follow(held, start)
            if self._is_followed(held):
                self._updated[held.name] = held

    def step_ends(self, everything: Sequence[Held]) -> None:
        known = _dense([*self._updated.values(), *everything])
        now = {held.name: held for held in known if self._is_followed(held)}
        for name, kept in self._kept.items():
            last = kept.states[-1]
            if name in now:
                kept.bypass, state = now[name].bypass, self._state(now[name])
            else:
                state = _again(last, self._ledger.step)
            if np.array_equal(state.values[self._ledger.rank], last.values[self._ledger.rank]):
                state.values, state.nudged, state.native = last.values, last.nudged, last.native
            kept.states.append(state)
        self._updated.clear()

    def _is_followed(self, held: Held) -> bool:
        return self._shapes.get(held.name) == (held.tensor.shape, _is_dtensor(held))

    def _state(self, held: Held) -> Captured:
        ledger, site = self._ledger, Site(held.source, "variable")
        state = ledger.add(Kind.VARIABLE, site, held.tensor, ledger.writers.of(held.tensor))
        # Only those that end up in a variable's history are worth keeping.
        ledger.trace.tensors.pop()
        state.name = held.name
        return state

    def _follow(self, held: Held, start: Captured) -> Captured:
        start.step = 0
        kept = Kept([start, *(_again(start, step) for step in range(1, self._ledger.step))])
        kept.is_parameter = held.kind == "parameter"
        groups = [held.declared] if held.declared else held.replicas
        kept.is_replicated = any(len(group) == self._ledger.size for group in groups)
        if _is_dtensor(held):
            shape = held.original.shape
            index = own_part(torch.arange(shape.numel()).view(shape), held.original)
            kept.place = tuple(shape), index.numpy().copy()
        self._kept[held.name] = kept
        self._shapes[held.name] = held.tensor.shape, _is_dtensor(held)
        return start

    def _check_memory(self, everything: Sequence[Held]) -> None:
        # Adam will keep two more values for each.
        own = sum(h.original.numel() * (1 + 2 * h.original.requires_grad) for h in everything)
        try:
            check_memory(own * self._ledger.size, self._steps)
        except NotComparable as reason:
            abort.abort_in_turn(2, str(reason), range(self._ledger.size))


def _dense(everything: Sequence[Held]) -> list[Held]:
    """The first FSDP leaves tensors about whose memory it has freed."""
    dense = (held for held in everything if is_dense(held.tensor))
    return [h for h in dense if h.tensor.untyped_storage().nbytes() or not h.tensor.numel()]


def _is_dtensor(held: Held) -> bool:
    return hasattr(held.original, "placements")


def _again(state: Captured, step: int) -> Captured:
    return replace(state, step=step, parents=[state])
