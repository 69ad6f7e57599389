"""The state that new tensors and ops pick up: the current graph, names and placement."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from replicasim._ir.locations import ExecutionContext, Placement
from replicasim._source import Source

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.ir import Ir


@dataclass
class Context:
    _graphs: list[Graph] = field(default_factory=list)
    _scopes: tuple[str, ...] = ()
    _placement: Placement = field(default_factory=Placement)
    _in_sequence: object = "pass"
    _execution: ExecutionContext = ExecutionContext.Normal
    # Set while a transform writes ops on the user's behalf: they are credited to this line, and
    # their operands may lie on any IPU.
    _derived_from: Source | None = None

    @property
    def graph(self) -> Graph:
        if not self._graphs:
            raise RuntimeError("There is no current graph. Build inside `with ir.main_graph:`.")
        return self._graphs[-1]

    @property
    def main_graph(self) -> Graph:
        return self.graph.main_graph

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def name_scopes(self) -> tuple[str, ...]:
        return self._scopes

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)


context = Context()


def get_current_context() -> Context:
    """The building state, with its `graph`, `main_graph`, `ir` and `name_scopes`."""
    return context


def get_current_graph() -> Graph:
    """The graph that new ops are added to."""
    return context.graph


def get_main_graph() -> Graph:
    """The main graph of the current graph's Ir."""
    return context.main_graph


def get_ir() -> Ir:
    """The current graph's Ir."""
    return context.ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[None]:
    """Ask that ops run in the order written. Here they always mean that, in any mode."""
    if mode is None:
        raise TypeError("in_sequence takes True, False or 'pass', not None.")
    with context._changed(_in_sequence=mode):
        yield


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place new ops on one of the replica's IPUs."""
    with context._changed(_placement=context._placement._replace(ipu=operator.index(ipu))):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place new ops on the IO tiles."""
    with context._changed(_placement=context._placement._replace(tile_set="io")):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of new tensors and streams. Yields the active scopes."""
    with context._changed(_scopes=(*context._scopes, name)):
        yield list(context._scopes)


@contextmanager
def _execution_context(c: ExecutionContext) -> Iterator[None]:
    """Move new ops of the main graph out of the run, into the push or fetch of the weights."""
    if not isinstance(c, ExecutionContext):
        raise TypeError(f"Expected an ExecutionContext, not {c!r}.")
    with context._changed(_execution=c):
        yield
