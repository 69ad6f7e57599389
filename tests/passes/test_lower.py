"""The run, the profile and the estimate see one program."""

import tracemalloc
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.kernel_choice import native_kernels
from replicasim._program.storage import View
from replicasim._reports.recording import Recording
from replicasim._runtime.execute.replica import BoundReplica, group_keys
from replicasim._support import script_context
from replicasim.ops import collectives
from tests.harness import store
from tests.passes.programs import compiled, load

MATRIX, IMAGE, HEADS = (512, 512), (8, 16, 48, 48), (2, 4, 256, 64)


def training(dtype, layers=64, replicas=2, width=256):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        weights = [rs.variable(np.ones((width, width)), dtype) for _ in range(layers)]
        sums = [collectives.replicated_all_reduce(w * 2, "mean") for w in weights]
        for w, total in zip(weights, sums, strict=True):
            ops.scaled_add_(w, total, b=-0.5)
    return ir


def sharded(x):
    shard = collectives.replicated_reduce_scatter(x, "add", None, True)
    return collectives.replicated_all_gather(shard)


def seeds(*shape):
    return rs.constant(np.ones((*shape, 2), np.uint32))


LAYERS = {
    "matmul": (ops.matmul, MATRIX, MATRIX),
    "strided softmax": (lambda x: ops.softmax(ops.transpose_(x), 1), MATRIX),
    "gelu": (ops.gelu, MATRIX),
    "sum of many": (lambda *ts: ops.add_n(ts), *[MATRIX] * 6),
    "layer norm": (ops.layer_norm, MATRIX, (512,), (512,)),
    "rms norm": (ops.rms_norm, MATRIX, (512,)),
    "attention": (partial(ops.attention, causal=True), HEADS, HEADS, HEADS),
    "dropout": (lambda x: ops.dropout(x, seeds(), 0.5), MATRIX),
    "dropout by row": (lambda x: ops.dropout(x, seeds(512), 0.5), MATRIX),
    "embedding": (lambda x: ops.gather(x, rs.constant(np.zeros(2048, np.int32))), MATRIX),
    "convolution": (ops.conv, IMAGE, (16, 16, 3, 3)),
    "pooling": (partial(ops.max_pool, kernel_size=(2, 2)), IMAGE),
    "sharding": (sharded, MATRIX),
    "all-to-all": (partial(collectives.replicated_all_to_all, split_axis=1, concat_axis=0), MATRIX),
}


def with_gradient(dtype, layer, *shapes):
    ir = rs.Ir(2)
    with ir.main_graph:
        inputs = [rs.variable(np.ones(shape), dtype) for shape in shapes]
        graph = ir.create_graph(lambda *ts: layer(*ts), *inputs)
        info = rs.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *inputs)
        for g in ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site)):
            store(ops.sum(g))
    return ir


class Unconnected:
    """A group to bind against, for a program that is loaded but not run."""

    def bind(self, *arguments):
        return None


def allocated(program):
    """The bytes of the arrays that a replica holds once it has loaded the program."""
    groups = dict.fromkeys(group_keys(program), Unconnected())
    # Nothing runs, so the kernels need no real code.
    code = dict.fromkeys(native_kernels(program), bytes(1))
    tracemalloc.start()
    try:
        replica = BoundReplica(program, 0, groups, code=code)
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    finally:
        tracemalloc.stop()
    replica.release()
    return sum(trace.size for trace in traces)


def assert_estimate_is_allocated(ir, **options):
    compilation = rs.compile(ir, rs.Options(**options))
    estimated = compilation.estimate()["peak_memory_bytes"]
    assert estimated == pytest.approx(allocated(compilation._compiled.executable), rel=0.05)


@pytest.mark.parametrize("dtype", [rs.float32, rs.float16], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("native", [False, True], ids=["numpy", "native"])
def test_a_layers_estimated_memory_is_what_a_replica_allocates(native, layer, dtype):
    assert_estimate_is_allocated(with_gradient(dtype, *LAYERS[layer]), native_kernels=native)


@pytest.mark.parametrize("options", [{}, {"merge": False}, {"reproducible": True}], ids=str)
@pytest.mark.parametrize("dtype", [rs.float32, rs.bfloat16], ids=str)
def test_the_estimated_memory_of_training_is_what_a_replica_allocates(dtype, options):
    assert_estimate_is_allocated(training(dtype), **options)


@pytest.mark.parametrize("dtype", [rs.float32, rs.float16], ids=str)
def test_the_profiles_steps_are_the_schedules(dtype):
    ir, recording = training(dtype, width=16), Recording(0)
    with script_context.entered(listener=recording), rs.Session(ir) as session:
        session.run()
    totals, profiled = recording.totals[2], Counter()
    for place, index in totals.places.items():
        profiled[place.op] += totals.calls[index] // 2
    assert profiled == Counter(step["op"] for step in rs.compile(ir).schedule()["steps"])
    assert profiled == {"mul": 64, "MultiReplicatedAllReduce": 1, "fused_scaled_add": 1}


def parts(build, **options):
    steps = compiled(build, **options).run
    return [[part.op.label for part in step.parts] for step in steps if step.parts is not None]


def test_a_kernel_of_half_floats_is_widened_and_rounded_once():
    assert parts(lambda: store(ops.exp(load(dtype=rs.float16)))) == [["copy", "exp", "copy"]]
    assert parts(lambda: store(ops.exp(load()))) == []


def test_a_collective_is_its_packing_and_its_calls():
    assert parts(lambda: store(sharded(load(shape=(9,))))) == [
        ["pack", "message"],
        ["message", "unpack"],
    ]


def test_lowering_a_merged_collective_compares_no_member_with_every_other():
    def comparisons(layers):
        ir = training(rs.float32, layers, width=2)
        with patch.object(View, "__eq__", autospec=True, side_effect=View.__eq__) as equal:
            rs.compile(ir).memory()
        return equal.call_count

    assert 0 < comparisons(200) < 2.5 * comparisons(100)
