import copy
import gc

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops


def test_irs_are_independent():
    a, b = rs.Ir(), rs.Ir()
    assert a.id != b.id and a != b and a != a.id and len({a, b, a}) == 2
    assert repr(a) == f"Ir[id={a.id}]"
    assert a.main_graph is a.main_graph and a.main_graph != b.main_graph


def test_a_graph_keeps_its_ir_alive():
    with rs.Ir().main_graph as graph:
        gc.collect()
        assert rs.variable(1).ir.main_graph is graph


def test_counts():
    ir = rs.Ir(replication=np.int64(2))
    assert (ir.replication_factor, ir.num_host_transfers) == (2, 1)
    ir.replication_factor, ir.num_host_transfers = np.int32(4), np.uint8(3)
    counts = ir.replication_factor, ir.instance_replication_factor, ir.num_host_transfers
    assert counts == (4, 4, 3) and all(type(count) is int for count in counts)
    with pytest.raises(AttributeError):
        ir.instance_replication_factor = 2


@pytest.mark.parametrize("count", [0, -1, 2.0, "two", None])
def test_counts_are_positive_integers(count):
    with pytest.raises(ValueError, match="positive integer"):
        rs.Ir(count)
    with pytest.raises(ValueError, match="positive integer"):
        rs.Ir().num_host_transfers = count


def test_popdist_without_a_launcher_is_one_replica():
    ir = rs.Ir("popdist")
    assert ir.replication_factor == ir.instance_replication_factor == 1


def test_a_session_fixes_the_replication_factor(ir):
    rs.variable(1) + 1
    rs.Session(ir)
    with pytest.raises(RuntimeError):
        ir.replication_factor = 2


def test_only_used_streams_are_listed(ir):
    loaded, _ = rs.h2d_stream([2], rs.int32), rs.h2d_stream([2], rs.int32)
    stored, _ = rs.d2h_stream([2], rs.int32), rs.d2h_stream([2], rs.int32)
    ir.create_graph(lambda: ops.host_store(stored, ops.host_load(loaded)))
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({loaded}, {stored})


def test_copies_of_containers_hold_the_same_handles(ir):
    handles = [ir, ir.main_graph, rs.variable(1), rs.h2d_stream([], rs.int32)]
    handles += [rs.remote_buffer([], rs.int32), ir.replica_grouping(), rs.variable(1).spec]
    assert copy.deepcopy(handles) == [copy.copy(handle) for handle in handles] == handles


class TestDotCheckpoints:
    @pytest.fixture(autouse=True)
    def written(self, ir, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("POPART_DOT_CHECKS", raising=False)
        x = rs.variable(1.0, name='a "quoted" name')
        ops.call(ir.create_graph(lambda x: x + x, x), x)
        return lambda: sorted(str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.dot"))

    def test_a_file_for_each_graph(self, ir, written):
        ir.dot_checkpoint("One")
        assert written() == ["One_0.dot", "One_r.dot"]

    def test_the_directory_is_made_and_remembered(self, ir, written):
        ir.dot_checkpoint("One", save_dir="a/b")
        rs.Session(ir)
        assert written() == [f"a/b/{check}_{n}.dot" for check in ("Final", "One") for n in "0r"]

    def test_a_session_alone_writes_nothing(self, ir, written):
        rs.Session(ir)
        assert written() == []

    @pytest.mark.parametrize(
        ("variable", "checks"), [("", []), ("two:FINAL", ["Final", "Two"]), ("x:one", ["One"])]
    )
    def test_the_environment_chooses(self, ir, written, monkeypatch, variable, checks):
        monkeypatch.setenv("POPART_DOT_CHECKS", variable)
        ir.dot_checkpoint("One")
        ir.dot_checkpoint("Two")
        rs.Session(ir)
        assert written() == [f"{check}_{n}.dot" for check in checks for n in "0r"]

    def test_gradient_graphs_do_not_shift_the_numbers(self, ir, tmp_path):
        rs.transforms.autodiff(ir.main_graph.called_graphs[0])
        ir.create_empty_graph("later")
        ir.dot_checkpoint("One")
        assert "later_subgraph(1)" in (tmp_path / "One_1.dot").read_text()
        assert "_bwd" in (tmp_path / "One_2.dot").read_text()
