"""Pipelining over the IPUs of one replica."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.node import Node, check_in_graph, current_source
from replicasim._ir.tensor import Tensor
from replicasim._support.words import counted
from replicasim.addons._building import inside
from replicasim.addons.graph import BoundGraph
from replicasim.addons.transforms import _stashes
from replicasim.addons.transforms._crossings import crossings
from replicasim.addons.transforms._outlining import is_in_run, outlined, withdraw
from replicasim.ops._control.call import CallSiteInfo
from replicasim.transforms import GradGraphInfo
from replicasim.transforms._rewrite import credited_to

__all__ = ["Pipeline", "pipelined_execution"]


class Pipeline:
    """What `pipelined_execution` gives: it puts ops in stages, and stashes values between them."""

    def __init__(self, _graph: Graph) -> None:
        self._graph = _graph
        self._stages: dict[int, list[Node]] = {}
        # The open stage, and the list that new nodes join. The library's own may join others.
        self._current: int | None = None
        self._into: list[Node] | None = None
        # By stage and then by a ring's length, the slot of the micro-batch that the stage is at.
        self._slots: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)

    @contextmanager
    def stage(self, stage: int) -> Iterator[None]:
        """Put new ops in this stage. Stages count from 0, and one may be entered again."""
        if operator.index(stage) < 0:
            raise ValueError(f"Stages are numbered from 0, so there is no stage {stage}.")
        with self._adding(stage, self._stages.setdefault(stage, [])):
            yield

    def stash_and_restore_tensor(self, t: Tensor, from_stage: int | None = None) -> Tensor:
        """The value that `t` had for this micro-batch in `from_stage`: by default its own."""
        to_stage = self._open_stage()
        check_in_graph(self._graph, t=t)
        if from_stage is None and (from_stage := self._makers().get(t)) is None:
            raise RuntimeError(f"No stage made {t}, so pass the from_stage to stash it in.")
        if from_stage >= to_stage:
            raise TypeError(
                f"{t} can be stashed only in a stage before {to_stage}, not in stage {from_stage}."
            )
        with credited_to(current_source(), context._placement):
            return self._carry(t, from_stage, to_stage, self._graph is self._graph.main_graph)

    def stash_and_restore_activations(
        self, call_info: CallSiteInfo, grad_info: GradGraphInfo
    ) -> dict[Tensor, Tensor]:
        """`grad_info.inputs_dict(call_info)`, with the values that this micro-batch had then."""
        to_stage, needed = self._open_stage(), grad_info.inputs_dict(call_info)
        calling = (stage for stage, nodes in self._stages.items() if call_info._node in nodes)
        from_stage, made = next(calling, to_stage), self._makers()
        stashed = dict.fromkeys(t for t in needed.values() if t in made and from_stage != to_stage)
        restored = {t: self.stash_and_restore_tensor(t, from_stage) for t in stashed}
        return {parameter: restored.get(t, t) for parameter, t in needed.items()}

    @contextmanager
    def _adding(self, stage: int | None, into: list[Node]) -> Iterator[None]:
        before = self._current, self._into
        self._current, self._into = stage, into
        try:
            yield
        finally:
            self._current, self._into = before

    def _claim(self, node: Node) -> None:
        if not is_in_run(node):
            return
        if self._into is None:
            raise RuntimeError(
                f"{node.source}: this {node.op.label} is inside pipelined_execution, but in no "
                "stage. Put it in `with pipeline.stage(n):`, or move it out."
            )
        self._into.append(node)

    def _open_stage(self) -> int:
        if self._current is None:
            raise RuntimeError("Stash a value inside the stage that needs it.")
        return self._current

    def _makers(self) -> dict[Tensor, int]:
        # Found afresh, since autodiff adds outputs to calls.
        return {t: s for s, nodes in self._stages.items() for node in nodes for t in node.outputs}

    def _carry(self, t: Tensor, from_stage: int, to_stage: int, is_variable: bool) -> Tensor:
        """Stash `t` after the present ops of one stage, and restore it here."""
        length = to_stage - from_stage + 1
        # These nodes stay where they are, and so run before the pipeline.
        with self._adding(None, []):
            ring = _stashes.ring(t, length, is_variable)
            for slots in self._slots[from_stage], self._slots[to_stage]:
                if length not in slots:
                    slots[length] = ops.init((1,), dtypes.uint32, "stash_slot")
        with self.stage(from_stage):
            _stashes.put(ring, self._slots[from_stage][length], t)
        return _stashes.take(ring, self._slots[to_stage][length], t)

    def _stage_graphs(self) -> list[BoundGraph]:
        """Move each stage into a graph, which gets what earlier stages made through rings."""
        stages = [self._stages[stage] for stage in range(len(self._stages))]
        restored: list[dict[Tensor, Tensor]] = [{} for _ in stages]
        openings: list[list[Node]] = [[] for _ in stages]
        for t, from_stage, to_stage in crossings(stages):
            with self._adding(to_stage, openings[to_stage]), credited_to(t._source, t._placement):
                restored[to_stage][t] = self._carry(t, from_stage, to_stage, is_variable=False)
        graphs = []
        for stage, nodes in enumerate(stages):
            for length, slot in self._slots[stage].items():
                with self.stage(stage), credited_to(current_source(), slot._placement):
                    ops.increment_mod_(slot, 1, length)
            nodes[:0] = openings[stage]
            graphs.append(outlined(f"stage_{stage}", nodes, restored[stage]))
        for nodes, bound in zip(stages, graphs, strict=True):
            withdraw(self._graph, nodes, bound.graph)
        return graphs

    def _schedule(self, steps: int) -> None:
        count = len(self._stages)
        if gaps := [stage for stage in range(count) if stage not in self._stages]:
            raise ValueError(f"There is no stage {gaps[0]}. Number the stages from 0 without gaps.")
        if steps < 2 * count:
            raise ValueError(
                f"A pipeline of {counted(count, 'stage')} needs at least {2 * count} steps, "
                f"not {steps}."
            )
        graphs, cycle = self._stage_graphs(), list[Node]()
        with self._adding(None, []):
            for filled in range(1, count):
                _call_each(graphs[:filled])
            with self._adding(None, cycle):
                _call_each(graphs)
            full = outlined("pipeline_cycle", cycle)
            withdraw(self._graph, cycle, full.graph)
            ops.repeat(full.graph, steps - count + 1, inputs_dict=full.args)
            for drained in range(1, count):
                _call_each(graphs[drained:])


def _call_each(graphs: list[BoundGraph]) -> None:
    for graph in graphs:
        graph.call()


@contextmanager
def pipelined_execution(steps: int) -> Iterator[Pipeline]:
    """Run the ops inside once for each of `steps` micro-batches, in overlapping stages.

    In cycle `c`, stage `s` works on micro-batch `c - s`, and the stages run in rising order.
    Tensors from before the block are shared by reference, and those made inside end with it.
    """
    graph = context.graph
    pipeline = Pipeline(graph)
    hook = graph.register_op_created_hook(pipeline._claim)
    try:
        yield pipeline
        with inside(graph):
            pipeline._schedule(steps)
    finally:
        graph.remove_op_created_hook(hook)
