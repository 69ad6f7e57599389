"""Running one of two graphs."""

from collections.abc import Iterable, Mapping
from typing import Any

from replicasim._ir.graph import Graph
from replicasim._ir.node import check_tensors
from replicasim._ir.tensor import Tensor
from replicasim.ops._control import call_sites
from replicasim.ops._control.call import CallSiteInfo
from replicasim.ops._control.graph_ops import Conditional
from replicasim.ops._control.replica_index import may_depend_on_index

__all__ = ["ConditionalSiteInfo", "conditional", "conditional_with_info"]


class ConditionalSiteInfo(CallSiteInfo):
    """A conditional's call site. Its inputs are the condition, then each branch's in turn."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:  # type: ignore[override]
        """The then branch and the else branch."""
        return self._node.op.graphs

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Whether the input at this position feeds the then branch."""
        return 0 < self._checked(idx, self._node.inputs, "input") < self._first_input(False)

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """The conditional's position for an input of one branch."""
        inputs = self._branch(then_branch)._inputs
        return self._first_input(then_branch) + self._checked(idx, inputs, "input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The position, in the branch that it feeds, of an input of the conditional."""
        if idx == 0:
            raise IndexError("Input 0 is the condition, which feeds neither branch.")
        return idx - self._first_input(self.is_parent_index_in_then_branch(idx))

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """The conditional's position for an output of one branch, which is the same."""
        return self._checked(idx, self._node.outputs, "output")

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """One branch's position for an output of the conditional, which is the same."""
        return self._checked(idx, self._node.outputs, "output")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Raises `NotImplementedError`: only a branch's graph says what it takes by reference."""
        raise NotImplementedError(
            "A conditional's call site cannot pass an input by reference. "
            "Declare it in the branch, with TensorByRef."
        )

    def _branch(self, then_branch: bool) -> Graph:
        return self.called_graph[0 if then_branch else 1]

    def _first_input(self, then_branch: bool) -> int:
        return 1 if then_branch else 1 + len(self._branch(True)._inputs)

    def _arguments(self) -> list[tuple[Graph, list[Tensor]]]:
        inputs, split = self._node.inputs, self._first_input(False)
        return [(self._branch(True), inputs[1:split]), (self._branch(False), inputs[split:])]


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
) -> tuple[Tensor, ...]:
    """Run `then_branch` where the one bool in `cond` is true, else `else_branch`.

    Each replica tests its own value. A branch's inputs are given as for `call`. Both must give
    outputs of the same shapes and dtypes, which are returned as a tuple.

    A condition that is computed from `replica_index` and constants is decided at compile time, and
    a replica then holds only what its own side uses. Such a branch may take inputs by reference.
    """
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """As `conditional`, but returns the call site."""
    check_tensors(cond=cond)
    arguments = [
        _bind_branch(cond, then_branch, then_inputs, then_inputs_dict, check_inputs),
        _bind_branch(cond, else_branch, else_inputs, else_inputs_dict, check_inputs),
    ]
    _check_outputs_agree(then_branch, else_branch)
    op = Conditional(then_branch, else_branch)
    return ConditionalSiteInfo(call_sites.add_site(op, arguments, cond=cond))


def _bind_branch(
    cond: Tensor,
    branch: Graph,
    inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None,
    check_inputs: bool,
) -> call_sites.Arguments:
    call_sites.check_callee(branch)
    if branch._by_ref_inputs and not may_depend_on_index(cond):
        raise NotImplementedError(
            f"'{branch.name}' takes an input by reference, so it cannot be a branch of a "
            "conditional, unless the condition comes from ops.replica_index. "
            "Return the new value instead."
        )
    values = () if inputs is None else inputs if isinstance(inputs, Iterable) else [inputs]
    arguments = call_sites.bind_arguments(branch, values, inputs_dict, check_inputs)
    call_sites.by_ref_positions(
        branch, arguments
    )  # Refuses a reference that is also another input.
    return arguments


def _check_outputs_agree(then_branch: Graph, else_branch: Graph) -> None:
    if len(then_branch._outputs) != len(else_branch._outputs):
        raise ValueError(
            f"The branches must have the same number of outputs, but '{then_branch.name}' has "
            f"{len(then_branch._outputs)} and '{else_branch.name}' has {len(else_branch._outputs)}."
        )
    for index, (a, b) in enumerate(zip(then_branch._outputs, else_branch._outputs, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError(
                f"Output {index} must be alike in both branches, but it is {a.spec} in "
                f"'{then_branch.name}' and {b.spec} in '{else_branch.name}'."
            )
