"""A whole program as the user wrote it."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from replicasim._ir import tracing
from replicasim._ir.about import About
from replicasim._ir.graph import Graph
from replicasim._ir.grouping import Grouping, ReplicaGrouping
from replicasim._ir.handle import Handle
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from replicasim._support import script_context

S = TypeVar("S", bound=Stream)
_ir_ids = itertools.count()


@dataclass
class Settings:
    """The session options of PopART that change what a program does. `compat` exposes them."""

    check_float8_scale: bool = True
    strided_channel_groups: bool = False
    matmul_partials: str = ""
    dot_checks: set[str] = field(default_factory=set)
    log_dir: str = ""
    # These three win over a session's `Options`, where they are set. `merges` is by kind.
    merges: dict[str, bool] = field(default_factory=dict)
    contiguate: bool | None = None
    schedule: Literal["free", "serial"] | None = None


class Ir(Handle):
    """A main graph and the graphs that it calls, to be run on `replication` replicas.

    With `"popdist"` there is a replica for each rank of the launcher, and each rank's copy of the
    script feeds and reads its own.
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(_ir_ids)
        self._graphs: dict[str, Graph] = {}
        self._streams: dict[str, Stream] = {}
        self._remote_buffers: list[RemoteBuffer] = []
        self._name_clashes = itertools.count()
        self._subgraph_numbers = itertools.count()
        self._node_numbers = itertools.count()
        self._settings = Settings()
        self._about = About()
        self._num_host_transfers = 1
        self._has_session = False
        # False if no session can come to run it, so that its variables need no data.
        self._keeps_weights = True
        # Whether the variables' host copies hold the results of every run so far.
        self._in_sync = True
        self._main_graph = Graph._create(self, "")

        # This script's place among its copies, if each drives only its own replica.
        self._instance = None
        if replication == "popdist":
            self._instance = script_context.current().instance
            replication = (
                self._instance.size if self._instance else script_context.available_replicas()
            )
        self._replication_factor = _positive("The replication factor", replication)
        for hook in script_context.current().on_ir:
            hook(self)

    @property
    def id(self) -> int:
        """A number that no other Ir of this process has."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that each run executes once."""
        return self._main_graph

    @property
    def replication_factor(self) -> int:
        """The number of replicas."""
        return self._replication_factor

    @replication_factor.setter
    def replication_factor(self, replicas: int) -> None:
        if self._has_session:
            raise RuntimeError("The replication factor cannot be set once the Ir has a Session.")
        if self._instance and replicas != self._instance.size:
            raise ValueError(f"With popdist, the launcher fixes {self._instance.size} replicas.")
        self._replication_factor = _positive("The replication factor", replicas)

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas that this process feeds and reads."""
        return 1 if self._instance else self._replication_factor

    @property
    def num_host_transfers(self) -> int:
        """The most transfers that one stream makes in one run."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, transfers: int) -> None:
        self._num_host_transfers = _positive("num_host_transfers", transfers)

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """A new graph, to be filled inside `with graph:`."""
        return Graph._create(self, f"{name or 'graph'}_subgraph({next(self._subgraph_numbers)})")

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """A new graph, filled by calling `fn` once.

        Each tensor or `TensorSpec` among the arguments becomes an input, by reference if its
        parameter is annotated `TensorByRef`. What `fn` returns becomes the outputs.
        """
        name = tracing.graph_name(fn)
        arguments = tracing.bind_arguments(fn, *args, **kwargs)
        with self.create_empty_graph(name) as graph:
            tracing.trace(fn, arguments)
        return graph

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas that are `stride` apart; by default as large as fit."""
        grouping = Grouping.strided(self._replication_factor, stride, group_size)
        return ReplicaGrouping._create(self, grouping)

    def replica_grouping_from_assignments(self, assignment: Iterable[int]) -> ReplicaGrouping:
        """The grouping that puts replica `r` in group `assignment[r]`."""
        grouping = Grouping.from_assignment(self._replication_factor, assignment)
        return ReplicaGrouping._create(self, grouping)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """The streams that some `host_load` reads."""
        return self._used_streams(HostToDeviceStream)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """The streams that some `host_store` writes."""
        return self._used_streams(DeviceToHostStream)

    def _used_streams(self, kind: type[S]) -> set[S]:
        effects = {node.op.effect for graph in self._graphs.values() for node in graph._nodes}
        return {
            stream
            for name, stream in self._streams.items()
            if isinstance(stream, kind) and ("stream", name) in effects
        }

    def dot_checkpoint(self, check: str, save_dir: str | Path | None = None) -> None:
        """Write each graph as it stands in Graphviz format, if the checkpoint is enabled."""
        from replicasim._ir import dot

        dot.checkpoint(self, check, save_dir)

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"


def _positive(what: str, count: Any) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ValueError(f"{what} must be a positive integer, not {count!r}.")
    return int(count)
