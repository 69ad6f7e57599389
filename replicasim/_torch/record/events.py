"""What a listener is told of one rank's script. All tensors are plain ones, never DTensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from replicasim._support.source import Source, TracedSource
from replicasim._torch import private

# These write their running statistics, though their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "batch_norm_update_stats")


class Argument(NamedTuple):
    name: str
    value: Any
    is_written: bool
    # It is only a place for a result, as `out=` is.
    is_out: bool


@dataclass(eq=False, slots=True)
class Operation:
    """One of PyTorch's ops, such as `torch.ops.aten.mm.default`. Views are ops too."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    # In the backward pass, the line of the forward op, with `backward` set.
    source: TracedSource
    result: Any = None

    @property
    def name(self) -> str:
        """Such as `mm` or `add_`."""
        return _name(self.op)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())

    @property
    def arguments(self) -> list[Argument]:
        """Those that were given, in the schema's order."""
        if not (parameters := _parameters(self.op)):
            given = [*enumerate(self.args), *self.kwargs.items()]
            return [Argument(str(name), value, False, False) for name, value in given]
        values = dict(zip(parameters, self.args, strict=False)) | self.kwargs
        return [Argument(n, values[n], *use) for n, use in parameters.items() if n in values]


@dataclass(eq=False)
class Exchange:
    """This rank's side of a collective, a send or a receive."""

    # As `torch.distributed` names it, such as "all_reduce" or "recv".
    kind: str
    # The ranks of the group, in its order.
    members: tuple[int, ...]
    source: TracedSource
    # An in-place call has the same tensors in both.
    sent: Sequence[Tensor]
    received: Sequence[Tensor]
    # Such as "sum" or "avg".
    reduction: str | None = None
    # The root, or the other end of a transfer, as a rank of the whole job.
    peer: int | None = None
    tag: int = 0


@dataclass(eq=False)
class Held:
    """A tensor that lasts from step to step, under its name in the model."""

    name: str
    kind: Literal["parameter", "buffer", "state"]
    tensor: Tensor
    # What the script has, which may be a DTensor.
    original: Tensor
    source: Source
    # The name of the module that has it. For an optimiser's state, that of its parameter.
    owner: str | None
    # Sets of ranks, each with this one, on which DDP or a DTensor's placements replicate it.
    replicas: list[tuple[int, ...]] = field(default_factory=list)
    # Which piece of a DTensor this is: the rank's position on each axis that splits it.
    piece: tuple[int, ...] = ()
    # The ranks that the script has declared to hold the same value, which overrides all else.
    declared: tuple[int, ...] | None = None
    # The line of a forward pass that went round its DDP wrapper.
    bypass: Source | None = None


class Listener:
    """Ops that these methods run are not reported."""

    def before(self, operation: Operation) -> None:
        """The op is about to run, with whatever `args` and `kwargs` it has afterwards."""

    def after(self, operation: Operation) -> None:
        """It has run, and has its `result`."""

    def issued(self, exchange: Exchange) -> None:
        """The call is about to start."""

    def started(self, exchange: Exchange, again: "partial[Any]") -> None:
        """It has started. `again` is the call as a method of its group, which tells no listener."""

    def arrived(self, exchange: Exchange) -> None:
        """The script has waited for it, so what it receives is there."""

    def step_begins(self, number: int, held: Sequence[Held]) -> None:
        """The first step is number 1, and what comes before it is the script's set-up."""

    def meets(self, held: Sequence[Held]) -> None:
        """A step is about to call a module that is no part of one called before."""

    def updating(self, held: Sequence[Held]) -> None:
        """An optimiser is about to step. Its parameters may not have been known until now."""

    def updated(self, held: Sequence[Held]) -> None:
        """An optimiser has stepped, or the script has marked a step's end."""

    def step_ends(self, number: int, held: Sequence[Held], is_last: bool) -> None:
        """With `is_last` the script has ended, so all that followed its training has been told."""

    def result(self) -> object:
        """What the command gets from this rank. It is pickled, and should hold no tensor."""
        raise NotImplementedError


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


@cache
def _name(op: Any) -> str:
    return str(op.name()).rpartition("::")[2].partition(".")[0]


@cache
def _parameters(op: Any) -> dict[str, tuple[bool, bool]]:
    hides = _name(op) in _BATCH_NORMS
    return {
        name: (is_written or (hides and name.startswith("running_")), is_out)
        for name, is_written, is_out in private.parameters_of(op)
    }
