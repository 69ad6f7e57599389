"""Recomputation gives the same gradients from fewer saved tensors."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from replicasim.transforms import autodiff, checkpoint, recompute, recompute_gradients
from tests.harness import evaluate, gradients, store
from tests.ops.nn_checks import normal
from tests.passes.programs import compiled, exchanges, labels, load

X, W, SEED = normal(4, 4), normal(4, 4, seed=1), np.uint32([1, 2])
SPEC = rs.TensorSpec((4, 4), rs.float32)


def graph_of(fn, *inputs):
    return rs.gir().create_graph(lambda *ts: fn(*ts), *inputs)


def called(fn, *inputs):
    return ops.call(graph_of(fn, *inputs), *inputs)[0]


def layer(x, w):
    return x + ops.gelu(ops.sin(x @ w) * 2) @ w


def plainly(fn, *args, keep=()):
    return fn(*args)


def noisy(x, w, seed):
    heads = ops.dropout(layer(x, w), ops.split_random_seed(seed)[0], 0.5)[None]
    return ops.attention(heads, heads, heads, dropout=0.25, seed=seed)[0]


def branching(wrap, x, w):
    taken = graph_of(partial(wrap, layer), x, w)
    sign = ops.greater(ops.sum(x * x), rs.constant(0, x.dtype))
    return ops.conditional(sign, taken, graph_of(ops.mul, x, w), [x, w], [x, w])[0]


def looping(wrap, x, w):
    return ops.repeat(graph_of(partial(wrap, layer), x, w), 3, x, w)[0]


MODELS = {
    "layers": lambda wrap, x, w, _: wrap(layer, wrap(layer, x, w), w),
    "one tensor twice": lambda wrap, x, w, _: wrap(layer, x, x) * w,
    "kept ops": lambda wrap, x, w, _: wrap(layer, x, w, keep=["matmul"]),
    "random ops": lambda wrap, *ts: wrap(noisy, *ts),
    "kept attention": lambda wrap, *ts: wrap(noisy, *ts, keep="attention"),
    "nested": lambda wrap, x, w, _: wrap(lambda x, w: layer(wrap(layer, x, w), w), x, w),
    "around a call": lambda wrap, x, w, _: wrap(partial(called, layer), x, w),
    "kept in a call": lambda wrap, x, w, _: wrap(partial(called, layer), x, w, keep="sin"),
    "in a loop": lambda wrap, x, w, _: looping(wrap, x, w),
    "around a loop": lambda wrap, x, w, _: wrap(partial(looping, plainly), x, w),
    "in a branch": lambda wrap, x, w, _: branching(wrap, x, w),
    "around a branch": lambda wrap, x, w, _: wrap(partial(branching, plainly), x, w),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_gradients_are_unchanged(model):
    found, expected = (
        gradients(partial(model, wrap), X, W, SEED, seed=normal(4, 4, seed=2), wrt=[0, 1])
        for wrap in (checkpoint, plainly)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-11)


def train(graph, *inputs, info=None):
    info = info or autodiff(graph)
    site = ops.call_with_info(graph, *inputs)
    return ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site))


def program_of(make_graph, shape=(4, 4)):
    def build():
        x, w = load("x", shape), load("w", (shape[1], shape[1]))
        for t in train(make_graph(x, w), x, w):
            store(t)

    return compiled(build, replicas=2)


def runs(make_graph):
    return Counter(labels(program_of(make_graph)))


def test_only_inputs_and_kept_tensors_are_saved_and_the_original_is_unchanged():
    with rs.Ir().main_graph:
        graph = graph_of(layer, SPEC, SPEC)
        lean, some = recompute(graph), recompute(graph, graph.get_tensor(f"{graph.id}/sin_out"))
        assert autodiff(lean).inputs == (*lean.outputs, *lean.inputs)
        autodiff(some)
    assert len(graph.outputs) == len(lean.outputs) == 1
    assert [t.name for t in some.outputs[1:]] == ["sin_out"]


@pytest.mark.parametrize("fn", [layer, partial(called, partial(called, layer))])
def test_kept_ops_do_not_run_again(fn):
    counts = runs(lambda x, w: recompute(graph_of(fn, x, w), keep="matmul"))
    assert (counts["matmul"], counts["sin"]) == (6, 2)


def test_ops_that_the_gradient_does_not_need_do_not_run_again():
    counts = runs(lambda x, w: recompute(graph_of(layer, x, w)))
    assert (counts["matmul"], counts["sin"]) == (7, 2)


def test_a_kept_op_keeps_what_its_gradient_reuses():
    def make(x, w):
        graph = graph_of(lambda x, w: ops.attention(x[None], w[None], w[None]), x, w)
        return recompute(graph, graph.get_tensor(f"{graph.id}/attention_out"))

    assert runs(make)["attention"] == 1


def parallel_layer(x, w):
    return layer(ops.collectives.replicated_all_reduce(x), w)


@pytest.mark.parametrize("layer", [layer, parallel_layer])
def test_peak_memory_falls(layer):
    def model(wrap, x, w, outputs=None):
        for _ in range(12):
            x = wrap(layer, x, w)
            if outputs is not None:
                outputs.append(x)
        return x

    def keeping_outputs(x, w):
        outputs = []
        return recompute(graph_of(partial(model, plainly, outputs=outputs), x, w), outputs)

    def peak(make_graph):
        return program_of(make_graph, (2**16, 8)).memory.temporary_bytes / 2**21

    # In tensors: a layer saves four, or one if it is recomputed, and then one layer is at work.
    assert peak(partial(graph_of, partial(model, plainly))) >= 4 * 12
    assert peak(partial(graph_of, partial(model, checkpoint))) <= 12 + 10
    assert peak(keeping_outputs) <= 12 + 10


def test_a_loop_stashes_only_the_inputs_of_a_recomputed_body():
    with rs.Ir().main_graph:
        body = recompute(graph_of(layer, SPEC, SPEC))
        graph = graph_of(lambda x, w: ops.repeat(body, 5, x, w), SPEC, SPEC)
        autodiff(graph)
    assert [t.shape for t in graph.outputs] == [(4, 4), (5, 4, 4)]


def reduced(x, w):
    return ops.sin(ops.collectives.replicated_all_reduce(x @ w))


def test_collectives_run_again_unless_kept():
    def reductions(**options):
        program = program_of(lambda x, w: recompute(graph_of(reduced, x, w), **options))
        return sum(map(len, exchanges(program)))

    assert reductions() == reductions(keep="replicated_all_reduce") + 1


def test_gradients_through_collectives_are_unchanged():
    def both(x, w):
        return [
            g
            for wrap in (checkpoint, plainly)
            for g in train(graph_of(partial(wrap, reduced), x, w), x, w)
        ]

    found = evaluate(both, normal(2, 4, 4), normal(2, 4, 4, seed=1), replicas=2)
    np.testing.assert_array_equal(found[:2], found[2:])


def test_check_follows_equality_through_recomputation():
    def findings(reduce):
        ir = rs.Ir(2)
        with ir.main_graph:
            x, w = load("x", (4, 4)), rs.variable(W, rs.float32, "w")
            w += reduce(train(recompute(graph_of(layer, x, w)), x, w)[1])
        return rs.check(ir)

    assert not findings(ops.collectives.replicated_all_reduce)
    assert findings(ops.identity)


def test_what_cannot_run_twice_is_saved():
    draw = ops.custom_op(
        lambda x: np.random.default_rng().random(x.shape), name="draw", deterministic=False
    )

    def model(x):
        return checkpoint(lambda x: x * draw(ops.detach(x)), x)

    def both(x):
        info = autodiff(graph := graph_of(model, x))
        site = ops.call_with_info(graph, x)
        return site.outputs[0], *ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))

    np.testing.assert_array_equal(*evaluate(both, X))
    assert (
        runs(lambda x, w: recompute(graph_of(lambda x, w: x * w * load("y"), x, w)))["host_load"]
        == 3
    )


def test_checkpoint_keeps_the_structure_of_arguments_and_results():
    def fn(x, weights, *, scale):
        return {"y": x @ weights["w"][0] * scale, "rest": (None, [x])}

    def model(x, w):
        result = checkpoint(fn, x, {"w": [w]}, scale=3)
        assert result["rest"][0] is None
        return result["y"] + result["rest"][1][0]

    np.testing.assert_allclose(evaluate(model, X, W), X @ W * 3 + X)


def test_an_existing_gradient_graph_with_an_accumulator():
    def both(x, w):
        graph = rs.gir().create_graph(layer, x, w)
        info = autodiff(graph)
        with info.graph:
            total = rs.graph_input(w.shape, w.dtype, "total", by_ref=True)
            total += info.graph.outputs[1]
        lean = recompute_gradients(info)
        assert lean.inputs == (graph.outputs[0], *graph.inputs[::-1])
        assert [t.name for t in lean.graph.inputs[1:]] == ["w", "x", "total"]
        site, results = ops.call_with_info(graph, x, w), []
        for each in (info, lean):
            total = w * 0
            given = each.inputs_dict(site) | {each.graph.inputs[-1]: total}
            results += [*ops.call(each.graph, x, inputs_dict=given), total]
        return results

    found = evaluate(both, X, W)
    np.testing.assert_array_equal(found[:3], found[3:])
    np.testing.assert_array_equal(found[4], found[5])


def test_a_recomputed_gradient_graph_serves_a_caller():
    def make(x, w):
        inner = graph_of(layer, x, w)
        outer = graph_of(lambda *ts: ops.call(inner, *ts), x, w)
        lean = autodiff(
            outer, called_graphs_grad_info={inner: recompute_gradients(autodiff(inner))}
        )
        assert len(outer.outputs) == 1
        return [*train(outer, x, w, info=lean), *train(graph_of(layer, x, w), x, w)]

    found = evaluate(make, X, W)
    np.testing.assert_array_equal(found[:2], found[2:])


def test_refusals():
    with rs.Ir().main_graph as main:
        x, inner = load("x", (4, 4)), graph_of(layer, SPEC, SPEC)
        outer = graph_of(lambda *ts: ops.call(inner, *ts), SPEC, SPEC)
        with pytest.raises(ValueError, match="Did you mean 'matmul'"):
            recompute(inner, "matmull")
        with pytest.raises(ValueError, match="nor a tensor of"):
            recompute(inner, x)
        with pytest.raises(TypeError, match="create_graph"):
            recompute(main)
        with pytest.raises(ValueError, match="pass it as an input"):
            checkpoint(lambda t: t @ x, x)
        with pytest.raises(ProgramError, match="modifying op"):
            checkpoint(ops.relu_, x)
        with pytest.raises(ProgramError, match="keeps tensors inside it"):
            autodiff(recompute(outer, "sin"), called_graphs_grad_info={inner: autodiff(inner)})
        with pytest.raises(ProgramError, match="run this host_load again"):
            recompute_gradients(autodiff(graph_of(lambda t: t * load("y"), SPEC)))
