"""An op's use in a graph, and the checks that every use passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.locations import ExecutionContext, Placement
from replicasim._ir.nesting import allow_depth
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support import script_context
from replicasim._support.source import Source, user_line, user_stack
from replicasim.errors import ProgramError

# Derived names grow along a chain of ops; past this they stop.
_LONGEST_STEM = 100


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The first output shares the first input's storage, which it overwrites unless it is a view.
    in_place: bool
    source: Source
    placement: Placement
    execution: ExecutionContext
    # Its place among all the nodes of the Ir, in the order added.
    number: int = 0

    @property
    def modifies(self) -> bool:
        return self.in_place and not self.op.aliases


def apply(op: Op, name: str | None = None, /, **inputs: Tensor) -> Tensor:
    """Add an op of one result to the current graph. The keywords name its inputs in errors."""
    return add_node(op, inputs, [name]).outputs[0]


def apply_in_place(op: Op, name: str | None = None, /, **inputs: Tensor) -> Tensor:
    """As `apply`, with a result that shares the first input's storage."""
    return add_node(op, inputs, [name], in_place=True).outputs[0]


def add_node(
    op: Op,
    inputs: Mapping[str, Tensor],
    names: Sequence[str | None] = (),
    *,
    in_place: bool = False,
    placement: Placement | None = None,
    spans_ipus: bool = False,
) -> Node:
    """Add an op to the current graph, and make its outputs, called `names` where given.

    `placement` replaces the context's. With `spans_ipus` the inputs may lie anywhere, and their
    placement is the caller's business.
    """
    graph = context.graph
    check_in_graph(graph, **inputs)
    if context._in_sequence not in (True, False, "pass"):
        raise ValueError(f"in_sequence takes True, False or 'pass', not {context._in_sequence!r}.")
    if not spans_ipus and context._derived_from is None:
        check_tensor_ipu_and_tile_set(**inputs)

    source = current_source()
    placement = placement or context._placement
    tensors = list(inputs.values())
    try:
        for called in op.graphs:
            allow_depth(called._depth + 1)
            graph._depth = max(graph._depth, called._depth + 1)
        inferred = op.infer(*(t.spec for t in tensors))
    except ProgramError as cause:
        raise op_error(op.label, cause, tensors, source) from None

    outputs = []
    for index, spec in enumerate([inferred] if isinstance(inferred, TensorSpec) else inferred):
        name = names[index] if index < len(names) else None
        outputs.append(Tensor._create(graph, name or f"{op.label}_out", spec, source, placement))
    if not spans_ipus:
        for t in tensors:
            t._placement = t._placement or placement

    node = Node(op, tensors, outputs, in_place, source, placement, context._execution)
    graph._append(node)
    return node


def current_source() -> Source:
    """The line that an op added now is credited to."""
    return context._derived_from or (
        user_stack() if script_context.current().keeps_stacks else user_line(or_models=True)
    )


def op_error(
    name: str, cause: object, inputs: Iterable[Tensor], source: Source | None = None
) -> ProgramError:
    """An error that gives the user's line, the op, its inputs' shapes and the cause."""
    operands = ", ".join(f"'{t.name}' {t.spec}" for t in inputs)
    return ProgramError.at(f"{name}({operands}): {cause}", source)


def numbered(name: str, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """A list argument as inputs for `add_node`."""
    return {f"{name}[{index}]": t for index, t in enumerate(tensors)}


def derived_name(t: Tensor, suffix: str) -> str:
    return f"{t.name[:_LONGEST_STEM]}_{suffix}"


def check_tensors(**tensors: object) -> None:
    """Check that these are tensors of the current graph, before an op reads their shapes."""
    check_in_graph(context.graph, **tensors)


def check_in_graph(graph: Graph, **tensors: object) -> None:
    """Raise `TypeError` for an argument that is no tensor, `ValueError` for another graph's."""
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise TypeError(
                f"{name} must be a Tensor, not {type(t).__name__}. Wrap host data in `constant`."
            )
        if t._graph is not graph:
            raise ValueError(
                f"{name} is {t}, which is not in the current graph, {graph}. "
                "Graphs do not capture tensors: pass it as an input."
            )


def check_tensor_ipu_and_tile_set(**tensors: Tensor) -> None:
    """Raise `ValueError` if two tensors are known to lie on different IPUs or tile sets."""
    placed = [(name, t._placement) for name, t in tensors.items() if t._placement]
    for name, placement in placed[1:]:
        first_name, first = placed[0]
        if placement.ipu != first.ipu:
            raise ValueError(
                f"{first_name} and {name} are on different IPUs, {first.ipu} and {placement.ipu}. "
                "Move one with ops.ipu_copy."
            )
        if placement.tile_set != first.tile_set:
            raise ValueError(
                f"{first_name} and {name} are on different tile sets, {first.tile_set} and "
                f"{placement.tile_set}. Move one with ops.io_tile_copy."
            )
