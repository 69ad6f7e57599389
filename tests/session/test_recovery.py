"""After a failed run, nothing goes on from variables that it may have corrupted."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import CorruptStateError, KernelError, RunError
from tests.harness import store

pytestmark = pytest.mark.any_launch


def guard(x):
    if x == -1:
        raise ValueError("bad batch")
    if x == -2:
        raise KeyboardInterrupt
    return x


class Trainer:
    """Adds the replicas' inputs to `w` and `v`, and never writes `frozen`."""

    def __init__(self, replicas=2, guard_first=True):
        ir = rs.Ir(replicas)
        with ir.main_graph:
            self.w, self.v, self.frozen = (rs.variable(0.0, name=n) for n in ("w", "v", "frozen"))
            self.stream = rs.h2d_stream((), rs.float32)
            x = ops.host_load(self.stream)
            if not guard_first:
                ops.add_(self.v, x * 0)
            total = ops.collectives.replicated_all_reduce(ops.custom_op(guard)(x))
            ops.add_(self.v, total)
            self.out = store(ops.add_(self.w, total) + self.frozen)
        self.session = rs.Session(ir, options={"schedule": "serial"})

    def step(self, *values):
        return self.session.run({self.stream: np.float32(values).squeeze()})[self.out].tolist()

    def fail(self, *values):
        with pytest.raises(KernelError):
            self.step(*values)


def test_runs_and_reads_are_refused_until_the_weights_are_restored():
    t = Trainer()
    with t.session as session:
        t.step(1, 2)
        session.weights_to_host()
        t.step(1, 2)
        t.fail(1, -1)
        for refused in (
            lambda: t.step(1, 2),
            lambda: session.get_tensor_data(t.w),
            session.weights_to_host,
        ):
            with pytest.raises(CorruptStateError, match=r"(?s)'v', 'w'.*bad batch.*from_host"):
                refused()
        assert session.get_tensor_data(t.frozen) == 0
        session.weights_from_host()
        assert t.step(1, 2) == [6, 6]
    assert session.get_tensor_data(t.w) == 6


def test_a_loop_that_skips_failed_batches_does_not_swallow_the_refusal():
    assert not issubclass(CorruptStateError, RunError)


def test_a_checkpoint_recovers_once_it_covers_every_written_variable():
    t = Trainer()
    with t.session as session:
        t.fail(-1, 1)
        session.write_variable_data(t.w, 10.0)
        with pytest.raises(CorruptStateError, match="left 'v' half"):
            t.step(1, 2)
        session.write_variable_data(t.v, 20.0)
        assert t.step(1, 2) == [13, 13]
    assert session.get_tensor_data(t.v) == 23


def test_leaving_warns_and_keeps_the_last_fetched_values():
    t = Trainer()
    with pytest.warns(RuntimeWarning, match="values last fetched"), t.session as session:
        t.step(1, 2)
        session.weights_to_host()
        t.fail(5, -1)
    assert session.get_tensor_data(t.w) == 3
    with session:
        assert t.step(1, 2) == [6, 6]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_failure_on_all_replicas_before_any_write_costs_nothing(replicas):
    t = Trainer(replicas)
    with t.session:
        t.step(*[1] * replicas)
        t.fail(*[-1] * replicas)
        assert np.all(np.equal(t.step(*[1] * replicas), 2 * replicas))


def test_one_replica_that_fails_after_a_write_is_half_updated():
    t = Trainer(1, guard_first=False)
    with pytest.raises(CorruptStateError), t.session:
        t.fail(-1)
        t.step(1)


def test_an_interrupted_run_counts_as_failed():
    t = Trainer(1, guard_first=False)
    with t.session as session:
        with pytest.raises(KeyboardInterrupt):
            t.step(-2)
        with pytest.raises(CorruptStateError, match="interrupted"):
            session.get_tensor_data(t.v)
        session.weights_from_host()
        assert t.step(4) == 4


def test_recovery_clears_remote_buffers():
    ir = rs.Ir(2)
    with ir.main_graph:
        buffer, stream = rs.remote_buffer((), rs.float32), rs.h2d_stream((), rs.float32)
        before = store(ops.remote_load(buffer, 0))
        x = ops.custom_op(guard)(ops.host_load(stream))
        ops.remote_store(buffer, 0, ops.collectives.replicated_all_reduce(x))
    with rs.Session(ir) as session:
        with pytest.raises(KernelError):
            session.run({stream: [7.0, -1.0]})
        with pytest.raises(CorruptStateError, match="remote buffers"):
            session.run({stream: [1.0, 1.0]})
        session.weights_from_host()
        assert session.run({stream: [1.0, 1.0]})[before].tolist() == [0, 0]
