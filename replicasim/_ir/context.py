"""The state that new tensors and ops pick up: the current graph, names and placement."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from replicasim._ir.locations import ExecutionContext, Placement
from replicasim._support.source import Source

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.ir import Ir

T = TypeVar("T")
Settings = dict[str, Any]

# Each tensor has a placement, and few differ.
_shared_placement = cache(Placement)

_main_settings: Settings = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        # What this thread's open `with` blocks have set.
        is_main = threading.current_thread() is threading.main_thread()
        self.settings = _main_settings if is_main else {}


_thread = _Thread()


def _inherited() -> Settings:
    """A thread that has no Ir of its own helps the main thread, and builds inside its blocks."""
    own = _thread.settings
    if own is _main_settings:
        return {}
    main = _main_settings.copy()
    ours, theirs = own.get("_graphs"), main.get("_graphs")
    return main if theirs and (not ours or ours[-1].ir is theirs[-1].ir) else {}


def _setting(name: str, default: T) -> T:
    own = _thread.settings
    is_own = own is _main_settings or name in own
    value: T = (own if is_own else _inherited()).get(name, default)
    return value


class Context:
    """The calling thread's building state."""

    @property
    def _graphs(self) -> tuple[Graph, ...]:
        return _setting("_graphs", ())

    @property
    def _placement(self) -> Placement:
        return _shared_placement(_setting("_ipu", 0), _setting("_tile_set", "compute"))

    @property
    def _in_sequence(self) -> object:
        return _setting("_in_sequence", "pass")

    @property
    def _execution(self) -> ExecutionContext:
        return _setting("_execution", ExecutionContext.Normal)

    @property
    def _derived_from(self) -> Source | None:
        """Set while a transform writes ops on the user's behalf.

        They are credited to this line, and their operands may lie on any IPU.
        """
        return _setting("_derived_from", None)

    @property
    def graph(self) -> Graph:
        if not (graphs := self._graphs):
            raise RuntimeError("There is no current graph. Build inside `with ir.main_graph:`.")
        return graphs[-1]

    @property
    def main_graph(self) -> Graph:
        return self.graph.main_graph

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def name_scopes(self) -> tuple[str, ...]:
        return (*_inherited().get("_scopes", ()), *_thread.settings.get("_scopes", ()))

    def _enter(self, graph: Graph) -> None:
        graphs = _thread.settings.get("_graphs", ())
        if graphs and graphs[-1].ir is not graph.ir:
            raise RuntimeError(
                f"A graph of {graph.ir} cannot be entered while one of {self.ir} is current."
            )
        _thread.settings["_graphs"] = (*graphs, graph)

    def _leave(self) -> None:
        if outer := _thread.settings["_graphs"][:-1]:
            _thread.settings["_graphs"] = outer
        else:
            del _thread.settings["_graphs"]

    @contextmanager
    def _changed(self, _placement: Placement | None = None, **changes: Any) -> Iterator[None]:
        if _placement:
            changes |= {"_ipu": _placement.ipu, "_tile_set": _placement.tile_set}
        own = _thread.settings
        before = {name: own[name] for name in changes if name in own}
        own.update(changes)
        try:
            yield
        finally:
            for name in changes.keys() - before.keys():
                own.pop(name, None)
            own.update(before)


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
    with context._changed(_ipu=operator.index(ipu)):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place new ops on the IO tiles."""
    with context._changed(_tile_set="io"):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of new tensors and streams. Yields the active scopes."""
    with context._changed(_scopes=(*_thread.settings.get("_scopes", ()), name)):
        yield list(context.name_scopes)


@contextmanager
def _execution_context(c: ExecutionContext) -> Iterator[None]:
    """Move new ops of the main graph out of the run, into the push or fetch of the weights."""
    if not isinstance(c, ExecutionContext):
        raise TypeError(f"Expected an ExecutionContext, not {c!r}.")
    with context._changed(_execution=c):
        yield
