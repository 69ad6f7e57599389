"""Running a function of tensors through a real session."""

import numpy as np

import replicasim as rs
from replicasim import ops


def _load(array, leading):
    stream = rs.h2d_stream(array.shape[leading:], rs.dtype.as_dtype(array))
    return stream, ops.host_load(stream)


def store(t):
    """A new stream that `t` is stored to."""
    stream = rs.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def evaluate(fn, *arrays, replicas=1, options=None):
    """`fn` of the arrays, streamed in as tensors: an array, or a list if `fn` returns several.

    With several replicas, the arrays and the results have a leading axis for them.
    """
    arrays = [np.asarray(array) for array in arrays]
    ir = rs.Ir(replicas)
    with ir.main_graph:
        loads = [_load(array, int(replicas > 1)) for array in arrays]
        result = fn(*(t for _, t in loads))
        single = isinstance(result, rs.Tensor)
        streams = [store(t) for t in ([result] if single else result)]
    inputs = {stream: array for (stream, _), array in zip(loads, arrays, strict=True)}
    with rs.Session(ir, options=options) as session:
        outputs = session.run(inputs, downcast_inputs=False)
    return outputs[streams[0]] if single else [outputs[stream] for stream in streams]


def gradients(fn, *arrays, seed, wrt=None, replicas=1):
    """Autodiff's gradients of `sum(fn(*arrays) * seed)` in the arrays at the positions `wrt`."""

    def backward(seed, *inputs):
        graph = rs.gir().create_graph(lambda *ts: fn(*ts), *inputs)
        required = [graph.inputs[i] for i in (range(len(inputs)) if wrt is None else wrt)]
        info = rs.transforms.autodiff(graph, grads_required=required)
        site = ops.call_with_info(graph, *inputs)
        return ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))

    return evaluate(backward, seed, *arrays, replicas=replicas)


def check_gradients(fn, *arrays, wrt=None, step=1e-6, tolerance=1e-5):
    """Compare autodiff's gradients of `fn` with central differences. Use float64 arrays."""
    arrays = [np.array(array) for array in arrays]
    wrt = range(len(arrays)) if wrt is None else wrt
    ir = rs.Ir()
    with ir.main_graph:
        loads = [_load(array, 0) for array in arrays]
        result = store(fn(*(t for _, t in loads)))
    inputs = {stream: array for (stream, _), array in zip(loads, arrays, strict=True)}
    seed = np.random.default_rng(0).normal(size=result.shape).astype(result.dtype.as_numpy())

    with rs.Session(ir) as session:

        def loss_at(array, index, offset):
            original = array[index]
            array[index] = original + offset
            loss = np.sum(session.run(inputs, downcast_inputs=False)[result] * seed, dtype=float)
            array[index] = original
            return loss

        for position, found in zip(wrt, gradients(fn, *arrays, seed=seed, wrt=wrt), strict=True):
            array = arrays[position]
            expected = np.zeros(array.shape)
            for index in np.ndindex(array.shape):
                rise = loss_at(array, index, step) - loss_at(array, index, -step)
                expected[index] = rise / (2 * step)
            assert (found.shape, found.dtype) == (array.shape, array.dtype)
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
