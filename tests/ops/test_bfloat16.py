"""Every op in bfloat16, against the same op in float32."""

import inspect
import math
import re
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives
from replicasim.ops import var_updates as updates
from tests.harness import evaluate, store
from tests.ops.basic_cases import assert_same
from tests.processes import execute

M, ROW, IMAGE, FILTER = (3, 4), (4,), (1, 2, 4, 4), (2, 2, 2, 2)


def ints(*values):
    return rs.constant(np.array(values, np.int32))


def seed():
    return rs.constant(np.array([1, 2], np.uint32))


def takes(*names):
    """The public ops whose required arguments are these."""
    for module in ops, updates:
        for name in module.__all__:
            if inspect.isfunction(op := getattr(module, name)):
                parameters = inspect.signature(op).parameters.values()
                if tuple(p.name for p in parameters if p.default is p.empty) == names:
                    yield name, op


def through_float8(x):
    scale = rs.constant(1, rs.int32)
    return ops.pow2scale_cast_from_fp8(
        ops.pow2scale_cast_to_fp8(x, scale, rs.float8_143), scale, x.dtype
    )


# A name, then the function and the shapes of its arguments.
CASES = {
    **{name: (op, M) for name, op in takes("t")},
    **{name: (op, (4, 4), ROW) for name, op in takes("lhs", "rhs")},
    **{name: (op, M, M) for name, op in [*takes("t", "X"), *takes("X", "Y")]},
    **{name: (partial(op, f=0.3), M, M) for name, op in takes("t", "X", "f")},
    "accumulate_mean_": (updates.accumulate_mean_, M, M, ()),
    "accumulator_scale_": (partial(updates.accumulator_scale_, f=0.3), M),
    "adam_updater": (partial(updates.adam_updater, weight_decay=None), M, M),
    "adam_var_update": (partial(updates.adam_var_update, learning_rate=0.3), M, M, (), ()),
    "adamax_updater": (
        lambda m, v: updates.adamax_updater(m, v, time_step=ops.init((), rs.float32)),
        M,
        M,
    ),
    "add_n": (lambda *ts: ops.add_n(ts), M, M),
    "all_reduce": (lambda *ts: collectives.all_reduce(ts, [0, 0, 0])[0], M, M, M),
    "attention": (partial(ops.attention, causal=True), *[(2, 3, 4)] * 3),
    "average_pool": (partial(ops.average_pool, kernel_size=(2, 2)), IMAGE),
    "batch_norm_inference": (ops.batch_norm_inference, IMAGE, *[(2,)] * 4),
    "broadcast_to": (partial(ops.broadcast_to, shape=M), ROW),
    "cast": (lambda x: ops.cast(ops.cast(x, rs.float16), x.dtype), M),
    "cast to integers": (partial(ops.cast, data_type=rs.int32), M),
    "clip": (partial(ops.clip, min=0.75, max=1.5), M),
    "concat": (lambda *ts: ops.concat(ts), M, M),
    "conv": (ops.conv, IMAGE, FILTER),
    "conv_transpose": (ops.conv_transpose, IMAGE, FILTER),
    "custom_op": (ops.custom_op(lambda x: x * x, grad=lambda g, y, x: 2 * g * x), M),
    "dropout": (lambda x: ops.dropout(x, seed(), 0.3), M),
    "dynamic_slice": (lambda x: ops.dynamic_slice(x, ints(1), [0], [2], False), M),
    "dynamic_update": (lambda x, y: ops.dynamic_update(x, ints(1), y, [0], [1], False), M, (1, 4)),
    "einsum": (partial(ops.einsum, "ij,kj->ik"), M, M),
    "float8": (through_float8, M),
    "gather": (lambda x: ops.gather(x, ints(2, 0, 2)), M),
    "greater": (ops.greater, M, M),
    "group_norm": (partial(ops.group_norm, num_groups=2), IMAGE, (2,), (2,)),
    "groupedgather": (lambda x: ops.groupedgather(x, ints([1], [0], [1]), 1, 3), M),
    "histogram": (partial(ops.histogram, levels=[0.75, 1.5], absolute_of_input=True), M),
    "increment_mod": (partial(ops.increment_mod, increment=0.3, modulus=1.1), M),
    "init": (lambda x: ops.init(M, x.dtype), M),
    "interpolate": (partial(ops.interpolate, scale_factor=(1, 1, 2, 2)), IMAGE),
    "interpolate linearly": (
        partial(ops.interpolate, scale_factor=(1, 1, 2, 1.5), mode="linear"),
        IMAGE,
    ),
    "lamb_updater": (partial(updates.lamb_updater, weight_decay=0.1), M, M, M),
    "layer_norm": (ops.layer_norm, M, ROW, ROW),
    "less": (ops.less, M, M),
    "max_pool": (partial(ops.max_pool, kernel_size=(2, 2)), IMAGE),
    "maximum": (ops.maximum, M, M),
    "minimum": (ops.minimum, M, M),
    "nll_loss": (lambda p: ops.nll_loss(p, ints(1, 3, 0)), M),
    "nll_loss_with_softmax_grad": (
        lambda p: ops.nll_loss_with_softmax_grad(p, ints(1, 3, 0))[1],
        M,
    ),
    "onehot": (lambda values: ops.onehot(ints(1, 0), rs.constant(3), values, 1), (2,)),
    "pad": (partial(ops.pad, pad_width=1, constant_values=0.3), M),
    "pow": (ops.pow, M, M),
    "random_normal": (lambda x: ops.random_normal(seed(), M, dtype=x.dtype), M),
    "random_uniform": (lambda x: ops.random_uniform(seed(), M, dtype=x.dtype), M),
    "reshape": (partial(ops.reshape, shape=(2, 6)), M),
    "rms_norm": (ops.rms_norm, M, ROW),
    "roi_align": (
        lambda x: ops.roi_align(x, rs.constant([[0, 0.5, 3, 2]], x.dtype), ints(0), (2, 2), 1, 2),
        IMAGE,
    ),
    "rotary_embedding": (
        lambda x: ops.rotary_embedding(x, *ops.rotary_tables(ints(0, 1, 5), 4)),
        M,
    ),
    "scaled_add with factors": (partial(ops.scaled_add, a=0.3), M, M),
    "scatter": (lambda x, y: ops.scatter(x, ints([2, 0, 1, 1]), y), M, (1, 4)),
    "scatter_reduce": (
        lambda x: ops.scatter_reduce(x, ints(1, 0, 1, 1), "sum", axis_size=2),
        ROW,
    ),
    "shaped_dropout": (lambda x: ops.shaped_dropout(x, seed(), ROW, 0.3), M),
    "softmax": (partial(ops.softmax, axis=1), M),
    "sparse_accumulate_": (lambda x, y: updates.sparse_accumulate_(x, y, ints(2, 0, 2)), M, M),
    "split": (lambda x: ops.split(x, 2, 1)[1], M),
    "stack": (lambda *ts: ops.stack(ts), M, M),
    "subsample": (partial(ops.subsample, strides=[2, 3]), M),
    "tied_gather": (lambda x: ops.tied_gather(x, ints(2, 0, 2)), M),
    "topk": (lambda x: ops.topk(x, 2, 1, True, True)[0], M),
    "where": (lambda x, y: ops.where(ops.greater(x, y), x, y), M, M),
}
NO_GRADIENT = re.compile(
    r".*_|.*updater|(adam|arg|is|logical|random).*|equal|greater|less|detach|float8|histogram|init"
    r"|batch_norm_inference|nll_loss_with_softmax_grad|cast to integers"
)


def inputs_for(shapes):
    """Different values from 0.5 to 2, which bfloat16 holds exactly."""
    rng = np.random.default_rng(0)
    values = np.concatenate([np.arange(128, 256) / 256, np.arange(128, 256) / 128])
    return [rng.choice(values, shape, replace=False) for shape in shapes]


def in_both(fn, shapes):
    """What `fn` returns in bfloat16, beside what it returns in float32."""
    arrays = inputs_for(shapes)
    count = len(arrays)
    results = evaluate(
        lambda *ts: [*fn(*ts[:count]), *fn(*ts[count:])],
        *(x.astype(dtype) for dtype in (bfloat16, np.float32) for x in arrays),
    )
    return zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True)


@pytest.mark.parametrize("name", CASES)
def test_an_op_computes_in_float32_and_rounds_once(name):
    op, *shapes = CASES[name]
    ((found, wide),) = in_both(lambda *ts: [op(*ts)], shapes)
    rounds = wide.dtype == np.float32 and name != "lamb_square"
    assert_same(found, wide.astype(bfloat16) if rounds else wide)


@pytest.mark.parametrize("name", [name for name in CASES if not NO_GRADIENT.fullmatch(name)])
def test_a_gradient_is_near_that_of_float32(name):
    op, *shapes = CASES[name]

    def gradients(*ts):
        graph = rs.gir().create_graph(lambda *ts: op(*ts), *ts)
        info = rs.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *ts)
        y = site.outputs[0]
        g = rs.constant((np.arange(y.nelms).reshape(y.shape) % 5 + 1) / 4, y.dtype)
        return ops.call(info.graph, g, inputs_dict=info.inputs_dict(site))

    pairs = list(in_both(gradients, shapes))
    assert pairs
    for found, wide in pairs:
        assert found.dtype == bfloat16
        # A gradient may be several ops, and each rounds.
        np.testing.assert_allclose(found.astype(np.float32), wide, atol=abs(wide).max() / 50)


def test_tests_and_selections_treat_special_values_as_float32_does():
    special = [np.nan, np.inf, -np.inf, -0.0, 0.0, 2.0**-133, -3e38]
    x, y = np.array(np.meshgrid(special, special), bfloat16)

    def program(x, y):
        tests = [ops.isnan, ops.isinf, ops.isfinite, ops.logical_not, ops.clip, ops.argmax]
        tests += [partial(ops.histogram, levels=[-1, 0, 1], absolute_of_input=False)]
        pairs = [ops.equal, ops.greater, ops.logical_and, ops.logical_or, ops.maximum]
        return [op(x) for op in tests] + [op(x, y) for op in pairs]

    expected = evaluate(program, x.astype(np.float32), y.astype(np.float32))
    for found, wide in zip(evaluate(program, x, y), expected, strict=True):
        assert_same(found.astype(wide.dtype), wide)


@pytest.mark.parametrize("x", [1 + 2.0**-8 + 2.0**-40, 2**30 + 2**22 + 1])
def test_wide_numbers_are_not_rounded_to_float32_on_the_way(x):
    above = 2.0 ** math.floor(math.log2(x)) * (1 + 2.0**-7)
    cast, constant = evaluate(lambda t: [ops.cast(t, rs.bfloat16), rs.constant(x, rs.bfloat16)], x)
    assert float(cast) == float(constant) == above


def test_collectives_move_it_as_they_do_float32():
    def program(x):
        return [
            collectives.replicated_all_gather(x),
            collectives.replicated_all_to_all(x, 1, 0),
            collectives.replicated_broadcast(x, 1),
            collectives.replicated_permute(x, [(0, 1)]),
            collectives.replicated_reduce_scatter(x, "mean", axis=1),
            collectives.replicated_slice(x, 1),
        ]

    (x,) = inputs_for([(2, *M)])
    results, expected = (evaluate(program, x.astype(d), replicas=2) for d in (bfloat16, np.float32))
    for found, wide in zip(results, expected, strict=True):
        assert_same(found, wide.astype(bfloat16))


def test_it_prints_as_a_float(capfd):
    evaluate(lambda x: ops.print_tensor(x, "x", digits=2), np.array([1.5, 1 / 3], bfloat16))
    assert "x: [1.5  0.33]" in capfd.readouterr().err


def as_torch(array):
    torch = pytest.importorskip("torch")
    # Not contiguous, and part of an autograd graph.
    return torch.tensor(array.T.astype(np.float32), requires_grad=True).bfloat16().T


def through_safetensors(array):
    files = pytest.importorskip("safetensors.numpy")
    with tempfile.NamedTemporaryFile() as file:
        files.save_file({"x": array}, file.name)
        return files.load_file(file.name)["x"]


@pytest.mark.parametrize("given", [np.asarray, as_torch, through_safetensors])
def test_data_goes_into_streams_variables_and_remote_buffers(given):
    data = inputs_for([(2, 5)])[0].astype(bfloat16)
    ir = rs.Ir(2)
    with ir.main_graph:
        stream = rs.h2d_stream((5,), rs.bfloat16)
        v = rs.variable(given(data))
        sharded, shard = rs.replica_sharded_variable(given(data))
        buffer = rs.remote_buffer((5,), rs.bfloat16)
        ops.remote_store(buffer, 0, ops.host_load(stream))
        whole = collectives.replicated_all_gather(shard)
        results = [store(t) for t in (ops.remote_load(buffer, 0), v - given(data), whole)]
    with rs.Session(ir) as session:
        session.write_variable_data(v, given(data + data))
        outputs = session.run({stream: given(data)})
        assert_same(session.get_tensor_data(sharded), data)
    for result, expected in zip(results, [data, [data] * 2, [data] * 2], strict=True):
        assert_same(outputs[result], np.array(expected))


def test_a_torch_tensor_takes_an_output():
    torch = pytest.importorskip("torch")
    ir, out = rs.Ir(), torch.zeros(2, dtype=torch.bfloat16)
    with ir.main_graph:
        stream = store(rs.constant([1.5, -3], rs.bfloat16))
    with rs.Session(ir) as session:
        session.run_with_outputs({}, {stream: out})
    assert out.tolist() == [1.5, -3]


def test_a_model_file_opens_in_a_process_that_has_not_met_bfloat16(tmp_path):
    files = pytest.importorskip("safetensors.numpy")
    files.save_file({"x": np.array([1.5], bfloat16)}, tmp_path / "x")
    script = "from replicasim.models._checkpoint import open_tensors; import sys\n"
    script += "print(open_tensors(sys.argv[1])[0].get_tensor('x').tolist())"
    assert execute(sys.executable, "-c", script, str(tmp_path / "x")).stdout == "[1.5]\n"
