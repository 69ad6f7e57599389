import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import store
from tests.session.programs import counter

replica_counts = pytest.mark.parametrize(
    "replicas", [1, pytest.param(2, marks=pytest.mark.any_launch)]
)


@pytest.mark.parametrize("device", ["cpu", "ipu_model", "ipu_hw"])
def test_devices(device):
    ir, _, out = counter()
    with rs.Session(ir, device) as session:
        assert session.run()[out] == 1


@pytest.mark.parametrize("device", ["gpu", None, 2])
def test_other_devices_are_refused(device):
    with pytest.raises(ValueError, match="no device"):
        rs.Session(counter()[0], device)


def test_an_ir_needs_ops():
    with pytest.raises(RuntimeError):
        rs.Session(rs.Ir())


def test_a_detached_session_refuses_the_replicas_work():
    ir, _, _ = counter()
    session = rs.Session(ir)
    assert session.ir is session.ir_ is ir and not session.is_attached
    for name in ("run", "run_with_outputs", "weights_to_host", "weights_from_host"):
        with pytest.raises(ValueError, match="not attached"):
            getattr(session, name)()


@replica_counts
def test_only_the_outer_context_attaches_and_fetches(replicas):
    ir, w, _ = counter(replicas=replicas)
    session = rs.Session(ir)
    live = session.get_tensor_data(w)
    for entry in (1, 2):
        with session as entered:
            session.run()
            with session:
                session.run()
            assert entered is session and session.is_attached
            assert live == 2 * entry - 2 and not w.in_sync_with_ipu
        assert live == 2 * entry and w.in_sync_with_ipu and not session.is_attached


@replica_counts
def test_updates_are_lost_without_a_fetch(replicas):
    ir, w, out = counter(replicas=replicas)
    session = rs.Session(ir)
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    assert not session.is_attached and session.get_tensor_data(w) == 0
    session.weights_to_host_on_exit = False
    with session:
        session.run()
        session.weights_from_host()
        assert np.all(session.run()[out] == 1)
        session.weights_to_host()
        session.run()
    assert session.get_tensor_data(w) == 1


@replica_counts
def test_sessions_of_one_ir_share_only_the_host_copies(replicas):
    ir, w, _ = counter(replicas=replicas)
    first = rs.Session(ir)
    with ir.main_graph:
        w += 10
        second = rs.Session(ir)
    with first, second:
        first.run()
        second.run()
        assert second.get_tensor_data(w) == 11
        assert first.get_tensor_data(w) == 1
    with second:
        second.run()
    assert first.get_tensor_data(w) == 12


def test_a_session_reads_the_ir_at_construction():
    ir, _, out = counter()
    session = rs.Session(ir)
    ir.num_host_transfers = 3
    with session:
        assert session.run()[out].shape == session._full_input_shape([]) == ()
    assert rs.Session(ir).create_host_outputs()[out].shape == (3,)


def test_unreached_graphs_go_and_unused_variables_stay():
    ir, _, out = counter()
    with ir.main_graph:
        unused = rs.variable([1, 2])
    with ir.create_empty_graph():
        store(ops.host_load(rs.h2d_stream([], rs.int32)))
    with rs.Session(ir) as session:
        assert session.expected_inputs() == set() and list(session.run()) == [out]
    assert session.get_tensor_data(unused).tolist() == [1, 2]


def test_subclasses_choose_their_attributes():
    class Session(rs.Session):
        def __init__(self, ir):
            self.inputs = self.outputs = self._streams = "before"
            super().__init__(ir, device_desc="ipu_hw")
            self.device = self.state = self._variables = self._program = "after"

    ir, w, _ = counter()
    with Session(ir) as session:
        session.run()
    assert (session.get_tensor_data(w), session.inputs, session.device) == (1, "before", "after")


@replica_counts
def test_ops_can_run_with_the_weights(replicas):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        buffer = rs.remote_buffer([], rs.int32)
        w, other = rs.remote_variable(5, buffer), rs.variable(0)
        with rs.context._execution_context(rs.ExecutionContext.WeightsFromHostFragment):
            held = ops.remote_load(buffer, 0)
        with rs.context._execution_context(rs.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, held)
        held += 1
    with rs.Session(ir) as session:
        session.run()
        session.write_variable_data(other, 1)
        session.run()
        assert session.get_tensor_data(w) == 7
        session.write_variable_data(w, 20)
        session.run()
    assert session.get_tensor_data(w) == 21


def test_an_execution_context_must_be_one():
    with pytest.raises(TypeError), rs.context._execution_context("WeightsFromHostFragment"):
        pass
