"""Calling one graph from another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim.ops._control import call_sites
from replicasim.ops._control.graph_ops import GraphCall, Invocation

__all__ = ["CallSiteInfo", "call", "call_with_info"]


class CallSiteInfo:
    """One call of a graph: which of the caller's ("parent") tensors go in and come out."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def called_graph(self) -> Graph:
        """The graph that is called."""
        return self._node.op.graphs[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that go in, in the order of the graph's inputs."""
        return tuple(self._node.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that come out, with any that `autodiff` has added since."""
        return tuple(self._node.outputs)

    def parent_input(self, idx: int) -> Tensor:
        """The caller's tensor at this input position."""
        return self._node.inputs[self._checked(idx, self._node.inputs, "input")]

    def parent_output(self, idx: int) -> Tensor:
        """The caller's tensor at this output position."""
        return self._node.outputs[self._checked(idx, self._node.outputs, "output")]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input, or else an output, of the called graph."""
        for graph, arguments in self._arguments():
            for own, parents in (graph._inputs, arguments), (graph._outputs, self._node.outputs):
                if graph_tensor in own[: len(parents)]:
                    return parents[own.index(graph_tensor)]
        raise ValueError(f"{graph_tensor} is not an input or output of the called graph.")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The first input of the called graph that the caller's tensor feeds."""
        for graph, arguments in self._arguments():
            if parent_tensor in arguments:
                return graph._inputs[arguments.index(parent_tensor)]
        raise ValueError(f"{parent_tensor} is not an input of this call.")

    def graph_to_parent_input_index(self, idx: int) -> int:
        """The call's position for an input of the graph, which is the same."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The graph's position for an input of the call, which is the same."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """The call's position for an output of the graph, which is the same."""
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        """The graph's position for an output of the call, which is the same."""
        return idx

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass this tensor by reference, at this call only. The flag changes nothing."""
        node = self._node
        assert isinstance(node.op, Invocation)
        position = self.called_graph._inputs.index(self.parent_to_graph(parent_tensor))
        call_sites.check_unshared(node.inputs, [position])
        node.op = replace(node.op, by_ref=node.op.by_ref | {position})

    def _arguments(self) -> list[tuple[Graph, list[Tensor]]]:
        """Each graph that may run, with the caller's tensors for its inputs."""
        return [(self.called_graph, self._node.inputs)]

    @staticmethod
    def _checked(idx: int, tensors: Sequence[Tensor], kind: str) -> int:
        if not 0 <= idx < len(tensors):
            raise IndexError(f"There is no {kind} {idx} among the {len(tensors)}.")
        return idx


def call(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Run `graph`, and return a tuple of copies of its outputs.

    `inputs` fill the graph's inputs from the first, with lists spread out; `inputs_dict` gives the
    rest, keyed by the graph's own tensors. Host data becomes a constant. The caller sees changes
    only to inputs that are by reference.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """As `call`, but returns the call site, which a gradient graph takes its inputs from.

    Without `check_inputs`, a missing input is reported only when a session is made.
    """
    call_sites.check_callee(graph)
    arguments = call_sites.bind_arguments(graph, inputs, inputs_dict, check_inputs)
    op = GraphCall(graph, call_sites.by_ref_positions(graph, arguments))
    return CallSiteInfo(call_sites.add_site(op, [arguments]))
