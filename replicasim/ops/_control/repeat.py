"""Running a graph in a loop."""

import operator
from collections.abc import Mapping
from typing import Any

from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim._support.words import counted
from replicasim.ops._control import call_sites
from replicasim.ops._control.call import CallSiteInfo
from replicasim.ops._control.graph_ops import Repeat


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Call `graph` `repeat_count` times, its outputs replacing its first inputs each time.

    Inputs are given as for `call`. Returns the last outputs, or for a count of 0 copies of those
    first inputs. Each other input starts every iteration afresh, unless it is by reference.
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """As `repeat`, but returns the call site."""
    call_sites.check_callee(graph)
    count = operator.index(repeat_count)
    if count < 0:
        raise ValueError(f"Repeat count must be >= 0, not {count}.")
    if len(graph._outputs) > len(graph._inputs):
        raise ValueError(
            f"To repeat the subgraph '{graph.name}', each output needs an input to replace, but it "
            f"has {counted(len(graph._outputs), 'output')} "
            f"and {counted(len(graph._inputs), 'input')}."
        )
    arguments = call_sites.bind_arguments(graph, inputs, inputs_dict, check_inputs)
    for index, (new, old) in enumerate(zip(graph._outputs, graph._inputs, strict=False)):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError(
                f"To repeat the subgraph '{graph.name}', output {index} must match the input "
                f"'{old.name}' that it replaces, but they are {new.spec} and {old.spec}."
            )
    op = Repeat(graph, call_sites.by_ref_positions(graph, arguments), count)
    return CallSiteInfo(call_sites.add_site(op, [arguments]))
