"""From an Ir to steps: calls are inlined, loops and branches nested, and every copy explicit.

The copies state PopXL's value semantics in full. `copies.py` then removes those that cannot matter.
"""

from collections.abc import Iterable, Sequence

from replicasim._ir.graph import Graph
from replicasim._ir.ir import Ir
from replicasim._ir.locations import ExecutionContext
from replicasim._ir.nesting import allow_depth
from replicasim._ir.node import Node, op_error
from replicasim._ir.op import Op, ViewOp
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from replicasim._ir.tensor import Tensor
from replicasim._passes.inline.emitter import Emitter, temporary
from replicasim._passes.inline.static_allocations import StaticAllocations
from replicasim._program.indirect import Value, is_constant, renamed, view_of
from replicasim._program.inlined import Inlined
from replicasim._program.options import Options
from replicasim._program.program import Branch, Loop, Program, Step, StreamSlot, walk
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim.errors import ProgramError
from replicasim.ops._control.graph_ops import Conditional, Invocation, Repeat
from replicasim.ops._transfers.remote import RemoteLoad, RemoteStore

Scope = dict[Tensor, Value]


def inline(ir: Ir, options: Options) -> Inlined:
    inliner = _Inliner(ir)
    push: list[Step] = []
    run: list[Step] = []
    fetch: list[Step] = []
    blocks = {
        ExecutionContext.WeightsFromHostFragment: push,
        ExecutionContext.WeightsToHostFragment: fetch,
    }
    for node in ir.main_graph._nodes:
        inliner.steps = blocks.get(node.execution, run)
        inliner.lower(node, inliner.tensors)
    if push or fetch:
        _keep_between_blocks([push, run, fetch])

    effects = {step.op.effect for step in walk([*push, *run, *fetch])}

    def slots(kind: type[Stream]) -> tuple[StreamSlot, ...]:
        return tuple(
            StreamSlot(name, stream.spec, stream._source, stream._equal_within)
            for name, stream in ir._streams.items()
            if isinstance(stream, kind) and ("stream", name) in effects
        )

    program = Program(
        replicas=ir.replication_factor,
        host_transfers=ir.num_host_transfers,
        options=options,
        push=tuple(push),
        run=tuple(run),
        fetch=tuple(fetch),
        variables=inliner.allocations.variables,
        inputs=slots(HostToDeviceStream),
        outputs=slots(DeviceToHostStream),
    )
    return Inlined(program, inliner.allocations.views | inliner.tensors)


def _keep_between_blocks(blocks: Iterable[list[Step]]) -> None:
    seen: set[Buffer] = set()
    for block in blocks:
        used = {view.buffer for step in walk(block) for view in step.inputs + step.outputs}
        for buffer in used & seen:
            if buffer.lifetime is Lifetime.TEMPORARY:
                buffer.lifetime = Lifetime.PERSISTENT
        seen |= used


class _Inliner(Emitter):
    def __init__(self, ir: Ir) -> None:
        super().__init__()
        self.ir = ir
        self.allocations = StaticAllocations(ir)
        self.tensors: Scope = {}
        self._open_graphs: set[Graph] = set()

    def lower(self, node: Node, scope: Scope) -> None:
        self.source = node.source
        try:
            op = node.op.prepare(self.ir, *[t._spec for t in node.inputs])
            inputs = [scope.get(t) or self.allocations.view_of(t) for t in node.inputs]
            if not op.graphs:
                self._define(scope, node.outputs, self._lower_op(node, op, inputs))
                return
            if self._open_graphs.intersection(op.graphs):
                raise ProgramError("a graph cannot call itself.")
            allow_depth(len(self._open_graphs) + 1)
        except ProgramError as cause:
            raise op_error(node.op.label, cause, node.inputs, node.source) from None

        if isinstance(op, Repeat):
            results = self._repeat(node, op, inputs)
        elif isinstance(op, Invocation):
            results = self._call(node, op, inputs)
        else:
            assert isinstance(op, Conditional)
            results = self._conditional(node, op, inputs)
        self._define(scope, node.outputs, results)

    def _define(self, scope: Scope, tensors: Sequence[Tensor], values: Sequence[Value]) -> None:
        for t, value in zip(tensors, values, strict=True):
            if value.name != t._name or value.spec is not t._spec:
                value = renamed(value, t._name, t._spec)
            scope[t] = value
            self.tensors.setdefault(t, value)

    def _lower_op(self, node: Node, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.aliases and (node.in_place or isinstance(op, ViewOp)):
            (result,) = node.outputs
            if not all(map(is_constant, inputs)):
                # A write through a concat_ needs somewhere to go for its constant parts too.
                inputs = [self._argument(value, by_ref=True) for value in inputs]
            view = view_of(op, inputs, result.name, result.spec)
            if node.in_place:
                return [view]
            return [self.copy(view, placement=result._placement if op.relocates else None)]

        if isinstance(op, RemoteStore):
            entries = self.allocations.remote(op.buffer_id, op.offset)
            kept = [entries] if op.offset is None else []
            self.emit(op, kept + [self.read(value) for value in inputs], [entries])
            return []
        if isinstance(op, RemoteLoad):
            inputs.insert(node.in_place, self.allocations.remote(op.buffer_id, op.offset))

        if node.in_place:
            return [
                self._overwrite(
                    op, renamed(inputs[0], inputs[0].name, node.outputs[0].spec), inputs[1:]
                )
            ]
        results = _fresh(node)
        self.emit(op, map(self.read, inputs), results)
        return results

    def _overwrite(self, op: Op, target: Value, others: Sequence[Value]) -> Value:
        if is_constant(target):
            if op.refuses_constants:
                raise ProgramError("a constant cannot be overwritten. Make it a variable.")
            target = self.copy(target)
        out = self.read(target)
        # A kernel may write part of its result before it has read all of its other inputs.
        views = [self.copy(v) if v.buffer is out.buffer else v for v in map(self.read, others)]
        self.emit(op, views if op.overwrites else [out, *views], [out])
        self.assign(target, out)
        return target

    def _expand(self, graph: Graph, inputs: Sequence[Value], outputs: int) -> list[Value]:
        """Lower a graph's nodes here. Returns its first `outputs` outputs."""
        source = self.source
        scope: Scope = {}
        self._define(scope, graph._inputs, inputs)
        self._open_graphs.add(graph)
        for node in graph._nodes:
            self.lower(node, scope)
        self._open_graphs.remove(graph)
        self.source = source
        return [scope.get(t) or self.allocations.view_of(t) for t in graph._outputs[:outputs]]

    def _argument(self, value: Value, by_ref: bool) -> Value:
        return value if by_ref and not is_constant(value) else self.copy(value)

    def _call(self, node: Node, op: Invocation, inputs: list[Value]) -> list[View]:
        arguments = [self._argument(value, i in op.by_ref) for i, value in enumerate(inputs)]
        outputs = self._expand(op.graph, arguments, len(node.outputs))
        return [self.copy(value, t.name) for t, value in zip(node.outputs, outputs, strict=True)]

    def _repeat(self, node: Node, op: Repeat, inputs: list[Value]) -> list[View]:
        carried = [self.copy(value, t.name) for t, value in zip(node.outputs, inputs, strict=False)]
        before = [
            carried[i]
            if i < len(carried) and i not in op.by_ref
            else self._argument(value, i in op.by_ref)
            for i, value in enumerate(inputs)
        ]
        with self.into([]) as body:
            arguments = list(before)
            for i, value in enumerate(before):
                if i < len(carried):
                    self.assign(value, carried[i])
                elif i not in op.by_ref:
                    arguments[i] = self.copy(value)
            outputs = self._expand(op.graph, arguments, len(carried))
            # All outputs are read before any input is replaced, so that swapping is safe.
            changed = [(c, self.copy(v)) for c, v in zip(carried, outputs, strict=True) if c != v]
            for state, value in changed:
                self.assign(state, value)
        self.steps.append(Step(Loop(op.count), (), (), node.source, (tuple(body),)))
        return carried

    def _conditional(self, node: Node, op: Conditional, inputs: list[Value]) -> list[View]:
        condition, results = self.read(inputs[0]), _fresh(node)
        split = 1 + len(op.then_branch._inputs)
        blocks = []
        for graph, values in zip(op.graphs, (inputs[1:split], inputs[split:]), strict=True):
            with self.into([]) as block:
                arguments = [
                    self._argument(value, t in graph._by_ref_inputs)
                    for t, value in zip(graph._inputs, values, strict=True)
                ]
                outputs = self._expand(graph, arguments, len(results))
                for result, value in zip(results, outputs, strict=True):
                    self.assign(result, self.read(value))
            blocks.append(tuple(block))
        self.steps.append(Step(Branch(), (condition,), (), node.source, tuple(blocks)))
        return results


def _fresh(node: Node) -> list[View]:
    return [temporary(t._name, t._spec, t._placement or node.placement) for t in node.outputs]
