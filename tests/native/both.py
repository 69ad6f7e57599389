"""Running one function with native kernels and with NumPy's."""

import numpy as np

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate

NATIVE, NUMPY = {"native_kernels": True}, {"native_kernels": False}
FLOATS = [rs.float32, rs.float16, rs.bfloat16]
# The distance from 1 to the next number.
EPSILON = {rs.float32: 2.0**-23, rs.float16: 2.0**-10, rs.bfloat16: 2.0**-7}


def normal(seed, dtype, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype.as_numpy()) for shape in shapes]


def both(fn, *arrays):
    """Each result of `fn` in float64, paired with what NumPy's kernels give."""
    sides = (evaluate(fn, *arrays, options=options) for options in (NATIVE, NUMPY))
    lists = [side if isinstance(side, list) else [side] for side in sides]
    assert [(x.shape, x.dtype) for x in lists[0]] == [(x.shape, x.dtype) for x in lists[1]]
    return [(a.astype(float), b.astype(float)) for a, b in zip(*lists, strict=True)]


def with_gradients(fn):
    """A function that also gives the gradients, for a seed that is the result's sine."""

    def forward_and_back(*inputs):
        graph = rs.gir().create_graph(lambda *ts: fn(*ts), *inputs)
        info = rs.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *inputs)
        y = site.outputs[0]
        seed = rs.constant(np.sin(np.arange(y.nelms)).reshape(y.shape), y.dtype)
        return [y, *ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))]

    return forward_and_back


def schedule(fn, *arrays, options=NATIVE):
    """The steps of `fn`, without the transfers."""
    ir = rs.Ir()
    with ir.main_graph:
        result = fn(*(ops.host_load(rs.h2d_stream(x.shape, rs.dtype.as_dtype(x))) for x in arrays))
        for t in [result] if isinstance(result, rs.Tensor) else result:
            ops.host_store(rs.d2h_stream(t.shape, t.dtype), t)
    steps = rs.compile(ir, options).schedule()["steps"]
    return [step for step in steps if not step["op"].startswith("host_")]
