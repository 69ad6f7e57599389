"""Train through an op that is defined in Python. Run it as `python examples/custom_op.py`."""

import numpy as np

import replicasim as rs
from replicasim import ops

REPLICAS, BATCH, FEATURES = 2, 32, 4


@ops.custom_op(deterministic=True, elementwise=True)
def leaky_relu_grad(g, x, *, slope):
    return np.where(x > 0, g, slope * g)


@ops.custom_op(
    grad=lambda g, y, x, *, slope: leaky_relu_grad(g, x, slope=slope),
    deterministic=True,
    elementwise=True,
)
def leaky_relu(x, *, slope=0.01):
    return np.where(x > 0, x, slope * x)


def predict(x, w):
    return leaky_relu(x @ w, slope=0.2)


ir = rs.Ir(replication=REPLICAS)
with ir.main_graph:
    x_stream = rs.h2d_stream((BATCH, FEATURES), rs.float32)
    y_stream = rs.h2d_stream((BATCH, 1), rs.float32)
    x, y = ops.host_load(x_stream), ops.host_load(y_stream)
    w = rs.variable(np.zeros((FEATURES, 1), np.float32), name="w")

    forward = ir.create_graph(predict, x, w)
    backward = rs.transforms.autodiff(forward, grads_required=[forward.inputs[1]])
    site = ops.call_with_info(forward, x, w)
    error = (site.outputs[0] - y) / BATCH
    (gradient,) = ops.call(backward.graph, error, inputs_dict=backward.inputs_dict(site))
    ops.scaled_add_(w, ops.collectives.replicated_all_reduce(gradient, "mean"), b=-1.0)

rng = np.random.default_rng(0)
true_weights = np.array([[1], [-2], [0.5], [3]], np.float32)
with rs.Session(ir) as session:
    for _ in range(100):
        inputs = rng.standard_normal((REPLICAS, BATCH, FEATURES), np.float32)
        scores = inputs @ true_weights
        session.run({x_stream: inputs, y_stream: np.maximum(scores, 0.2 * scores)})

print("learned:", *(f"{weight:.2f}" for weight in session.get_tensor_data(w).flat))
