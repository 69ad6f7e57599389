"""What one rank hands to the process that compares."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from replicasim._compare.capture import Captured
from replicasim._support.arrays import Array, Shape
from replicasim._support.source import Source


@dataclass(eq=False)
class Kept:
    """A parameter, a buffer, or a tensor of an optimiser's state."""

    # At the start and after each step.
    states: list[Captured]
    is_parameter: bool = False
    # Whether DDP, or the script, says that all ranks which have it have the same.
    is_replicated: bool = False
    # For a DTensor: the shape of the whole, and where in that this rank's elements lie.
    place: tuple[Shape, Array] | None = None
    # The line of a forward pass that went round its DDP wrapper.
    bypass: Source | None = None


@dataclass(eq=False)
class Trace:
    """Its tensors have values for this rank alone. One from outside the model is a `CONSTANT`."""

    steps: int = 0
    tensors: list[Captured] = field(default_factory=list)
    variables: dict[str, Kept] = field(default_factory=dict)
    # What each message was made from, under a key that its receivers know too.
    sent: dict[Hashable, list[Captured]] = field(default_factory=dict)
    # For each result of a call: the ranks of its group, and the keys of its messages.
    received: dict[Captured, tuple[tuple[int, ...], list[Hashable]]] = field(default_factory=dict)
    # Each kind of transfer that it makes, with how far round the job the other end is.
    neighbours: set[tuple[str, int]] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)
