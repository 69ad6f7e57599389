"""How a gradient graph's inputs and outputs relate to the forward graph."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from enum import Enum

from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim.ops._control.call import CallSiteInfo
from replicasim.ops._control.graph_ops import Repeat

# The nodes whose rules gave no gradient for some inputs: those positions, and what to tell users.
Gaps = dict[Node, tuple[frozenset[int], str]]

_WHOLE_LOOP = "For a loop's gradient, give autodiff a graph that holds the repeat."


class ExpectedConnectionType(Enum):
    """Whether a connection carries a forward tensor (`Fwd`) or its gradient (`FwdGrad`)."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    """What one input or output of a gradient graph carries."""

    _type: ExpectedConnectionType
    _tensor: Tensor

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed. Use autodiff.")

    @classmethod
    def _create(cls, connection_type: ExpectedConnectionType, t: Tensor) -> ExpectedConnection:
        self = object.__new__(cls)
        self._type, self._tensor = connection_type, t
        return self

    @property
    def connection_type(self) -> ExpectedConnectionType:
        """Whether it carries `fwd_tensor` or its gradient."""
        return self._type

    @property
    def fwd_tensor(self) -> Tensor:
        """The forward graph's tensor."""
        return self._tensor

    def __repr__(self) -> str:
        return f"ExpectedConnection[{self._type.name} {self._tensor.id}]"


class GradGraphInfo:
    """A gradient graph, and the means to connect a call of it to a call of the forward graph."""

    _graph: Graph
    _forward_graph: Graph
    _expected_inputs: tuple[ExpectedConnection, ...]
    _expected_outputs: tuple[ExpectedConnection, ...]
    # Those of the forward graph, and of the graphs that it runs.
    _gaps: Gaps

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed. Use autodiff.")

    @classmethod
    def _create(
        cls,
        graph: Graph,
        forward_graph: Graph,
        provided: Iterable[Tensor],
        saved: Iterable[Tensor],
        required: Iterable[Tensor],
        gaps: Gaps,
    ) -> GradGraphInfo:
        self = object.__new__(cls)
        self._graph, self._forward_graph, self._gaps = graph, forward_graph, gaps
        connect, kinds = ExpectedConnection._create, ExpectedConnectionType
        self._expected_inputs = (
            *(connect(kinds.FwdGrad, t) for t in provided),
            *(connect(kinds.Fwd, t) for t in saved),
        )
        self._expected_outputs = tuple(connect(kinds.FwdGrad, t) for t in required)
        return self

    @property
    def graph(self) -> Graph:
        """The gradient graph."""
        return self._graph

    @property
    def forward_graph(self) -> Graph:
        """The graph that was differentiated."""
        return self._forward_graph

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        """What each input of the gradient graph carries: first gradients, then forward tensors."""
        return self._expected_inputs

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        """What each output of the gradient graph carries."""
        return self._expected_outputs

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The forward tensor of each of `expected_inputs`."""
        return tuple(connection.fwd_tensor for connection in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward tensor of each of `expected_outputs`."""
        return tuple(connection.fwd_tensor for connection in self._expected_outputs)

    def _inputs_of(self, kind: ExpectedConnectionType) -> list[Tensor]:
        return [c.fwd_tensor for c in self._expected_inputs if c.connection_type is kind]

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The forward tensors that a call of the gradient graph needs, from this forward call.

        The gradients are not among them: pass those by position.
        """
        parents = self._forward_parents(fwd_call_info)
        try:
            found = {
                t: parents[connection.fwd_tensor]
                for t, connection in zip(self._graph._inputs, self._expected_inputs, strict=False)
                if connection.connection_type is ExpectedConnectionType.Fwd
            }
        except KeyError as missing:
            raise ValueError(
                f"The gradient graph needs {missing}, which this call site does not give. "
                f"Call the forward graph with ops.call_with_info. {_WHOLE_LOOP}"
            ) from None
        op = fwd_call_info._node.op
        if isinstance(op, Repeat) and op.count != 1:
            warnings.warn(
                f"This is the gradient of one iteration of a repeat of {op.count}. {_WHOLE_LOOP}",
                stacklevel=2,
            )
        return found

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """For each required tensor of the forward graph, its gradient from this gradient call."""
        _arguments_of(self._graph, grad_call_info)
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """For each tensor passed to the forward call, its gradient from this gradient call.

        Of a tensor that was passed twice, only the last gradient is given.
        """
        parents = self._forward_parents(fwd_call_info)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {parents[t]: gradient for t, gradient in gradients.items() if t in parents}

    def _forward_parents(self, site: CallSiteInfo) -> dict[Tensor, Tensor]:
        arguments = _arguments_of(self._forward_graph, site)
        return boundary(self._forward_graph, arguments, site.outputs)

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[graph={self._graph.name}, "
            f"expected_inputs={list(self._expected_inputs)}, "
            f"expected_outputs={list(self._expected_outputs)}]"
        )


def boundary(
    graph: Graph, arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """A caller's tensor for each input and output of `graph`. Inputs, then first outputs, win."""
    pairs = [
        *zip(graph._inputs, arguments, strict=False),
        *zip(graph._outputs, results, strict=False),
    ]
    return dict(reversed(pairs))


def _arguments_of(graph: Graph, site: object) -> list[Tensor]:
    if not isinstance(site, CallSiteInfo):
        raise TypeError(f"Expected a CallSiteInfo from ops.call_with_info, not {site!r}.")
    for called, arguments in site._arguments():
        if called is graph:
            return arguments
    raise TypeError(f"Expected a call site of {graph}, not one of {site.called_graph}.")
