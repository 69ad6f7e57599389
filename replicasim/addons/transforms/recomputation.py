"""Gradient graphs that need no saved activations."""

from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.transforms._recompute import recomputed_with_inputs

__all__ = ["recompute_graph"]


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """`transforms.recompute_gradients` of a gradient graph, with the same named arguments."""
    info, inputs = recomputed_with_inputs(grad_graph.grad_graph_info)
    return GraphWithNamedArgs.from_grad_graph(info, grad_graph.args.remap(inputs))
