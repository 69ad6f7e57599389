"""Single layers, forward and backward, with the gradient of every operand.

OPENBLAS_NUM_THREADS=1 python -m replicasim run --profile benchmarks/jobs/layers.py swiglu-float16
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import replicasim as rs
from replicasim import ops

ATTENTION_SCALE = 64**-0.5
PROFILED_RUNS = 50


def _attention(q, k, v):
    return ops.softmax(q @ k.transpose((0, 2, 1)) * ATTENTION_SCALE, axis=-1) @ v


class Layer(NamedTuple):
    forward: Callable[..., rs.Tensor]
    operands: list[tuple[int, ...]]
    result: tuple[int, ...]
    dtypes: tuple[str, ...] = ("float32", "bfloat16")


_ALL = ("float32", "float16", "bfloat16")
LAYERS = {
    "swiglu": Layer(lambda gate, up: ops.swish(gate) * up, [(512, 2048)] * 2, (512, 2048), _ALL),
    "layer-norm": Layer(
        lambda x, w, b: ops.layer_norm(x, w, b), [(2048, 512), (512,), (512,)], (2048, 512), _ALL
    ),
    "gelu": Layer(lambda x: ops.gelu(x), [(512, 2048)], (512, 2048)),
    "attention": Layer(_attention, [(16, 256, 64)] * 3, (16, 256, 64)),
    "conv": Layer(
        lambda x, w: ops.conv(x, w, padding=(1, 1, 1, 1)),
        [(16, 32, 32, 32), (64, 32, 3, 3)],
        (16, 64, 32, 32),
    ),
    "max-pool": Layer(
        lambda x: ops.max_pool(x, (2, 2), stride=(2, 2)), [(16, 64, 32, 32)], (16, 64, 16, 16)
    ),
}


class Case(NamedTuple):
    layer: str
    dtype: str

    def arrays(self) -> list[np.ndarray]:
        """The operands, and then the gradient of the result."""
        rng, layer = np.random.default_rng(0), LAYERS[self.layer]
        arrays = [rng.standard_normal(s, np.float32) for s in (*layer.operands, layer.result)]
        if self.layer == "max-pool":
            # The sides treat ties differently. These differ within a window, even in 8 bits.
            corners = np.tile([[0, 1], [2, 3]], (16, 16))
            arrays[0] = (4 * rng.integers(-32, 32, arrays[0].shape) + corners) / 64
        return [array.astype(getattr(rs, self.dtype).as_numpy()) for array in arrays]


CASES = {f"{name}-{d}": Case(name, d) for name, layer in LAYERS.items() for d in layer.dtypes}


class Prepared(NamedTuple):
    """A layer whose operands are in memory."""

    step: Callable[[], object]
    # Takes a step, and gives the result and the gradients in float32.
    values: Callable[[], list[np.ndarray]]


@contextmanager
def prepared(case: Case) -> Iterator[Prepared]:
    def save(copies: list[rs.TensorByRef], results: list[rs.Tensor]) -> None:
        for copy, result in zip(copies, results, strict=True):
            ops.var_updates.copy_var_update_(copy, result)

    def skip(copies: list[rs.TensorByRef], results: list[rs.Tensor]) -> None:
        pass

    ir, dtype = rs.Ir(), getattr(rs, case.dtype)
    with ir.main_graph:
        *operands, d_result = [rs.variable(array, dtype) for array in case.arrays()]
        forward = ir.create_graph(LAYERS[case.layer].forward, *operands)
        backward = rs.transforms.autodiff(forward)
        call = ops.call_with_info(forward, *operands)
        back = ops.call_with_info(backward.graph, d_result, inputs_dict=backward.inputs_dict(call))
        gradients = backward.fwd_parent_ins_to_grad_parent_outs(call, back)
        results = [call.outputs[0], *(gradients[operand] for operand in operands)]

        # Any run may ask for the results, so every run computes them, but a timed one copies none.
        wanted = rs.h2d_stream((), rs.bool, name="wanted")
        copies = [rs.variable(np.zeros(t.shape, dtype.as_numpy()), dtype) for t in results]
        branches = [ir.create_graph(branch, copies, results) for branch in (save, skip)]
        inputs = [*copies, *results]
        ops.conditional(ops.host_load(wanted), *branches, then_inputs=inputs, else_inputs=inputs)

    with rs.Session(ir, weights_to_host_on_exit=False) as session:

        def values() -> list[np.ndarray]:
            session.run({wanted: np.array(True)})
            return [session.get_tensor_data(copy).astype(np.float32) for copy in copies]

        unwanted = {wanted: np.array(False)}
        yield Prepared(lambda: session.run(unwanted), values)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CASES:
        sys.exit(f"Name one of these cases: {', '.join(CASES)}.")
    with prepared(CASES[sys.argv[1]]) as layer:
        for _ in range(PROFILED_RUNS):
            layer.step()
