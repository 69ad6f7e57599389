"""The benchmarks run, and refuse to compare unlike work. Nothing here depends on a time."""

import json
import math
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from benchmarks import accuracy, turns
from benchmarks.processes import ROOT, BenchmarkError, started
from benchmarks.results import Comparison
from benchmarks.rounds import FIRST_TOLERANCE, check_agreement, get_ready
from benchmarks.sections import layers, training
from benchmarks.settings import Settings
from benchmarks.turns import Request, Turn
from tests.processes import stretched


def test_the_command_compares_ours_with_hand_written_code():
    flags = ["--quick", "--replicas", "2", "--rounds", "1", "--peers", "hand-written", "--json"]
    command = [sys.executable, "-m", "benchmarks", "deep", *flags]
    output = subprocess.check_output(command, cwd=ROOT, timeout=stretched(100))
    (row,) = json.loads(output)["sections"]["deep"]
    assert (row["case"], row["subject"], row["baseline"]) == ("2 replicas", "ours", "hand-written")
    assert {"value", "baseline_value", "ratio"} <= {key for key in row if row[key] is not None}


class Scripted:
    """A side whose turns take these seconds a step."""

    def __init__(self, *seconds):
        self._seconds = iter(seconds)

    def turn(self, request):
        return Turn(next(self._seconds), result=1.0)


def test_ratios_are_of_the_right_sides_median_turns(monkeypatch):
    # The first turn compiles, and must not count. Each side then meets one burst of noise.
    sides = {
        "ours": Scripted(900, 2, 70, 1),
        "hand-written": Scripted(900, 50, 7, 8),
        "unmerged": Scripted(900, 5, 6, 90),
    }
    monkeypatch.setattr(training, "started", lambda launches: nullcontext(sides))
    monkeypatch.setattr(training, "warn_unless_asleep", lambda sides: None)
    settings = Settings(replicas=(4,), rounds=3, peers=("hand-written", "unmerged"), quick=True)
    rows = [row.as_json() for row in training.measure("deep", settings)]
    assert [(row["subject"], row["baseline"], row["ratio"], row["verdict"]) for row in rows] == [
        ("ours", "hand-written", 0.25, "met"),
        ("unmerged", "ours", 3, None),
    ]


def test_a_turn_times_its_steps_but_not_its_preparation_or_warm_up(monkeypatch):
    clock, costs = SimpleNamespace(now=0), iter([500, 3, 4, 5])

    def step():
        clock.now += next(costs)
        return 0.5

    def prepare(case):
        clock.now += 7000
        return nullcontext(step)

    line = Mock(**{"recv.side_effect": [Request("case", steps=3), EOFError]})
    monkeypatch.setattr(sys, "argv", ["side", "address"])
    monkeypatch.setattr(turns, "Client", lambda address: nullcontext(line))
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    turns.serve(prepare)
    line.send.assert_called_once_with(Turn(seconds_a_step=4, result=0.5))


def test_a_side_that_is_a_step_ahead_is_refused_and_no_process_is_left():
    launches = {name: training.launches(2)[name] for name in ("ours", "hand-written")}
    request = Request(("deep", 2), steps=3)
    with started(launches) as sides:
        get_ready(sides, request)
        processes = [process for side in sides.values() for process in side.processes()]
        sides["ours"].turn(Request(("deep", 2), steps=1, warm_up=False))
        with pytest.raises(BenchmarkError, match=r"same result: ours .*, hand-written "):
            get_ready(sides, request)
    _, left = psutil.wait_procs(processes, timeout=stretched(5))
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
    monkeypatch.setattr("benchmarks.settings.find_spec", lambda name: None)
    settings = Settings(replicas=(2,), rounds=1, peers=("torch",), quick=True)
    (row,) = training.measure("deep", settings)
    assert (row.baseline_value, row.ratio, row.verdict) == (None, None, "skipped")
    assert "pip install torch" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "verdict"), [(2.5, "met"), (2.6, "missed")])
def test_a_target_bounds_the_ratio(value, verdict):
    assert Comparison("deep", "ours", value, "peer", 2.0, target=1.25).verdict == verdict


def test_the_chosen_layers_agree_with_pytorchs_and_are_summed_up():
    pytest.importorskip("torch")
    flags = ["--layers", "max-pool-b,swiglu-float16", "--rounds", "1", "--json"]
    command = [sys.executable, "-m", "benchmarks", "layers", *flags]
    output = subprocess.check_output(command, cwd=ROOT, timeout=stretched(100))
    first, second, mean, worst = json.loads(output)["sections"]["layers"]
    assert (first["case"], second["case"]) == ("swiglu-float16", "max-pool-bfloat16")
    assert mean["ratio"] == pytest.approx(math.sqrt(first["ratio"] * second["ratio"]))
    assert worst["ratio"] == max(first["ratio"], second["ratio"])
    assert mean["target"] is None


@pytest.mark.parametrize("wrong", [1.1, math.nan])
def test_a_layer_with_a_wrong_gradient_is_refused(wrong):
    right = [np.ones((4, 4))] * 2
    with pytest.raises(BenchmarkError, match=r"gelu-bfloat16 differ by .* in gradient 1"):
        layers.check_values("gelu-bfloat16", [right[0], right[1] * wrong], right)


def test_each_script_whose_estimate_is_checked_can_be_timed():
    cases = list(accuracy.cases([2]))
    for case in cases:
        with ExitStack() as sessions:
            case.timer(sessions)()
    assert [len(case.samples) for case in cases] == [1] * len(accuracy.SCRIPTS)


def test_the_llama_trains_as_pytorchs_does():
    pytest.importorskip("torch")
    launches = {name: training.launches(2)[name] for name in ("ours", "torch")}
    with started(launches) as sides:
        losses = {
            n: side.turn(Request(("llama-float32", 2), 8)).result for n, side in sides.items()
        }
    assert losses["ours"] == pytest.approx(losses["torch"], rel=1e-5)
    assert losses["ours"] < 0.95 * math.log(256)
