"""What a module keeps: its children, and the variables that it has added to each graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from replicasim._ir.context import context, name_scope
from replicasim._ir.graph import Graph
from replicasim._ir.tensor import Tensor
from replicasim.addons._gradient_records import GradientRecords, Saved
from replicasim.addons._hand_written import Backward
from replicasim.addons.dot_tree import DotTree, V
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.variable_factory import NamedVariableFactories, VariableFactory

# The records of each graph that a module's `create_graph` is now building.
_open_records: dict[Graph, GradientRecords] = {}


@dataclass
class Part:
    """A module's part in one graph. The two trees have the same paths."""

    factories: NamedVariableFactories = field(default_factory=NamedVariableFactories)
    inputs: NamedTensors = field(default_factory=NamedTensors)
    aux: Saved = field(default_factory=Saved)

    def reserve(self, child: str) -> None:
        self.factories.insert(child, NamedVariableFactories())
        self.inputs.insert(child, NamedTensors())


@dataclass
class Built:
    """The result of a module's `create_graph`."""

    graph: Graph
    part: Part
    records: GradientRecords
    # The number of outputs, before autodiff adds any.
    outputs: int


@dataclass(eq=False)
class ModuleState:
    cache: dict[Hashable, Built] | None = None
    grad_inlining_error: str = "error"
    scope: str | None = None
    is_list: bool = False
    children: dict[str, ModuleState] = field(default_factory=dict)
    # By graph, so that no build sees what another has added, even one that failed.
    parts: dict[Graph, Part] = field(default_factory=dict)
    # Those that were made outside `create_graph`.
    own_records: GradientRecords = field(default_factory=GradientRecords)
    is_building: bool = False
    backward: Backward | None = None

    @property
    def part(self) -> Part:
        """Its part in the current graph."""
        if context.graph not in self.parts:
            part = self.parts[context.graph] = Part()
            for name in self.children:
                part.reserve(name)
        return self.parts[context.graph]

    @property
    def records(self) -> GradientRecords:
        graphs = (graph for graph in reversed(context._graphs) if graph in _open_records)
        return next((_open_records[graph] for graph in graphs), self.own_records)

    def declare(self, path: str, factory: VariableFactory, overwrite: bool = False) -> Tensor:
        self.part.factories.insert(path, factory, overwrite)
        self.part.inputs.insert(path, t := factory.create_input(), overwrite)
        return t

    def declare_tree(
        self, path: str | int, factories: NamedVariableFactories, overwrite: bool
    ) -> NamedTensors:
        self.part.factories.insert(path, factories.copy(), overwrite)
        inputs = NamedTensors()
        for below, factory in factories.to_dict().items():
            inputs._add(below, factory.create_input(f"{path}.{below}".rpartition(".")[0]))
        self.part.inputs.insert(path, inputs.copy(), overwrite)
        return inputs

    def adopt(self, name: str, child: ModuleState) -> None:
        self.disown(name)
        for part in self._current_parts():
            part.reserve(name)
        self.children[name], child.scope = child, name

    def disown(self, name: str) -> None:
        if self.children.pop(name, None):
            for part in self._current_parts():
                for tree in part.factories, part.inputs:
                    if isinstance(tree._map.get(name), DotTree) and not tree[name].len_flat():
                        tree.pop(name)

    def _current_parts(self) -> list[Part]:
        return [self.parts[graph] for graph in context._graphs[-1:] if graph in self.parts]

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds `build`. A base class's `build` inside it adds no second scope."""
        nested, self.is_building = self.is_building, True
        try:
            self.records.update(self.own_records)
            with name_scope(self.scope) if self.scope and not nested else nullcontext():
                yield
        finally:
            self.is_building = nested

    def take(self, ancestors: tuple[ModuleState, ...] = ()) -> Part:
        """Give up its part in the current graph, with its children's parts as subtrees."""
        part = self.part
        del self.parts[context.graph]
        for name, child in self.children.items():
            if child is not self and child not in ancestors:
                below = child.take((*ancestors, self))
                _graft(part.factories, name, below.factories)
                _graft(part.inputs, name, below.inputs)
        return part


def _graft(tree: DotTree[V], name: str, subtree: DotTree[V]) -> None:
    if isinstance(place := tree._map.get(name), DotTree):
        place.update(subtree)


@contextmanager
def recording(graph: Graph) -> Iterator[GradientRecords]:
    """Collect the gradient graphs that are recorded while `graph` is built."""
    _open_records[graph] = GradientRecords()
    try:
        yield _open_records[graph]
    finally:
        del _open_records[graph]
