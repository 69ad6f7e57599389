"""Following one rank's script, and cutting what it does into training steps.

A step ends once an optimiser has stepped and the next forward pass starts. So whatever completes
an update, such as a second optimiser or ZeRO's gather of the new weights, is part of the step. If
the script marks the ends of its steps, they end at once and optimisers do not count.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from replicasim._support import script_context
from replicasim._torch import private
from replicasim._torch.record.events import Exchange, Held, Listener, Operation, tensors_in
from replicasim._torch.record.holdings import Holdings
from replicasim._torch.record.lines import Lines

Kernel = Callable[[Operation], Any]


def real_kernel(operation: Operation) -> Any:
    return operation.op(*operation.args, **operation.kwargs)


class Watch(private.DispatchMode):
    """Once entered, it tells the listener of `steps` steps, and then calls `stop`."""

    def __init__(
        self, listener: Listener, steps: int, stop: Callable[[], NoReturn], kernel: Kernel
    ) -> None:
        super().__init__()
        self.listener, self.lines, self.holdings = listener, Lines(), Holdings()
        self._steps, self._stop, self._kernel = steps, stop, kernel
        # The step that is under way, and how many have ended.
        self.step = self.ended = 0
        self._is_updated = self._is_marked = self._uses_modules = False
        # The first optimiser to step is the clock. Others may step inside it, or between its steps.
        self._clock: int | None = None
        self._depth = 0
        # As of the last update. When the script ends, its model and its groups may be gone.
        self._held: list[Held] = []
        self._met = WeakIdKeyDictionary()
        self._muted = threading.local()
        self._is_child = False
        register_module_forward_pre_hook(self._before_forward)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        script_context.enter(on_step_mark=[self._mark])
        # A data loader's workers inherit the mode.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_child", True))

    @property
    def listens(self) -> bool:
        return not (self._is_child or getattr(self._muted, "is_on", False))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For ops that are ours, and not the script's."""
        outer, self._muted.is_on = getattr(self._muted, "is_on", False), True
        try:
            yield
        finally:
            self._muted.is_on = outer

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.listens:
            return op(*args, **kwargs)
        if not self._uses_modules and self._is_forward(op, args):
            self._begin()
        operation = Operation(op, args, kwargs, self.lines.here())
        self.listener.before(operation)
        operation.result = self._kernel(operation)
        self.listener.after(operation)
        return operation.result

    def issued(self, exchange: Exchange) -> None:
        # A pipeline's later stages start a step by receiving.
        if exchange.kind in ("send", "recv") and self._is_updated:
            self._begin()
        with self.muted():
            self.listener.issued(exchange)

    def arrived(self, exchange: Exchange) -> None:
        with self.muted():
            self.listener.arrived(exchange)

    def finish(self) -> None:
        """The script has ended."""
        if self._is_updated:
            with self.muted():
                self.ended += 1
                self.listener.step_ends(self.step, self._held, True)

    def _is_forward(self, op: Any, args: Any) -> bool:
        """For a model that is only functions: whether the op computes with a parameter."""
        if (self.step and not self._is_updated) or self._depth or not torch.is_grad_enabled():
            return False
        given = list(tensors_in(args))
        return len(given) > 1 and any(x.requires_grad and x.is_leaf for x in given)

    def _before_forward(self, module: Any, _: Any) -> None:
        if not self.listens or private.running_node() is not None:
            return
        trains = torch.is_grad_enabled()
        self.holdings.called(module, trains)
        starts = trains and not self._depth and (self._is_updated or not self.step)
        if starts and next(module.parameters(), None) is not None:
            self._uses_modules = True
            self._begin()
        if self.step and module not in self._met:
            self._met.update(dict.fromkeys(module.modules()))
            with self.muted():
                self.listener.meets(self.holdings.all())

    def _begin(self) -> None:
        with self.muted():
            held = self.holdings.all()
            if self.step:
                self.ended += 1
                self.listener.step_ends(self.step, held, False)
                if self.ended == self._steps:
                    self._stop()
            self.step, self._is_updated = self.step + 1, False
            self.listener.step_begins(self.step, held)

    def _before_update(self, optimiser: Any, *_: Any) -> None:
        self.holdings.stepped(optimiser)
        if not self._depth and (not self.step or self._is_updated) and self._ticks(optimiser):
            # No forward pass has been seen since the last update.
            self._begin()
        self._depth += 1
        with self.muted():
            self.listener.updating(self.holdings.all())

    def _after_update(self, optimiser: Any, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._is_updated |= self._ticks(optimiser)
            with self.muted():
                self._held = self.holdings.all()
                self.listener.updated(self._held)

    def _ticks(self, optimiser: Any) -> bool:
        self._clock = self._clock or id(optimiser)
        return not self._is_marked and self._clock == id(optimiser)

    def _mark(self) -> None:
        self._is_marked = True
        if self.step:
            with self.muted():
                self.listener.updated(self.holdings.all())
        self._begin()
