"""Calling a module as a graph of its own, from another's `build`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from replicasim._ir.tensor import Tensor
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.graph_cache import tensor_arguments
from replicasim.addons.variable_factory import NamedVariableFactories

if TYPE_CHECKING:
    from replicasim.addons.module import Module

Selection = Callable[[GraphWithNamedArgs], Iterable[Tensor]]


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
        built = self.module._build_graph(args, kwargs)
        self.var_factories, self.graph = self.module._unpacked(built)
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
