"""Recomputation: the backward pass runs forward ops again, so their results need not be saved."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from replicasim import ops
from replicasim._ir.context import context
from replicasim._ir.graph import Graph, graph_output
from replicasim._ir.node import Node, check_tensors
from replicasim._ir.op import Op
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim._support.words import did_you_mean
from replicasim.ops._control.graph_ops import GraphCall
from replicasim.transforms._backward import callees_deepest_first, check_pure
from replicasim.transforms._grad_info import ExpectedConnectionType, GradGraphInfo, boundary
from replicasim.transforms._replay import check_repeatable
from replicasim.transforms._rewrite import Copier, discard, rewrite

T = TypeVar("T")
Keep = Tensor | str | Iterable[Tensor | str]


def recompute(graph: Graph, keep: Keep = ()) -> Graph:
    """A copy of `graph` whose gradient runs it again, and so needs only its inputs to be saved.

    That holds whether `autodiff` is given the copy, or a graph that calls it. `keep` lists what to
    save as well: tensors of `graph` or of graphs that it calls, and names of ops, such as "matmul".
    """
    if not isinstance(graph, Graph) or graph is graph.main_graph:
        raise TypeError(f"recompute needs a Graph from ir.create_graph, not {graph!r}.")
    return _recomputed(graph, keep, graph.name.partition("_subgraph(")[0])


def _recomputed(graph: Graph, keep: Keep, name: str) -> Graph:
    wanted = {keep} if isinstance(keep, Tensor | str) else set(keep)
    opened = _graphs_that_hold(graph, wanted)
    for checked in (graph, *opened):
        check_pure(checked)
    kept: set[Tensor] = set()

    def rule(twins: Copier, node: Node) -> None:
        if isinstance(node.op, GraphCall) and (callee := node.op.graph) in opened:
            # A call can only be run again whole, so its ops take its place.
            inner = Copier(twins.graph)
            inner.update(zip(callee._inputs, [twins[t] for t in node.inputs], strict=True))
            for step in callee._nodes:
                rule(inner, step)
            twins.update(zip(node.outputs, [inner[t] for t in callee._outputs], strict=True))
            kept.update(inner[t] for t in callee._inputs if t in wanted)
        else:
            twins.add(node)
        kept.update(twins[t] for t in node.outputs if t in wanted or node.op.label in wanted)

    copy = graph.ir.create_empty_graph(f"{name}_recomputed")
    rewrite(graph, copy, rule)
    copy._kept, copy._inlined = kept, graph._inlined | opened
    return copy


def _graphs_that_hold(graph: Graph, wanted: set[Tensor | str]) -> set[Graph]:
    """The graphs that plain calls lead to and that hold something to keep. Checks `wanted`."""
    order = callees_deepest_first(graph, (), with_loops=False)
    reached = {graph}
    for caller in (graph, *reversed(order)):
        if caller in reached:
            calls = (node.op for node in caller._nodes if isinstance(node.op, GraphCall))
            reached.update(op.graph for op in calls if op.graph._kept is None)

    names = {*_op_names(Op), *(node.op.label for g in reached for node in g._nodes)}
    for item in wanted:
        if isinstance(item, str) and item not in names:
            guess = did_you_mean(item, names)
            raise ValueError(f"keep holds '{item}', which is the name of no op.{guess}")
        if not isinstance(item, str) and not (isinstance(item, Tensor) and item._graph in reached):
            raise ValueError(
                f"keep holds {item!r}, which is neither an op's name nor a tensor of "
                f"'{graph.name}' or of a graph that it calls with ops.call."
            )

    holders: set[Graph] = set()
    for callee in filter(reached.__contains__, order):
        inside = {*callee.tensors, *(node.op.label for node in callee._nodes)}
        if not (wanted.isdisjoint(inside) and holders.isdisjoint(callee.called_graphs)):
            holders.add(callee)
    return holders


def _op_names(kind: type[Op]) -> Iterator[str]:
    for subclass in kind.__subclasses__():
        yield subclass.name
        yield from _op_names(subclass)


def checkpoint(fn: Callable[..., T], /, *args: Any, keep: Keep = (), **kwargs: Any) -> T:
    """`fn(*args, **kwargs)`, run again in the backward pass, as by `torch.utils.checkpoint`.

    Every tensor that `fn` reads, weights included, must be among the arguments, or in lists, tuples
    or dicts there. `keep` names the ops whose results are saved all the same.
    """
    caller, name = context.graph, getattr(fn, "__name__", type(fn).__name__)
    inputs: dict[Tensor, Tensor] = {}

    def pass_in(t: Tensor) -> Tensor:
        if t not in inputs:
            inputs[t] = input_like(t, t.name)
        return inputs[t]

    traced = caller.ir.create_empty_graph(name)
    try:
        with traced:
            result = fn(*_map_tensors(pass_in, args), **_map_tensors(pass_in, kwargs))
            _map_tensors(graph_output, result)
        check_tensors(**{f"The argument '{t.name}'": t for t in inputs})
        graph = _recomputed(traced, keep, name)
    finally:
        discard(traced)
    outputs = iter(ops.call(graph, *inputs))
    called: T = _map_tensors(lambda _: next(outputs), result)
    return called


def _map_tensors(fn: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, dict):
        return {key: _map_tensors(fn, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A named tuple is made by `_make`.
        return getattr(value, "_make", type(value))([_map_tensors(fn, item) for item in value])
    return value


def recompute_gradients(grad_info: GradGraphInfo) -> GradGraphInfo:
    """From an existing gradient graph, one that first calls the whole forward graph again.

    It takes the gradients and the forward inputs that the old one takes, then the other forward
    inputs by name, and last, by name, any inputs that were added to the old one after `autodiff`.
    """
    if not isinstance(grad_info, GradGraphInfo):
        raise TypeError(f"recompute_gradients needs what autodiff returns, not {grad_info!r}.")
    return recomputed_with_inputs(grad_info)[0]


def recomputed_with_inputs(grad_info: GradGraphInfo) -> tuple[GradGraphInfo, dict[Tensor, Tensor]]:
    """As `recompute_gradients`, with the new graph's input for each old one that remains."""
    forward, old = grad_info.forward_graph, grad_info.graph
    advice = "Use transforms.recompute, which saves what such an op gives."
    check_repeatable(forward._nodes, f"'{forward.name}'", advice)
    provided = grad_info._inputs_of(ExpectedConnectionType.FwdGrad)
    read = grad_info._inputs_of(ExpectedConnectionType.Fwd)
    by_name = sorted(forward._inputs, key=lambda t: t.name)
    saved = list(dict.fromkeys([*(t for t in read if t in forward._inputs), *by_name]))
    seeds, added = old._inputs[: len(provided)], old._inputs[len(grad_info.inputs) :]

    graph = forward.ir.create_empty_graph(f"{old.name}_recomputed")
    with context._changed(_graphs=[graph], _scopes=()):
        twins = Copier(graph)
        graph._inputs = [twins[t] for t in (*seeds, *saved, *sorted(added, key=lambda t: t.name))]
        graph._by_ref_inputs = {twins[t] for t in added if t in old._by_ref_inputs}
        arguments = [twins[t] for t in forward._inputs]
        values = boundary(forward, arguments, ops.call(forward, arguments))
        operands = [*(twins[t] for t in seeds), *(values[t] for t in read)]
        graph._outputs = list(ops.call(old, operands, [twins[t] for t in added]))
    info = GradGraphInfo._create(graph, forward, provided, saved, (), grad_info._gaps)
    info._expected_outputs = grad_info.expected_outputs
    origins = zip(old._inputs, (*seeds, *read, *added), strict=True)
    return info, {t: twins[origin] for t, origin in origins if origin in twins}
