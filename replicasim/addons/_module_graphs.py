"""Making a module into a graph of its own, and calling that from another's `build`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from replicasim._ir import tracing
from replicasim._ir.context import context
from replicasim._ir.tensor import Tensor
from replicasim.addons._gradient_records import HAND_WRITTEN
from replicasim.addons._module_state import Built, recording
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.graph_cache import call_key, tensor_arguments
from replicasim.addons.variable_factory import NamedVariableFactories
from replicasim.transforms._rewrite import discard

if TYPE_CHECKING:
    from replicasim.addons.module import Module

Selection = Callable[[GraphWithNamedArgs], Iterable[Tensor]]


def build_graph(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Built:
    state = module._module_state
    cache = {} if state.cache is None else state.cache
    key = None if state.cache is None else call_key(module, args, kwargs)
    if key not in cache:
        arguments = tracing.bind_arguments(module, *args, **kwargs)
        graph = context.ir.create_empty_graph(tracing.graph_name(module))
        with graph, recording(graph) as records:
            try:
                tracing.trace(module.build, arguments)
            except Exception:
                discard(graph)
                raise
            cache[key] = Built(graph, state.take(), records, len(graph.outputs))
        if module.implements_grad_graph:
            HAND_WRITTEN.add(graph)
    # A graph that is being built will call this one.
    if state.records is not state.own_records:
        state.records.update(cache[key].records)
    return cache[key]


def unpacked(module: Module, built: Built) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """New trees, so that a caller's changes do not reach the cache."""
    part = built.part
    graph = GraphWithNamedArgs(
        built.graph, part.inputs.copy(), None, module, part.aux, built.records
    )
    return part.factories.copy(), graph


@dataclass(eq=False)
class ModuleCall:
    parent: Module
    module: Module
    name: str
    autodiff: str
    grads_provided: Selection | None
    grads_required: Selection | None
    # These are set by a call.
    graph: GraphWithNamedArgs = field(init=False, repr=False)
    var_factories: NamedVariableFactories = field(init=False, repr=False)
    n_outputs_pre_autodiff: int = field(init=False, repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        built = build_graph(self.module, args, kwargs)
        self.var_factories, self.graph = unpacked(self.module, built)
        self.n_outputs_pre_autodiff = built.outputs
        variables = self.parent.add_variable_inputs(self.name, self.var_factories)
        left_to_caller = self.autodiff == "auto" and not self.module.implements_grad_graph
        if self.autodiff != "none" and not left_to_caller:
            self.parent.called_graphs_grad_info.add(self.graph, self._gradient_graph())
        outputs = self.graph.bind(variables).call(tensor_arguments(self.module, args, kwargs))
        return outputs[: built.outputs]

    def _gradient_graph(self) -> GraphWithNamedArgs:
        graph = self.graph
        # A cached graph may have gained outputs at an earlier call.
        own = graph.graph.outputs[: self.n_outputs_pre_autodiff]
        provided = self.grads_provided(graph) if self.grads_provided else own
        required = self.grads_required(graph) if self.grads_required else None
        return graph.autodiff(provided, required, method=self.autodiff)
