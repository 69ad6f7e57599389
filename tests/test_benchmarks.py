"""The benchmarks run, and refuse to compare unlike work. Nothing here depends on a time."""

import json
import math
import subprocess
import sys

import psutil
import pytest

from benchmarks.processes import ROOT, BenchmarkError, started
from benchmarks.results import Comparison
from benchmarks.rounds import FIRST_TOLERANCE, check_agreement, get_ready
from benchmarks.sections import training
from benchmarks.settings import Settings
from benchmarks.turns import Request


def test_the_command_compares_ours_with_hand_written_code():
    flags = ["--quick", "--replicas", "2", "--rounds", "1", "--peers", "hand-written", "--json"]
    command = [sys.executable, "-m", "benchmarks", "deep", *flags]
    output = subprocess.check_output(command, cwd=ROOT, timeout=100)
    (row,) = json.loads(output)["sections"]["deep"]
    assert (row["case"], row["subject"], row["baseline"]) == ("2 replicas", "ours", "hand-written")
    assert row["ratio"] == row["value"] / row["baseline_value"]


def test_a_side_that_is_a_step_ahead_is_refused_and_no_process_is_left():
    launches = {name: training.launches(2)[name] for name in ("ours", "hand-written")}
    request = Request(("deep", 2), steps=3)
    with started(launches) as sides:
        get_ready(sides, request)
        processes = [process for side in sides.values() for process in side.processes()]
        sides["ours"].turn(Request(("deep", 2), steps=1, warm_up=False))
        with pytest.raises(BenchmarkError, match=r"same result: ours .*, hand-written "):
            get_ready(sides, request)
    _, left = psutil.wait_procs(processes, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.parametrize("losses", [(2.3, 2.301), (2.3, math.nan), (math.inf, math.inf)])
def test_differing_or_diverged_losses_are_refused(losses):
    with pytest.raises(BenchmarkError, match="did not reach the same result"):
        check_agreement(dict(zip(("ours", "peer"), losses, strict=True)), FIRST_TOLERANCE)


def test_a_failing_side_shows_its_error():
    launches = {"ours": training.launches(2)["self-started"]}
    with pytest.raises(BenchmarkError, match="KeyError: 'shallow'"), started(launches) as sides:
        get_ready(sides, Request(("shallow", 2), steps=1))


def test_a_missing_peer_is_skipped_with_a_hint(monkeypatch, capsys):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    settings = Settings(replicas=(2,), rounds=1, peers=("torch",), quick=True)
    (row,) = training.measure("deep", settings)
    assert (row.baseline_value, row.ratio, row.verdict) == (None, None, "skipped")
    assert "pip install torch" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "verdict"), [(2.5, "met"), (2.6, "missed")])
def test_a_target_bounds_the_ratio(value, verdict):
    assert Comparison("deep", "ours", value, "peer", 2.0, target=1.25).verdict == verdict
