"""Building gradient graphs.

Each op's rule is given stand-ins for its forward tensors. Ops that no required gradient needs are
then dropped, and the stand-ins that are still read become inputs.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence, Set
from graphlib import CycleError, TopologicalSorter

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.locations import ExecutionContext
from replicasim._ir.node import Node, op_error
from replicasim._ir.op import Op
from replicasim._ir.tensor import Tensor
from replicasim._support.source import of_gradient
from replicasim.errors import ProgramError
from replicasim.ops._control.call_sites import extend_calls
from replicasim.ops._control.graph_ops import Conditional, GraphCall, Invocation, Repeat
from replicasim.transforms._grad_info import Gaps, GradGraphInfo
from replicasim.transforms._gradients import conformed, copied, summed
from replicasim.transforms._replay import replay, savable
from replicasim.transforms._rewrite import Copier, credited_to, discard, prune
from replicasim.transforms._through_graphs import Gradients, through_call, through_conditional
from replicasim.transforms._through_loops import Stash, needed_by_loop, pure_copy, through_loop


class Differentiator:
    """Builds gradient graphs, each from those of the graphs that it calls."""

    def __init__(self, infos: MutableMapping[Graph, GradGraphInfo], gaps: Gaps) -> None:
        self.infos, self.gaps = infos, gaps

    def differentiate_callees(self, graph: Graph, with_loops: bool = False) -> None:
        callees = callees_deepest_first(graph, self.infos, with_loops)
        for checked in (graph, *callees):
            check_pure(checked)
        for callee in callees:
            self.differentiate(callee, list(dict.fromkeys(callee.outputs)), callee.inputs)

    def differentiate(
        self,
        forward: Graph,
        provided: Sequence[Tensor],
        required: Sequence[Tensor],
        missing: Callable[[Tensor], Exception] | None = None,
    ) -> GradGraphInfo:
        """Build the gradient graph of `forward`, and make `forward` output what that reads.

        `missing` gives the error for a required gradient that does not exist. Without it, those are
        left out, as are provided gradients that are not read.
        """
        name = stem = f"{forward.name}_bwd"
        while name in forward.ir._graphs:
            name = f"{stem}_{next(forward.ir._name_clashes)}"
        graph = Graph._create(forward.ir, name)
        with context._changed(
            _graphs=[graph], _scopes=(), _in_sequence="pass", _execution=ExecutionContext.Normal
        ):
            try:
                self.infos[forward] = _Backward(forward, graph, self).build(
                    provided, required, missing
                )
            except Exception:
                discard(graph)
                raise
        return self.infos[forward]

    def iteration(self, loop: Node, varying: Set[Tensor], gradients: Gradients) -> GradGraphInfo:
        """The gradient graph of one iteration of a loop, for a copy of its body if it has none.

        The body itself must gain no outputs, since a later `repeat` of it would carry them.
        """
        (body,) = loop.op.graphs
        if body in self.infos:
            return self.infos[body]
        graphs = body.ir._graphs
        before = len(graphs)
        # The copies are no business of the caller's.
        inner = Differentiator(ChainMap({}, self.infos), self.gaps)
        try:
            copy = pure_copy(body, keep=self.infos)
            inner.differentiate_callees(copy)
            return inner.differentiate(copy, *needed_by_loop(loop, copy, varying, gradients))
        except ProgramError:
            for graph in list(graphs.values())[before:]:
                discard(graph)
            raise


class _Backward:
    def __init__(self, forward: Graph, graph: Graph, differentiator: Differentiator) -> None:
        self.forward, self.graph, self.differentiator = forward, graph, differentiator
        self.callees, self.gaps = differentiator.infos, differentiator.gaps
        # The forward tensors that depend on a required one.
        self.varying: set[Tensor] = set()
        # By forward tensor: the contributions to its gradient, and its twin in the gradient graph.
        self.parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.stand_ins = Copier(graph, constants=False)
        # What tensors of the gradient graph are to be called, once it is known which remain.
        self.names: dict[Tensor, str] = {}

    def build(
        self,
        provided: Sequence[Tensor],
        required: Sequence[Tensor],
        missing: Callable[[Tensor], Exception] | None,
    ) -> GradGraphInfo:
        seeds = {Copier(self.graph, constants=False)[t]: t for t in provided}
        for seed, t in seeds.items():
            self.names[seed] = _gradient_name(t)
            self.parts[t].append(seed)
        self._propagate(required)
        self.names |= {stand_in: t.name for t, stand_in in self.stand_ins.items()}

        if missing and (unreached := [t for t in required if t not in self.parts]):
            raise missing(unreached[0])
        required = [t for t in required if t in self.parts]
        self.graph._outputs = [self._output(t) for t in required]

        live = prune(self.graph)
        is_branch = any(isinstance(node.op, Conditional) for _, node in self.forward._callers)
        if (known := savable(self.forward, is_branch)) is not None:
            again = replay(self.forward, self.stand_ins, known)
            self.names |= {twin: t.name for t, twin in again.items()}
            live = prune(self.graph)
        read = (t for t, stand_in in self.stand_ins.items() if stand_in in live)
        saved = sorted(read, key=lambda t: t.id)
        passed = {*self.forward._inputs, *self.forward._outputs}
        self.forward._outputs += [t for t in saved if t not in passed]
        extend_calls(self.forward)

        seeds = {seed: t for seed, t in seeds.items() if missing or seed in live}
        self.graph._inputs = [*seeds, *(self.stand_ins[t] for t in saved)]
        self._name_tensors()
        return GradGraphInfo._create(
            self.graph, self.forward, seeds.values(), saved, required, self.gaps
        )

    def _propagate(self, required: Iterable[Tensor]) -> None:
        varying = self.varying = set(required)
        nodes = []
        for node in self.forward._nodes:
            # What follows a detach needs no gradient, so it may have none.
            detaches = node.op.zero_gradient_inputs and type(node.op).grad is Op.grad
            if not (detaches or varying.isdisjoint(node.inputs)):
                varying.update(node.outputs)
                nodes.append(node)

        for node in reversed(nodes):
            if not any(t in self.parts for t in node.outputs):
                continue
            gradients = [self._total(t) if t in self.parts else None for t in node.outputs]
            with credited_to(of_gradient(node.source), node.placement):
                for t, g in zip(node.inputs, self._apply_rule(node, gradients), strict=False):
                    if g is None or t not in varying:
                        continue
                    if g.shape != t.shape:
                        cause = f"its gradient for '{t.name}' has the shape {g.shape}."
                        raise op_error(node.op.label, cause, node.inputs, node.source)
                    self.parts[t].append(conformed(g, t.spec))

    def _apply_rule(self, node: Node, gradients: Gradients) -> Gradients:
        op = node.op
        results = [self.stand_ins[t] for t in node.outputs]
        inputs = [self.stand_ins[t] for t in node.inputs]
        if isinstance(op, GraphCall):
            return through_call(self.callees[op.graph], gradients, results, inputs)
        if isinstance(op, Conditional):
            infos = [self.callees[branch] for branch in op.graphs]
            return through_conditional(infos, gradients, results, inputs)
        if isinstance(op, Repeat):
            return self._through_loop(node, op.count, gradients)
        filled = [
            summed([], t.spec) if g is None else g for t, g in zip(results, gradients, strict=True)
        ]
        try:
            found = op.grad(*filled, *results, *inputs)
        except ProgramError as cause:
            raise op_error(op.label, cause, node.inputs, node.source) from None
        found = [found] if found is None or isinstance(found, Tensor) else found
        given = {position for position, g in enumerate(found) if g is not None}
        if left := frozenset(range(len(inputs))) - given:
            self.gaps[node] = left, "it has none for an input that needs one."
        return found

    def _through_loop(self, loop: Node, count: int, gradients: Gradients) -> Gradients:
        if count == 0:
            return [*gradients, *(summed([], t.spec) for t in loop.inputs[len(gradients) :])]
        try:
            info = self.differentiator.iteration(loop, self.varying, gradients)
        except ProgramError as cause:
            # Not yet a fault: in a called graph, nobody may want this gradient.
            every = frozenset(range(len(loop.inputs)))
            self.gaps[loop] = every, f"its body has none.\n  {cause}"
            return []
        return through_loop(self.forward, loop, info, gradients, self.stand_ins)

    def _total(self, t: Tensor) -> Tensor:
        with credited_to(of_gradient(t._source), t._placement):
            total = summed(self.parts[t], t.spec)
        self.parts[t] = [total]
        self.names.setdefault(total, _gradient_name(t))
        return total

    def _output(self, t: Tensor) -> Tensor:
        """The gradient of `t` under its own name, though it may equal another tensor's."""
        total = self._total(t)
        if self.names[total] != _gradient_name(t):
            with credited_to(of_gradient(t._source), t._placement):
                self.parts[t] = [copied(total)]
        return self._total(t)

    def _name_tensors(self) -> None:
        graph = self.graph
        used = [t for node in graph._nodes for t in (*node.inputs, *node.outputs)]
        graph._tensors = {}
        # Those that users see choose first, and ops' unnamed results last.
        ranked = [*graph._inputs, *graph._outputs, *(t for t in used if t in self.names), *used]
        for t in dict.fromkeys(ranked):
            t._name = graph._unique_name(self.names.get(t, t.name))
            graph._tensors[t._name] = t


def _gradient_name(t: Tensor) -> str:
    return f"Gradient___{t.name}"


def callees_deepest_first(graph: Graph, done: Container[Graph], with_loops: bool) -> list[Graph]:
    calls: dict[Graph, list[Graph]] = {}
    pending = [graph]
    while pending:
        caller = pending.pop()
        if caller not in calls:
            sites = (n.op for n in caller._nodes if with_loops or not isinstance(n.op, Repeat))
            calls[caller] = [callee for op in sites for callee in op.graphs if callee not in done]
            pending += calls[caller]
    try:
        return list(TopologicalSorter(calls).static_order())[:-1]
    except CycleError as cycle:
        raise ProgramError.at(f"'{cycle.args[1][0].name}' calls itself.") from None


def check_pure(graph: Graph) -> None:
    for node in graph._nodes:
        by_ref = isinstance(node.op, Invocation | Conditional) and node.op.by_ref
        if (node.modifies and not isinstance(node.op, Stash)) or by_ref:
            raise ProgramError.at(
                f"'{graph.name}' cannot be differentiated, as it contains a modifying op: "
                f"{node.op.label}{' with an input by reference' if by_ref else ''}. "
                "Make a new tensor instead, such as `x = x + y` for `x += y`.",
                node.source,
            )
