import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from tests.addons.modules import SPEC, Dense, X, close, dense, dense_gradients
from tests.harness import evaluate

STEPS = 8
DATA = np.arange(1, STEPS + 1, dtype=np.float32)


def run(build, data=DATA, runs=1):
    """What `build(load, store)` stores in the last run, and the Ir."""
    ir = rs.Ir()
    ir.num_host_transfers = len(data)
    with ir.main_graph:
        source = rs.h2d_stream(data.shape[1:], rs.float32)
        target = rs.d2h_stream(data.shape[1:], rs.float32)
        build(lambda: ops.host_load(source), lambda t: ops.host_store(target, t))
    with rs.Session(ir) as session:
        return [session.run({source: data})[target] for _ in range(runs)][-1], session


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_values_pass_from_ipu_to_ipu_in_order(stages):
    def build(load, store):
        with addons.pipelined_execution(STEPS) as p:
            for stage in range(stages):
                with p.stage(stage), rs.ipu(stage % 2):
                    x = x * 2 if stage else load()  # noqa: F821
                    x += stage
                    x = x.copy_to_ipu((stage + 1) % 2)
            with p.stage(stages - 1):
                store(x)

    expected = DATA
    for stage in range(1, stages):
        expected = expected * 2 + stage
    close(run(build)[0], expected)


def test_any_crossing_gives_its_own_micro_batch_with_changes_in_place():
    def build(load, store):
        with addons.pipelined_execution(STEPS) as p:
            with p.stage(0):
                x, hundred = load(), rs.constant(100.0)
                far = x * hundred
            with p.stage(1):
                x += 0.5
            with p.stage(2):
                pass
            with p.stage(3):
                store(x + far + hundred)

    close(run(build)[0], DATA * 101 + 100.5)


def test_the_schedule_decides_when_stages_share_a_variable():
    def build(load, store):
        outside = ops.init((), rs.float32)
        outside += 100
        with addons.pipelined_execution(STEPS) as p:
            count = rs.variable(0.0, name="count")
            with p.stage(0):
                count += 1
                outside += load()
            with p.stage(1):
                pass
            with p.stage(2):
                store(count)
        ops.var_updates.copy_var_update_(count, outside)

    seen, session = run(build)
    assert seen.tolist() == [3, 4, 5, 6, 7, 8, 8, 8]
    assert session.get_tensor_data(session.ir.main_graph.get_tensor("count")) == 100 + DATA.sum()


def test_stashes_are_rings_that_stay_right_over_runs():
    def build(load, store):
        count = rs.variable(0.0)
        with addons.pipelined_execution(STEPS) as p:
            with p.stage(0):
                x = load()
            with p.stage(1):
                count += 1
            with p.stage(2), rs.ipu(1):
                early, then = p.stash_and_restore_tensor(x), p.stash_and_restore_tensor(count, 1)
                assert (early.shape, early.ipu) == ((), 1)
                store(early * 100 + then)

    seen, session = run(build, runs=2)
    close(seen, DATA * 101 + STEPS)
    stashes = [v for v in session.ir.main_graph.variables if v.shape]
    assert sorted((v.shape, v.ipu) for v in stashes) == [((2,), 1), ((3,), 1)]


@pytest.mark.parametrize(("recomputed", "stashes"), [(False, 2), (True, 1)])
def test_activations_are_stashed(recomputed, stashes):
    def build(load, store):
        factories, graph = Dense().create_graph(SPEC)
        weights = factories.init()
        with addons.pipelined_execution(STEPS) as p:
            with p.stage(0):
                site = graph.bind(weights).call_with_info(load())
                gradient = graph.autodiff()
                gradient = addons.recompute_graph(gradient) if recomputed else gradient
                info = gradient.grad_graph_info
                assert p.stash_and_restore_activations(site, info) == info.inputs_dict(site)
            with p.stage(1):
                dy = site.outputs[0] * 2
            with p.stage(2):
                activations = p.stash_and_restore_activations(site, info)
                assert weights.w in activations.values()
                store(gradient.call(dy, args=activations)[0])

    batches = DATA[:, None, None] * X / 4
    seen, session = run(build, batches)
    close(seen, [dense_gradients(x, 2 * dense(x))[0] for x in batches])
    assert [v.shape for v in session.ir.main_graph.variables].count((3, 2, 3)) == stashes


def test_a_pipeline_inside_a_graph():
    def body(total):
        count = ops.init((), rs.float32)
        with addons.pipelined_execution(4) as p:
            with p.stage(0):
                square = ops.add_(count, rs.constant(1.0)) ** 2
            with p.stage(1):
                total += p.stash_and_restore_tensor(square)
        return total

    assert evaluate(lambda x: ops.repeat(rs.gir().create_graph(body, x), 2, x), np.float32(0)) == [
        60
    ]


def test_faults_of_the_block(ir):
    x = rs.variable(X)
    with pytest.raises(RuntimeError, match="no stage"), addons.pipelined_execution(4):
        _ = x + 1
    for stages, steps, words in ([0, 1], 3, "at least 4"), ([0, 2], 9, "no stage 1"):
        with pytest.raises(ValueError, match=words), addons.pipelined_execution(steps) as p:
            for stage in stages:
                with p.stage(stage):
                    pass
    with addons.pipelined_execution(2) as p, p.stage(0):
        inner = x + 1
    with pytest.raises(ValueError, match="not in the current graph"):
        _ = inner + 1


def test_faults_of_stashing(ir):
    x = rs.variable(X)
    with addons.pipelined_execution(4) as p:
        with p.stage(0):
            y = x + 1
            with pytest.raises(TypeError):
                p.stash_and_restore_tensor(y)
        with pytest.raises(RuntimeError, match="inside the stage"):
            p.stash_and_restore_tensor(y)
        with p.stage(1), pytest.raises(RuntimeError, match="from_stage"):
            p.stash_and_restore_tensor(x)


def test_crossings_that_a_copy_would_get_wrong_are_refused(ir):
    x = rs.variable(X)
    with pytest.raises(RuntimeError, match="later stage"), addons.pipelined_execution(4) as p:
        with p.stage(1):
            y = x + 1
        with p.stage(0):
            _ = y + 1
    for owner in lambda: x, lambda: x + 1:
        with pytest.raises(RuntimeError, match="only a copy"), addons.pipelined_execution(4) as p:
            with p.stage(0):
                view = (whole := owner()).flatten_()
            with p.stage(1):
                view += 1
                _ = whole + 1
