import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import utils
from tests.harness import evaluate


def test_timer(caplog, monkeypatch):
    summary = {}
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(summary=summary)))
    monkeypatch.setattr(
        utils, "time", SimpleNamespace(perf_counter=iter(range(0, 999, 90)).__next__)
    )
    with caplog.at_level(logging.INFO), addons.timer("Loading Weights"):
        assert caplog.messages == ["Starting Loading Weights"]
    assert caplog.record_tuples[1] == ("root", logging.INFO, "Loading Weights took 1.50 mins")
    with addons.timer(), addons.timer("quiet", log_to_wandb=False):
        pass
    sys.modules["wandb"].run = None
    with addons.timer("no run"):
        pass
    assert summary == {"loading_weights_mins": 1.5}


def test_small_helpers():
    ordered = addons.OrderedDict[str, int](b=1, a=2)
    assert (ordered.idx(0), ordered.idx(-1)) == (1, 2)
    with utils.null_context() as nothing:
        assert nothing is None
    assert utils.suffix_graph_name("f_subgraph(0)_bwd_subgraph(12)", "x") == "f_bwd_x"
    assert utils.overrides(bool, int, "__repr__") and not utils.overrides(bool, int, "__add__")
    assert utils.duplicate_items(iter("abcbad")) == ["a", "b"]


def test_weights_dict():
    ir = rs.Ir(2)
    with ir.main_graph:
        w = rs.variable(np.zeros((2, 3)), replica_grouping=ir.replica_grouping(group_size=1))
        w += 1
    good = np.ones((2, 3), np.float32)
    weights = addons.WeightsDict([(w, good)])
    for bad in good[0], good.astype(np.float16):
        for use in addons.WeightsDict, weights.update, weights.__ior__:
            with pytest.raises(ValueError, match=r"float32 \(2, 3\)"):
                use({w: bad})
    session = rs.Session(ir)
    session.write_variables_data(weights)
    assert session.get_tensor_data(w).tolist() == good.tolist()
    del weights[w]
    assert dict(weights) == {}


@pytest.mark.parametrize(
    ("threshold", "shown"), [(None, "cd"), ("TRACE", "abcd"), ("debug", "bcd"), ("WARN", "d")]
)
def test_printing_by_level(threshold, shown, monkeypatch, capfd):
    monkeypatch.setenv("MODEL_LOG_LEVEL", threshold or "")

    def build(x):
        addons.print_text("a", 1, level="TRACE")
        assert (addons.print_tensor(x, "b") is x) == ("b" not in shown)
        addons.print_text("c", level="INFO")
        return addons.print_tensor(x, title="d", level="WARN")

    assert evaluate(build, np.int32(5)) == 5
    lines = {"a": "a: 1", "b": "b: 5", "c": "c: 0", "d": "d: 5"}
    assert capfd.readouterr().err.splitlines() == [lines[key] for key in shown]


def counted_ir():
    ir = rs.Ir(2)
    with ir.main_graph:
        x, w, b = (rs.variable(np.ones(shape)) for shape in [(3, 4), (4, 5), 5])
        y = x @ w
        body = ir.create_graph(lambda t: t * t, y)
        y = ops.layer_norm((y + b - b) / b, b, b)
        ops.call(body, y)
        ops.repeat(body, 10, y)
    return ir


def test_flops():
    ir = counted_ir()
    assert addons.evaluate_FLOPs(ir.main_graph) == {
        "MatMul": {100: 2 * 4 * 15},
        "Add": {102: 15},
        "Sub": {103: 15},
        "Div": {104: 15},
        "GroupNormalization": {105: 4 * 15 + 6},
        "Call_106": {"Mul": {101: 15}, "TOT": 15},
        "Loop_107": {"Mul": {101: 150}, "TOT": 150},
        "TOT": 396,
    }
    assert addons.evaluate_ir_FLOPs(ir)["Loop_107"]["Mul"] == {101: 300}
    assert addons.total_FLOPs(ir) == 792


def test_printing_flops(capsys):
    flops = addons.evaluate_FLOPs(counted_ir().main_graph)
    addons.print_FLOPs(flops)
    rows = [line.split()[:3:2] for line in capsys.readouterr().out.splitlines()[2:5]]
    assert rows == [["TOT", "396.000E+00"], ["Mul", "165.000E+00"], ["MatMul", "120.000E+00"]]
    addons.print_FLOPs(flops, "flat", "K")
    assert capsys.readouterr().out.splitlines()[4].split()[:4] == [
        "MatMul",
        "100",
        "|",
        "0.120E+03",
    ]
    assert addons.format_flops_scientific(9072) == "9.072E+03"
    assert addons.format_flops_scientific(0) == "0.000E+00"
    assert [addons.format_flops_scientific(2e9, unit) for unit in "MGT"] == [
        "2000.000E+06",
        "2.000E+09",
        "0.002E+12",
    ]
    for bad in {"mode": "tree"}, {"numerical_format": "P"}:
        with pytest.raises(ValueError, match="must be"):
            addons.print_FLOPs(flops, **bad)
