"""What calls, loops and conditionals share: how tensors cross a called graph's boundary."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.node import Node, add_node, check_tensors, numbered
from replicasim._ir.op import Op
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._support.words import counted
from replicasim.errors import ProgramError
from replicasim.ops._control.graph_ops import GraphCall

# For each input of a called graph, in order, the caller's tensor.
Arguments = dict[Tensor, Tensor]


def check_callee(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, not {graph!r}. Make one with ir.create_graph.")
    if graph.ir is not context.ir:
        raise ValueError(f"{graph} belongs to another Ir than the current graph.")


def bind_arguments(
    graph: Graph,
    inputs: Iterable[Any],
    inputs_dict: Mapping[Tensor, Any] | None,
    check_inputs: bool,
) -> Arguments:
    """Match values given by position and by input to the inputs of `graph`."""
    positional = spread(inputs)
    takes = f"'{graph.name}' takes {counted(len(graph._inputs), 'input')}"
    if len(positional) > len(graph._inputs):
        raise ValueError(f"Too many inputs have been provided: {takes}, not {len(positional)}.")

    given = dict(zip(graph._inputs, positional, strict=False))
    parameters = set(graph._inputs)
    for parameter, value in (inputs_dict or {}).items():
        if parameter not in parameters:
            raise ValueError(f"The key {parameter!r} is not in the called graph's inputs: {takes}.")
        if parameter in given:
            raise ValueError(
                f"Graph input tensor is specified twice: '{parameter.id}' is given by position "
                "and in the dict."
            )
        given[parameter] = value

    arguments = {p: _argument(p, given[p]) for p in graph._inputs if p in given}
    if check_inputs and len(arguments) < len(parameters):
        missing = ", ".join(f"'{p.name}'" for p in graph._inputs if p not in given)
        raise ValueError(f"Not enough inputs have been provided: {takes}, and lacks {missing}.")
    for parameter, t in arguments.items():
        if t.spec != parameter.spec:
            raise ProgramError.at(
                f"input '{parameter.name}' of '{graph.name}' is {parameter.spec}, but was given "
                f"'{t.name}', which is {t.spec}. A call neither broadcasts nor casts."
            )
    return arguments


def spread(inputs: Iterable[Any]) -> list[Any]:
    """A call's positional arguments, with the items of each list in its place."""
    return [value for group in inputs for value in (group if _is_group(group) else [group])]


def _is_group(value: object) -> bool:
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes)
        and not hasattr(value, "__array__")
    )


def _argument(parameter: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        check_tensors(**{f"The value for '{parameter.name}'": value})
        return value
    refusal = f"Input '{parameter.id}' needs a Tensor or {parameter.dtype.name} data, not "
    # NumPy would read None as NaN, and parse text.
    if value is None or isinstance(value, str | bytes):
        raise TypeError(f"{refusal}{value!r}.")
    try:
        return constant(value, parameter.dtype, parameter.name)
    except (TypeError, ValueError, OverflowError) as cause:
        raise TypeError(f"{refusal}{value!r}: {cause}") from None


def by_ref_positions(graph: Graph, arguments: Arguments) -> frozenset[int]:
    positions = frozenset(i for i, p in enumerate(arguments) if p in graph._by_ref_inputs)
    check_unshared(list(arguments.values()), positions)
    return positions


def check_unshared(inputs: Sequence[Tensor], by_ref: Iterable[int]) -> None:
    uses = Counter(inputs)
    for t in (inputs[position] for position in by_ref):
        if uses[t] > 1:
            raise ProgramError.at(
                f"'{t.name}' is passed by reference, so it cannot feed another input of the call."
            )


def add_site(op: Op, arguments: Sequence[Arguments], **leading: Tensor) -> Node:
    """Add an op that runs graphs, given each one's arguments, and pass placements both ways."""
    for graph, bound in zip(op.graphs, arguments, strict=True):
        for parameter, t in bound.items():
            t._placement = t._placement or parameter._placement or context._placement
            if not graph._callers:
                parameter._placement = t._placement
    for t in leading.values():
        t._placement = t._placement or context._placement

    results = op.graphs[0]._outputs
    inputs = leading | numbered("inputs", (t for bound in arguments for t in bound.values()))
    node = add_node(op, inputs, [t.name for t in results], spans_ipus=True)
    for t, result in zip(node.outputs, results, strict=True):
        t._placement = arguments[0].get(result, result)._placement or node.placement
    return node


def extend_calls(graph: Graph) -> None:
    """Give each call of `graph` the outputs that the graph has gained since."""
    for caller, node in graph._callers:
        if isinstance(node.op, GraphCall):
            node.outputs += [
                Tensor._create(caller, t.name, t.spec, node.source, t._placement or node.placement)
                for t in graph._outputs[len(node.outputs) :]
            ]
