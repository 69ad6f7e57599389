"""Building a gradient graph from a module's `build_grad`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

from replicasim._ir import tracing
from replicasim._ir.context import context
from replicasim._ir.graph import Graph, graph_output
from replicasim._ir.node import check_in_graph
from replicasim._ir.tensor import Tensor
from replicasim._support.words import counted
from replicasim.addons._gradient_records import Saved
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.utils import duplicate_items
from replicasim.ops._control.call_sites import extend_calls
from replicasim.transforms import GradGraphInfo
from replicasim.transforms._rewrite import discard


class _View(MutableMapping[Any, Any]):
    """A dict whose subclasses guard its reads and writes."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._values[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class ForwardAux(_View):
    def __getitem__(self, key: Any) -> NoReturn:
        raise RuntimeError(f"aux[{key!r}] can be read only inside build_grad.")


class BackwardAux(_View):
    def __init__(self, saved: Saved, graph: Graph) -> None:
        super().__init__(dict(saved))
        self._graph = graph
        # The gradient graph's input for each forward tensor that has been read.
        self.inputs: dict[Tensor, Tensor] = {}

    def __getitem__(self, key: Any) -> Any:
        value = self._values[key]
        if not isinstance(value, Tensor) or value in self._graph:
            return value
        if value not in self.inputs:
            with self._graph:
                self.inputs[value] = tracing.input_like(value, str(key))
        return self.inputs[value]


class VariableGradients(_View):
    def __init__(self, variables: dict[str, Tensor]) -> None:
        super().__init__({})
        self._variables = variables

    def __setitem__(self, path: str, gradient: Any) -> None:
        if not isinstance(gradient, Tensor):
            raise TypeError(f"var_grad[{path!r}] must be a Tensor, not {type(gradient).__name__}.")
        if path not in self._variables:
            raise KeyError(f"{path!r} is not among the variables {list(self._variables)}.")
        wanted = self._variables[path]
        if (gradient.shape, gradient.meta_shape) != (wanted.shape, wanted.meta_shape):
            raise ValueError(f"'{path}' is {wanted.spec}, but its gradient is {gradient.spec}.")
        self._values[path] = gradient


class NoVariableGradients(_View):
    def __init__(self) -> None:
        pass

    @property
    def _values(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("var_grad can be used only inside build_grad.")


class Backward:
    """One run of `build_grad`. The forward graph is changed only if it succeeds."""

    aux: BackwardAux

    def __init__(
        self,
        build_grad: Callable[..., Any],
        forward: GraphWithNamedArgs,
        provided: Iterable[Tensor] | None,
        required: Iterable[Tensor] | None,
    ) -> None:
        self._build_grad, self._name = build_grad, tracing.graph_name(build_grad)
        for p in inspect.signature(build_grad).parameters.values():
            if p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                raise TypeError(
                    f"{self._name} must have a plain parameter for each gradient, "
                    f"but '{p.name}' is {p.kind.description}."
                )
        self._forward, self._saved = forward.graph, forward._aux
        inputs, outputs = self._forward.inputs, self._forward.outputs
        provided = outputs[: self._saved.own_outputs] if provided is None else provided
        self._provided = _among("grads_provided", provided, "output", outputs)
        self._required = _among("grads_required", required, "input", inputs)
        self._paths = {t: path for path, t in forward.args.to_dict().items()}
        self.var_grad = VariableGradients(forward.args.named_tensors)

    def build(self) -> GradGraphInfo:
        forward, saved = self._forward, self._saved
        tensors = {f"aux[{key!r}]": t for key, t in saved.items() if isinstance(t, Tensor)}
        check_in_graph(forward, **tensors)
        arguments = tracing.bind_arguments(self._build_grad, *self._provided)
        graph = forward.ir.create_empty_graph(self._name)
        self.aux = BackwardAux(saved, graph)
        try:
            with context._changed(_graphs=(graph,), _scopes=()):
                tracing.trace(self._build_grad, arguments)
                required = self._finish_outputs(graph)
        except Exception:
            discard(graph)
            raise
        if saved.own_outputs is None:
            saved.own_outputs = len(forward._outputs)
            forward._outputs += tensors.values()
            extend_calls(forward)
        return GradGraphInfo._create(graph, forward, self._provided, self.aux.inputs, required, {})

    def _finish_outputs(self, graph: Graph) -> list[Tensor]:
        """Check the results, and add the variables' gradients. Returns whose they all are."""
        returned = [t for t in self._required if t not in self._paths]
        variables = [t for t in self._required if t in self._paths]
        if len(graph.outputs) != len(returned):
            raise RuntimeError(
                f"{self._name} returned {counted(len(graph.outputs), 'gradient')}, but must return "
                f"those of {[t.name for t in returned]}. Variables' gradients go in var_grad."
            )
        for t, gradient in zip(returned, graph.outputs, strict=True):
            if gradient.shape != t.shape:
                raise ValueError(
                    f"'{t.name}' has the shape {t.shape}, "
                    f"but {self._name} returned a gradient of shape {gradient.shape}."
                )
        for path in map(self._paths.get, variables):
            if path not in self.var_grad:
                raise RuntimeError(
                    f"{self._name} did not set var_grad['{path}'], which is required."
                )
            graph_output(self.var_grad[path])
        return returned + variables


def _among(
    name: str, given: Iterable[Tensor] | None, kind: str, allowed: Sequence[Tensor]
) -> list[Tensor]:
    tensors = list(allowed if given is None else given)
    for t in tensors:
        if t not in allowed:
            raise ValueError(f"{name} holds {t}, which is not an {kind} of the forward graph.")
    if repeated := duplicate_items(tensors):
        raise ValueError(f"{name} holds {repeated[0]} more than once.")
    return tensors
