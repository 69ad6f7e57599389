import json
from collections import defaultdict
from itertools import pairwise

import pytest
from pytest import approx

from replicasim._reports import forecast_trace
from replicasim._reports.forecast import Forecast
from tests.cost.programs import ideal, transformer
from tests.processes import cli, write_script

MODEL = """
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    with rs.Ir(rs.available_replicas()).main_graph:
        x = ops.host_load(rs.h2d_stream((4096, 1024), rs.float16))
        weights = [rs.variable(np.zeros((1024, 1024), np.float16)) for _ in range(3)]
        for w in weights:
            gradient = ops.collectives.replicated_all_reduce(x.T @ (x @ w))
            ops.scaled_add_(w, gradient, b=-0.1)
"""


def estimate(folder, *flags):
    write_script(folder, MODEL)
    return cli("estimate", *flags, "model.py", cwd=folder, env={"MPI4PY_LIBMPI": "none"})


def slices_by_track(trace):
    tracks = defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["tid"]].append(event)
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    return list(tracks.values())


def test_the_json_and_the_trace_tell_the_same_story(tmp_path):
    flags = "--machine", "H100", "-n", 16, "--no-merge", "--tokens", "65,536", "--trace", "t.json"
    result = estimate(tmp_path, "--json", *flags)
    (found,) = json.loads(result.stdout)["estimates"]
    assert (found["nodes"], found["mpi_calls"], found["fits"]) == (2, 3, True)
    assert found["bytes_sent"] == 3 * 2 * 15 / 16 * 2 * 1024**2
    assert found["tokens_per_second"] == approx(65536 / found["step_seconds"])
    assert found["memory"]["weights_bytes"] == 3 * 2 * 1024**2
    assert found["unmerged"]["step_seconds"] == approx(found["step_seconds"])
    (traffic,) = found["exposed_communication"]
    assert 0 < traffic["seconds"] < traffic["total_seconds"]

    seconds = defaultdict(float)
    for slices in slices_by_track(json.loads((tmp_path / "t.json").read_text())):
        for event in slices:
            seconds[event["cat"]] += event["dur"] / 1e6
            assert event["args"]["source"].startswith("model.py:")
    expected = found["compute_seconds"], traffic["seconds"], traffic["total_seconds"]
    assert [seconds[cat] for cat in ("compute", "exposed", "collective")] == approx(
        expected, abs=1e-6
    )


def test_the_text_answers_for_each_count(tmp_path):
    text = estimate(tmp_path, "--machine", "a100-80gb", "-n", "1,8", "--no-overlap").stdout
    one, eight = text.split("One step on 8 x a100-80gb, in 1 node:")
    assert "exposed" not in one and "exposed: all 8" in eight and "hidden" not in eight
    for words in ("utilisation", "optimiser state", "fits, with", "Side by side", "Overlap is off"):
        assert words in eight


def test_figures_that_may_mislead_are_marked(tmp_path):
    result = estimate(tmp_path, "--machine", "bow", "-n", "1,8", "--tokens", "64")
    assert "One step on 8 x bow (unvalidated), in 1 node:" in result.stdout
    assert "warning: --tokens is used for every count." in result.stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--overlap", "data"], "--overlap data needs an accelerator"),
        (["--trace", "t.json"], "--trace needs an accelerator"),
        (["--machine", "h100", "--trace", "model.py"], "it is an input of this command"),
        (["--machine", "h100", "--trace", "t.json", "-n", "2,4"], "give -n one count"),
        (["--machine", "h100", "--overlap", "all", "--no-overlap"], "contradicts"),
    ],
)
def test_bad_flags_are_refused_before_the_script_runs(tmp_path, flags, message):
    result = estimate(tmp_path, *flags)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_a_long_run_s_trace_is_bounded_and_says_so(monkeypatch):
    monkeypatch.setattr(forecast_trace, "TRACE_SPANS", 200)
    compilation = transformer(layers=2, pp=2, global_batch=2000)
    forecast = Forecast(compilation._program, ideal(), compilation._about(), spans=200)
    trace = json.loads("".join(forecast_trace.ForecastTrace(forecast).text()))
    assert len(trace["traceEvents"]) < 1000 and "loops" in trace["otherData"]["left_out"]
    end = max(slices[-1]["ts"] + slices[-1]["dur"] for slices in slices_by_track(trace))
    assert end / 1e6 == approx(forecast.outcome.step_seconds)
