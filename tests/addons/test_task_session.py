import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.task_session import initialise_memmap_dir_from_checkpoint


def counting(paths=("layer.w", "file"), replicas=1, dtype=rs.float32, memmap_dir=None, keep=1):
    """A session whose variables have a value for each replica, and gain 1 with each run."""
    ir = rs.Ir(replicas)
    with ir.main_graph:
        each = ir.replica_grouping(group_size=1)
        values = (iter(np.arange(2 * replicas).reshape(-1, 2)) for _ in paths)
        made = [addons.VariableFactory(v, dtype, replica_grouping=each) for v in values]
        state = addons.NamedVariableFactories.pack(paths, made).init("net", memmap_dir=memmap_dir)
        for t in state.tensors:
            t += 1
        out = rs.d2h_stream((), rs.int32, "out")
        ops.host_store(out, rs.constant(0))
    return addons.TaskSession([], [out], state, keep, ir=ir, device_desc="ipu_hw")


def trained(runs=1, **settings):
    with counting(**settings) as session:
        for _ in range(runs):
            session.run()
    return session


def values(session):
    data = session.get_named_tensors_data().to_dict()
    return {path: array.astype(float).tolist() for path, array in data.items()}


def files(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


class Loader:
    position = 0

    def save(self, path):
        Path(path).write_text(str(self.position))

    def resume(self, *, filename):
        self.position = int(Path(filename).read_text())


def test_attributes():
    session = counting()
    assert isinstance(session.inputs, addons.InputStreams)
    assert session.outputs[0] is session.outputs.out
    same = addons.TaskSession(session.inputs, session.outputs, session.state, ir=session.ir)
    assert same.outputs is session.outputs and same.state is session.state
    assert (session.session_state, session.dataloader) == ({"steps": 0}, None)
    with session:
        before = session.get_named_tensors_data()
        session.run()
        session.add_session_state_info({"epoch": 3})
        assert values(session) == {"file": [1, 2], "layer.w": [1, 2]}
    assert before.layer.w.tolist() == [0, 1]
    assert session.session_state == {"steps": 1, "epoch": 3}
    with pytest.raises(ValueError, match="resume"):
        session.dataloader = SimpleNamespace(save=print)
    addons.write_variables_pb(session, {session.state.file: np.float32([7, 8])})
    assert values(session)["file"] == [7, 8]


def test_saving_and_resuming(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "a" / "b"
    with counting(replicas=2) as first:
        first.dataloader = Loader()
        first.dataloader.position = 5
        first.add_session_state_info({"loss": np.float32(0.5)})
        first.run()
        first.save_checkpoint("~/a/b")
    assert files(folder) == [
        *("checkpoint.json", "dataloader.bin", "model/file.npz", "model/layer.w.npz"),
        "session_info.json",
    ]
    with np.load(folder / "model/layer.w.npz") as archive:
        assert {key: archive[key].tolist() for key in archive} == {"layer.w": [[1, 2], [3, 4]]}
    assert json.loads((folder / "session_info.json").read_text()) == {"steps": 1, "loss": 0.5}

    with counting(replicas=2) as second:
        second.dataloader = Loader()
        second.add_session_state_info({"stale": True})
        second.load_checkpoint("~/a/b")
        second.run()
    assert values(second)["layer.w"] == [[2, 3], [4, 5]]
    assert (second.session_state, second.dataloader.position) == ({"steps": 2, "loss": 0.5}, 5)


@pytest.mark.parametrize("dtype", [rs.bfloat16, rs.float16, rs.int32])
def test_loading_detached(dtype, tmp_path):
    trained(dtype=dtype).save_checkpoint(tmp_path)
    session = counting(dtype=dtype)
    session.load_checkpoint(tmp_path, "error")
    assert values(session)["file"] == [1, 2]


def test_a_checkpoint_without_a_manifest_or_a_state(tmp_path):
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model/w.npz", w=np.float32([5, 6]))
    session = trained(paths=["w"])
    session.load_checkpoint(tmp_path, "error")
    assert (values(session), session.session_state) == ({"w": [5, 6]}, {"steps": 0})


def test_what_only_one_side_has(tmp_path, caplog):
    source = trained(paths=["shared", "theirs"])
    source.add_session_state_info({"epoch": 1})
    source.save_checkpoint(tmp_path)
    for load, default in (
        (addons.TaskSession.load_checkpoint, 2),
        (addons.TaskSession.load_from_session, 0),
    ):
        session, given = counting(["ours", "shared"]), tmp_path if default else source
        for mode, text in ("error", r"ours\..*theirs\."), ("loud", "report_missing"):
            with pytest.raises(ValueError, match=text):
                load(session, given, mode)
        assert values(session)["shared"] == [0, 1]
        caplog.clear()
        load(session, given)
        assert len(caplog.messages) == default
        assert values(session) == {"ours": [0, 1], "shared": [1, 2]}
        caplog.clear()
        load(session, given, "none")
        load(session, given, "warn")
        assert len(caplog.messages) == 1
    with pytest.raises(ValueError, match="session_state: epoch"):
        counting(["shared", "theirs"]).load_checkpoint(tmp_path, "error")


def test_old_checkpoints_go_but_nothing_else_does(tmp_path):
    session = counting(keep=2)
    trained().save_checkpoint(tmp_path / "foreign")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes.npz").touch()
    for name in ".", "1", "2", "1", "3", "3":
        session.save_checkpoint(tmp_path / name)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["1", "3", "foreign", "model"]
    assert files(tmp_path / "model") == ["notes.npz"]
    counting(["other"]).save_checkpoint(tmp_path / "3")
    assert files(tmp_path / "3/model") == ["other.npz"]


@pytest.mark.parametrize(("keep", "left"), [(None, ["1", "2"]), (0, ["2"])])
def test_keeping_all_or_only_the_last(keep, left, tmp_path):
    session = counting(keep=keep)
    for name in "12":
        session.save_checkpoint(tmp_path / name)
    assert sorted(p.name for p in tmp_path.iterdir()) == left


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path):
    session = counting()
    session.save_checkpoint(tmp_path / "good")
    before = files(tmp_path)
    session.write_variable_data(session.state.file, np.float32([9, 9]))
    session.dataloader = mock.Mock(**{"save.side_effect": OSError("disk full")})
    for name in "good", "next":
        with pytest.raises(OSError, match="disk full"):
            session.save_checkpoint(tmp_path / name)
    session.load_checkpoint(tmp_path / "good", "none")
    assert files(tmp_path) == before and values(session)["file"] == [0, 1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: np.savez(d / "model/w.npz", w=np.array([{}, {}])), "plain array"),
        (lambda d: (d / "model/w.npz").write_bytes(b"PK\3\4 cut short"), "plain array"),
        (lambda d: np.savez(d / "model/w.npz", w=np.zeros(3, np.float32)), r"\(3,\), but"),
        (lambda d: (d / "model/w.npz").rename(d / "model/net.w.npy"), "bytes, but"),
        (lambda d: (d / "session_info.json").write_text("{"), "not valid JSON"),
        (lambda d: (d / "checkpoint.json").write_text('{"version": 2}'), "version 2"),
        (shutil.rmtree, "no checkpoint"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, message, tmp_path):
    trained(paths=["a", "w"]).save_checkpoint(tmp_path)
    spoil(tmp_path)
    session = counting(["a", "w"])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        session.load_checkpoint(tmp_path)
    assert (values(session)["a"], session.session_state) == ([0, 1], {"steps": 0})


def test_memory_maps(tmp_path):
    saved = tmp_path / "saved"
    trained(2, paths=["w"], memmap_dir=tmp_path / "maps").save_checkpoint(saved)
    assert files(saved / "model") == ["net.w.npy"]
    assert (saved / "model/net.w.npy").read_bytes() == np.float32([2, 3]).tobytes()
    session = counting(["w"])
    session.load_checkpoint(saved, "error", skip_memmap=True)
    assert (values(session), session.session_state) == ({"w": [0, 1]}, {"steps": 2})
    session.load_checkpoint(saved, "error")
    assert values(session) == {"w": [2, 3]}
    initialise_memmap_dir_from_checkpoint(saved, tmp_path / "new")
    assert values(counting(["w"], memmap_dir=tmp_path / "new")) == {"w": [2, 3]}


def test_wandb(tmp_path, monkeypatch):
    wandb = mock.Mock(Histogram=np.ndarray.tolist)
    wandb.Artifact().add_dir = lambda folder: shutil.copytree(folder, tmp_path / "stored")
    wandb.use_artifact().download.return_value = str(tmp_path / "stored")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    trained(paths=["w"]).save_checkpoint("wandb://best")
    wandb.Artifact.assert_called_with("best", type="checkpoints")
    wandb.log_artifact.assert_called_once_with(wandb.Artifact.return_value)
    session = counting(["w"])
    session.load_checkpoint("wandb://best:v3")
    wandb.use_artifact.assert_called_with("best:v3", type="checkpoints")
    session.wandb_variable_histograms(7)
    wandb.log.assert_called_with({"w:histogram": [1, 2], "w:not_finite": 0}, step=7)
    session.wandb_histogram("g", 1, np.float16([[1, np.nan], [np.inf, 4]]))
    wandb.log.assert_called_with({"g:histogram": [1, 4], "g:not_finite": 2}, step=1)


@pytest.mark.mpi
def test_instance_0_writes_while_the_others_wait(tmp_path):
    from mpi4py import MPI

    session = trained(replicas=4)
    folder = MPI.COMM_WORLD.bcast(tmp_path)
    session.dataloader = mock.Mock(wraps=Loader())
    session.save_checkpoint(folder)
    assert session.dataloader.save.called == (MPI.COMM_WORLD.rank == 0)
    resumed = counting(replicas=4)
    resumed.load_checkpoint(folder)
    assert values(resumed)["file"][3] == [7, 8]
