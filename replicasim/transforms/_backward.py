"""Building one gradient graph.

Each op's rule is given stand-ins for its forward tensors. Ops that no required gradient needs are
then dropped, and the stand-ins that are still read become inputs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.locations import ExecutionContext, Placement
from replicasim._ir.node import Node, op_error
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant
from replicasim._source import Source
from replicasim.errors import ProgramError
from replicasim.ops._call_sites import extend_calls
from replicasim.ops._control import Conditional, GraphCall
from replicasim.ops._host import Transfer
from replicasim.ops._remote import RemoteTransfer
from replicasim.ops._utility import PrintTensor
from replicasim.transforms._grad_info import GradGraphInfo
from replicasim.transforms._gradients import conformed, copied, summed
from replicasim.transforms._through_graphs import Gradients, through_call, through_conditional


def differentiate(
    forward: Graph,
    provided: Sequence[Tensor],
    required: Sequence[Tensor],
    callees: Mapping[Graph, GradGraphInfo],
    *,
    exact: bool,
) -> GradGraphInfo:
    """Build the gradient graph of `forward`, and make `forward` output what that reads.

    Unless `exact`, provided gradients that are not read and required ones that do not exist are
    left out.
    """
    name = stem = f"{forward.name}_bwd"
    while name in forward.ir._graphs:
        name = f"{stem}_{next(forward.ir._name_clashes)}"
    graph = Graph._create(forward.ir, name)
    with context._changed(
        _graphs=[graph], _scopes=(), _in_sequence="pass", _execution=ExecutionContext.Normal
    ):
        try:
            return _Backward(forward, graph, callees).build(provided, required, exact)
        except Exception:
            _keep_nodes(graph, [])
            del forward.ir._graphs[name]
            raise


class _Backward:
    def __init__(
        self, forward: Graph, graph: Graph, callees: Mapping[Graph, GradGraphInfo]
    ) -> None:
        self.forward, self.graph, self.callees = forward, graph, callees
        # By forward tensor: the contributions to its gradient, and its twin in the gradient graph.
        self.parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.stand_ins: dict[Tensor, Tensor] = {}
        # What tensors of the gradient graph are to be called, once it is known which remain.
        self.names: dict[Tensor, str] = {}

    def build(
        self, provided: Sequence[Tensor], required: Sequence[Tensor], exact: bool
    ) -> GradGraphInfo:
        seeds = {self._twin(t, _gradient_name(t)): t for t in provided}
        for seed, t in seeds.items():
            self.parts[t].append(seed)
        self._propagate(required)

        if exact and (missing := [t for t in required if t not in self.parts]):
            raise ProgramError.at(
                f"Unable to provide required gradient for '{missing[0].id}': it is unused, "
                "detached, or read only by ops that have no gradient for it. "
                "Leave it out of grads_required."
            )
        required = [t for t in required if t in self.parts]
        self.graph._outputs = [self._output(t) for t in required]

        live = _prune(self.graph)
        read = {t for t, stand_in in self.stand_ins.items() if stand_in in live}
        known = {*self.forward._inputs, *self.forward._outputs}
        # Both branches of a conditional must keep the same outputs, so a branch saves nothing.
        if any(isinstance(node.op, Conditional) for _, node in self.forward._callers):
            read = self._recompute(read, known)
        saved = sorted(read, key=lambda t: t.id)
        self.forward._outputs += [t for t in saved if t not in known]
        extend_calls(self.forward)

        seeds = {seed: t for seed, t in seeds.items() if exact or seed in live}
        self.graph._inputs = [*seeds, *map(self._stand_in, saved)]
        self._name_tensors()
        return GradGraphInfo._create(self.graph, self.forward, seeds.values(), saved, required)

    def _propagate(self, required: Iterable[Tensor]) -> None:
        varying = set(required)
        nodes = []
        for node in self.forward._nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                nodes.append(node)

        for node in reversed(nodes):
            if not any(t in self.parts for t in node.outputs):
                continue
            gradients = [self._total(t) if t in self.parts else None for t in node.outputs]
            with _credited_to(node.source, node.placement):
                for t, g in zip(node.inputs, self._apply_rule(node, gradients), strict=False):
                    if g is None or t not in varying:
                        continue
                    if g.shape != t.shape:
                        cause = f"its gradient for '{t.name}' has the shape {g.shape}."
                        raise op_error(node.op.label, cause, node.inputs, node.source)
                    self.parts[t].append(conformed(g, t.spec))

    def _apply_rule(self, node: Node, gradients: Gradients) -> Gradients:
        op = node.op
        results = [self._stand_in(t) for t in node.outputs]
        inputs = [self._stand_in(t) for t in node.inputs]
        if isinstance(op, GraphCall):
            return through_call(self.callees[op.graph], gradients, results, inputs)
        if isinstance(op, Conditional):
            infos = [self.callees[branch] for branch in op.graphs]
            return through_conditional(infos, gradients, results, inputs)
        filled = [
            summed([], t.spec) if g is None else g for t, g in zip(results, gradients, strict=True)
        ]
        try:
            found = op.grad(*filled, *results, *inputs)
        except ProgramError as cause:
            raise op_error(op.label, cause, node.inputs, node.source) from None
        return [found] if found is None or isinstance(found, Tensor) else found

    def _total(self, t: Tensor) -> Tensor:
        with _credited_to(t._source, t._placement):
            total = summed(self.parts[t], t.spec)
        self.parts[t] = [total]
        self.names.setdefault(total, _gradient_name(t))
        return total

    def _output(self, t: Tensor) -> Tensor:
        """The gradient of `t` under its own name, though it may equal another tensor's."""
        total = self._total(t)
        if self.names[total] != _gradient_name(t):
            with _credited_to(t._source, t._placement):
                self.parts[t] = [copied(total)]
        return self._total(t)

    def _twin(self, t: Tensor, name: str) -> Tensor:
        twin = Tensor._create(self.graph, name, t.spec, t._source, t._placement)
        self.names[twin] = name
        return twin

    def _stand_in(self, t: Tensor) -> Tensor:
        if t not in self.stand_ins:
            self.stand_ins[t] = self._twin(t, t.name)
        return self.stand_ins[t]

    def _recompute(self, read: set[Tensor], known: set[Tensor]) -> set[Tensor]:
        """Open with the forward ops that make the `read` tensors. Returns the known ones used."""
        needed, nodes = set(read), []
        for node in reversed(self.forward._nodes):
            if any(t in needed and t not in known for t in node.outputs):
                _check_repeatable(node, self.forward)
                needed.update(node.inputs)
                nodes.append(node)

        constants: dict[Tensor, Tensor] = {}
        for t in self.forward._tensors.values():
            if isinstance(t, Constant) and t in needed and t not in known:
                twin = Constant._create(self.graph, t.name, t.spec, t._source, t._placement)
                twin._data, self.names[twin] = t._data, t.name
                constants[self._stand_in(t)] = twin

        gradient_nodes, self.graph._nodes = self.graph._nodes, []
        for node in reversed(nodes):
            outputs = [
                self._twin(t, t.name) if t in known else self._stand_in(t) for t in node.outputs
            ]
            inputs = [self._stand_in(t) for t in node.inputs]
            op = replace(node.op, print_self=False) if isinstance(node.op, PrintTensor) else node.op
            self.graph._append(replace(node, op=op, inputs=inputs, outputs=outputs))
        self.graph._nodes += gradient_nodes
        for node in self.graph._nodes:
            node.inputs = [constants.get(t, t) for t in node.inputs]
        return needed & known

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


def _credited_to(source: Source, placement: Placement | None) -> AbstractContextManager[None]:
    return context._changed(_derived_from=source, _placement=placement or Placement())


def _prune(graph: Graph) -> set[Tensor]:
    """Drop the nodes that no output needs. Returns the tensors that are still read."""
    live, kept = set(graph._outputs), []
    for node in reversed(graph._nodes):
        if not live.isdisjoint(node.outputs) or (node.modifies and node.inputs[0] in live):
            live.update(node.inputs)
            kept.append(node)
    _keep_nodes(graph, kept[::-1])
    return live


def _keep_nodes(graph: Graph, nodes: list[Node]) -> None:
    dropped = set(graph._nodes).difference(nodes)
    for callee in graph.called_graphs:
        callee._callers = [site for site in callee._callers if site[1] not in dropped]
    graph._nodes = nodes


def _check_repeatable(node: Node, branch: Graph) -> None:
    nodes, seen = [node], set()
    for inner in nodes:
        if isinstance(inner.op, Transfer | RemoteTransfer):
            raise ProgramError.at(
                f"the gradient of the branch '{branch.name}' would have to run this "
                f"{inner.op.label} again. Move it out of the conditional.",
                inner.source,
            )
        for graph in inner.op.graphs:
            if graph not in seen:
                seen.add(graph)
                nodes += graph._nodes
