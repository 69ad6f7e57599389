import json

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.tiles import TileReport
from tests.harness import store
from tests.processes import cli, write_script
from tests.tiles.oracle import tile_of_each_element

FOUR_TILES = rs.Options(target=rs.Target(tiles=4, tile_memory=4096))

MODEL = """
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    ir = rs.Ir(rs.available_replicas())
    with ir.main_graph:
        w, shard = rs.replica_sharded_variable(np.zeros((50, 41)), name="weight")
        x = ops.host_load(rs.h2d_stream((8, 50), rs.float32), "x")
        y = x @ ops.collectives.replicated_all_gather(shard)
        ops.host_store(rs.d2h_stream(y.shape, y.dtype), y)
    print("tiles:", rs.tile_mapping(w).tiles)
"""


@pytest.fixture
def model(tmp_path):
    return write_script(tmp_path, MODEL)


def load(shape, name=None):
    return ops.host_load(rs.h2d_stream(shape, rs.float32), name)


def report(ir):
    return TileReport(compile_ir(ir, FOUR_TILES))


def test_the_peak_counts_only_what_is_live_together():
    ir = rs.Ir()
    with ir.main_graph:
        rs.variable(np.zeros(400), name="kept")
        rs.remote_variable(np.zeros(9999), rs.remote_buffer((9999,), rs.float32))
        store(load((2000,), "early"))
        store(-load((1600,), "late"))
        with rs.ipu(1):
            store(load((8000,), "big"))
    tiles = report(ir)
    first, second = tiles.summary()["ipus"]
    assert tiles.memory[0].fullest_by_step == [2400, 2400, 2000, 3600, 2000, 400, 400]
    assert first["peak_bytes_per_tile"] == [3600] * 4
    assert [t["bytes"] for t in first["live_tensors"]] == [1600, 1600, 400]
    assert {"kept", "late"} < {t["name"] for t in first["live_tensors"]}
    assert first["peak_step"]["op"] == "negate"
    assert (first["fits"], second["fits"], tiles.summary()["fits"]) == (True, False, False)
    assert (second["ipu"], second["peak_bytes"], second["overfull_tiles"]) == (1, 8000, 4)


def test_an_op_is_charged_the_bytes_that_change_tile_on_every_turn_of_a_loop():
    ir = rs.Ir()
    with ir.main_graph:
        x = load((32, 32))
        store(ops.repeat(ir.create_graph(lambda t: t + t.T, x), 5, x)[0])
    tiles = tile_of_each_element(rs.tile_mapping(x, FOUR_TILES.target))
    summary = report(ir).summary()
    assert summary["exchange_bytes"] == 5 * 4 * np.count_nonzero(tiles != tiles.T) > 0
    assert [step["op"] for step in summary["exchanges"]] == ["add"]


def test_only_the_gradient_of_a_sharded_weight_changes_tile():
    ir = rs.Ir(2)
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(np.zeros((64, 64)))
        gradient = load((64, 64)) @ ops.collectives.replicated_all_gather(shard)
        shard += ops.collectives.replicated_reduce_scatter(gradient, "add", None, True)
    assert [step.op.label for step, _ in report(ir).exchanges] == ["replicated_reduce_scatter"]


def test_a_program_with_no_steps_left():
    ir = rs.Ir()
    with ir.main_graph:
        ops.negate(rs.variable(np.zeros(8)))
    assert report(ir).summary()["ipus"][0]["peak_bytes"] == 32


def test_json(model):
    flags = ["-n", 4, "--tiles", 8, "--tile-memory", "1KiB", "--tensor", "weight_rts"]
    done = cli("tiles", *flags, "--json", model)
    result = json.loads(done.stdout)
    assert "tiles: 8" in done.stderr
    assert (result["target"], result["fits"]) == ({"tiles": 8, "tile_memory": 1024}, False)
    ipu = result["ipus"][0]
    assert sum(t["bytes"] for t in ipu["live_tensors"]) == ipu["peak_bytes"]
    assert ipu["peak_bytes_per_tile"][ipu["fullest_tile"]] == ipu["peak_bytes"]
    assert sum(result["tensor"]["elements_per_tile"]) == 513
    assert result["reorders"] == [result["tensor"]["reorder"]]
    assert result["tensor"]["reorder"] == {
        "id": 0,
        "shape": [50, 41],
        "elements": 2050,
        "shards": 4,
        "elements_per_replica": 513,
        "padding": 2,
        "tensors": ["weight", "weight_rts"],
    }


def test_text(model):
    text = cli("tiles", "-n", 4, "--tensor", "weight", model).stdout
    for words in (
        "IPU 0, 1,472 tiles of 624.0 KiB: fits",
        "Fullest is tile",
        "Exchanged between tiles in each run: 0 B",
        "Reorder 0: (50, 41) in 4 shards, 513 elements per replica, 2 of padding",
        "Shared by weight, weight_rts",
        "Code and kernel scratch space are not counted.",
    ):
        assert words in text


def test_an_unknown_tensor(model):
    done = cli("tiles", "--tensor", "wieght", model)
    assert done.returncode == 2
    assert "There is no tensor 'wieght'. Did you mean weight" in done.stderr
