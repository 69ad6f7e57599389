"""The graphs that all layers, micro-batches and stages share."""

from collections.abc import Callable, Sequence

import replicasim as rs
from replicasim import Graph, Tensor, TensorSpec, ops
from replicasim._ir.tracing import input_like
from replicasim.models._parallel import recomputed_layer
from replicasim.models._parameters import parameters_of
from replicasim.models._plan import Mesh
from replicasim.models._transformer import Tensors, Transformer
from replicasim.ops._needed import needed

KINDS = ("embedding", "layer", "head")


def kind_of(part: str) -> str:
    return "layer" if part.startswith("layers.") else part


class Block:
    """One kind of part, differentiated. It saves only what cannot be given to it again."""

    def __init__(self, kind: str, model: Transformer, mesh: Mesh, tables: Tensors) -> None:
        tokens = TensorSpec((tables["read"].nelms * model.batch,), rs.int32)
        weights = parameters_of(mesh, kind)
        specs = {"x": tokens if kind == "embedding" else mesh.activation}
        specs |= {name: TensorSpec(p.shape, mesh.dtype) for name, p in weights.items()}
        specs |= {name: t.spec for name, t in tables.items() if name != "read"}
        if mesh.config.has_dropout:
            specs["samples"] = TensorSpec((model.batch,), rs.uint32)
            specs["depth"] = TensorSpec((), rs.int32)

        recompute = mesh.plan.recompute if kind == "layer" else "none"
        if recompute != "none" and not mesh.follows_megatron:
            self._graph = recomputed_layer(model, mesh, **specs)
        else:
            with mesh.ir.create_empty_graph(kind) as self._graph:
                own = {name: input_like(spec, name) for name, spec in specs.items()}
                rs.graph_output(getattr(model, kind)(own.pop("x"), own))
        self._inputs = dict(zip(specs, self._graph.inputs, strict=True))

        self._wanted = [*weights, *["x"] * (kind != "embedding")]
        required = [self._inputs[name] for name in self._wanted]
        self._gradient = rs.transforms.autodiff(self._graph, grads_required=required)
        # The forward tensors that the gradient reads, after the result's gradient.
        self._read = self._gradient.inputs[1:]
        self._kept = [t for t in self._read if t not in self._graph.inputs[1:]]
        # Neither graph writes to its inputs, so a call need not begin by copying them.
        for graph in (self._graph, self._gradient.graph):
            graph._by_ref_inputs.update(graph.inputs)
        # Megatron runs the whole layer again, where PyTorch stops at what the gradient reads.
        self._runs_again = recompute == "full" and mesh.follows_megatron
        self.saved = [specs["x"]] if self._runs_again else [t.spec for t in self._kept]

    def reads(self, name: str) -> bool:
        """Whether the backward pass needs the input of this name."""
        return self._runs_again or self._inputs[name] in self._read

    def forward(self, x: Tensor, given: Tensors) -> tuple[Tensor, list[Tensor]]:
        """The result, and the tensors to save for `backward`."""
        y, kept = self._call(x, given)
        return y, [x] if self._runs_again else kept

    def _call(self, x: Tensor, given: Tensors) -> tuple[Tensor, list[Tensor]]:
        call = ops.call_with_info(self._graph, x, [given[name] for name in [*self._inputs][1:]])
        return call.outputs[0], [call.graph_to_parent(t) for t in self._kept]

    def backward(self, g: Tensor, saved: Sequence[Tensor], given: Tensors) -> dict[str, Tensor]:
        """The gradients of the weights and of `x`, from that of the result."""
        if self._runs_again:
            y, saved = self._call(saved[0], given)
            needed(y)
        known = dict(zip(self._kept, saved, strict=True))
        known |= {own: given[name] for name, own in self._inputs.items() if name in given}
        gradients = ops.call(self._gradient.graph, g, [known[t] for t in self._read])
        return dict(zip(self._wanted, gradients, strict=True))


def graph_over(state: Tensors, name: str, fill: Callable[[dict[str, Tensor]], None]) -> Graph:
    """A graph that takes all of `state` by reference."""
    with rs.gir().create_empty_graph(name) as graph:
        fill({key: input_like(t, key, by_ref=True) for key, t in state.items()})
    return graph
