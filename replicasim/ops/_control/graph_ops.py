"""The ops that run other graphs. The compiler inlines calls, and nests loops and branches."""

from replicasim._ir.graph import Graph
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim.errors import ProgramError


def _check_fed(expected: int, given: int) -> None:
    if given != expected:
        raise ProgramError(f"it needs {expected} inputs, but was given {given}.")


class Invocation(Op):
    """A run of one graph, whose inputs are the node's, in order."""

    graph: Graph
    # The positions of the inputs whose changes reach the caller.
    by_ref: frozenset[int]
    moves_data = True

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.graph,)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        return [t.spec for t in self.graph.outputs]

    def check(self, *inputs: TensorSpec) -> None:
        _check_fed(len(self.graph.inputs), len(inputs))


class GraphCall(Invocation):
    name = "call"


class Repeat(Invocation):
    """A loop that carries as many of the graph's first inputs as the node has outputs."""

    count: int


class Conditional(Op):
    """The node's inputs are the condition, the then branch's inputs and the else branch's."""

    then_branch: Graph
    else_branch: Graph
    moves_data = True

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then_branch, self.else_branch

    @property
    def by_ref(self) -> frozenset[int]:
        """The positions of the inputs whose changes reach the caller."""
        taken = (t in graph._by_ref_inputs for graph in self.graphs for t in graph._inputs)
        return frozenset(position for position, by_ref in enumerate(taken, 1) if by_ref)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        return [t.spec for t in self.then_branch.outputs]

    def check(self, *inputs: TensorSpec) -> None:
        _check_fed(1 + sum(len(graph.inputs) for graph in self.graphs), len(inputs))
        if inputs[0].dtype.name != "bool" or inputs[0].nelms != 1:
            raise ProgramError(f"the condition must be one bool, not {inputs[0]}.")
