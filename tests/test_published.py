"""The published figures, on the rows that compile quickly. docs/accuracy.md has them all."""

import csv
import io
import json
import statistics

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from benchmarks.published import fit
from benchmarks.published.__main__ import main
from benchmarks.published.configuration import Configuration
from benchmarks.published.regression import Free, Measurement
from benchmarks.published.regression import fit as regress
from benchmarks.published.runs import RUNS, Run, read_runs
from benchmarks.published.table import Row
from replicasim._cost.accelerator import Constants, built_in, fitted_constants

ROWS = {row.text("id"): row for row in read_runs()}
MEASURED = ("source", "step_seconds", "peak_memory_bytes", "reported", "notes")
SMALL = ROWS["simumax-llama3-405b-l4-tp4-pp1-dp2-mbc4"].cells | {"layers": "1"}
SMALL |= {"devices_per_node": "4", "inter_node_bytes_per_s": "12.5e9"}


@pytest.mark.parametrize(
    "name",
    [
        "narayanan-1.7b",
        "mpt-125m-8xa100-40gb-seq2048",
        "titan-llama3-8b-128xh100-compiled",
        "simumax-llama3-70b-l12-tp2-cp4-pp1-dp1-seq32768-mbc4",
    ],
)
def test_a_run_of_each_framework_is_predicted(name):
    seconds, memory = Run(row := ROWS[name]).predict()
    assert seconds == pytest.approx(row.number("step_seconds"), rel=0.08)
    if measured := row.number("peak_memory_bytes"):
        assert memory == pytest.approx(measured, rel=0.1)


def test_large_collectives_meet_their_target_with_the_constants_that_a_refit_gives():
    calls = fit.collective_times()
    large = [m for m in calls if m.weight == 1]
    assert statistics.fmean(abs(m.predict(m.machine) / m.measured - 1) for m in large) < 0.15
    refitted = fit.fit_network(calls).of("hopper")
    stored = fitted_constants("hopper")
    assert refitted == pytest.approx({name: stored[name] for name in refitted}, rel=0.02)


def test_a_fit_finds_a_known_constant_despite_an_outlier():
    def seconds(machine):
        return 1 / machine.matmul_efficiency

    h100 = built_in()["h100"]
    truth = seconds(replace(h100, matmul_efficiency=0.6))
    measured = [Measurement("", "", h100, truth * off, seconds) for off in (*[1] * 40, 3)]
    free = [Free("matmul_efficiency", 1, 1), Free("launch_seconds", 1)]
    found = regress(measured, free, Constants(), rounds=1)
    assert found.of("hopper") == pytest.approx(
        {"matmul_efficiency": 0.6, "launch_seconds": 4e-6}, rel=0.01
    )
    assert found.of("blackwell") == found.of("hopper")


def saved(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def predict(tmp_path):
    def run(text, *flags):
        (path := tmp_path / "runs.csv").write_bytes(text.encode())
        return CliRunner().invoke(main, ["-j1", *flags, str(path)])

    return run


def test_only_the_configuration_counts_however_it_is_saved(predict):
    (expected,) = json.loads(predict(saved(SMALL), "--json").stdout)
    assert list(expected) == ["id", "step_seconds", "peak_memory_bytes"]
    bare = SMALL | dict.fromkeys(MEASURED, "")
    typed = {f" {k.title()} ": f" {v} " for k, v in reversed(bare.items())}
    spreadsheet = bare | {"vocab": "128,256", "tp": "4.0", "sequence_parallel": "TRUE"}
    for text in (
        "\ufeff" + saved(spreadsheet) + ",,,\r\n",
        "Our runs\n\n" + saved(typed, delimiter="\t"),
        saved(bare | {"inter_node_bytes_per_s": "1,25E+10", "dtype": "BF16"}, delimiter=";"),
    ):
        assert json.loads(predict(text, "--json").stdout) == [expected]


def test_reserved_memory_is_more_than_allocated(predict):
    result = predict(saved(SMALL, SMALL | {"memory_kind": "reserved"}), "--json")
    allocated, reserved = (row["peak_memory_bytes"] for row in json.loads(result.stdout))
    assert reserved == built_in()["b200"].reserved_bytes(allocated) > allocated


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"device": "B2000"}, "Did you mean 'b200'?"),
        ({"layers": "many"}, "layers must be a number from 0, not 'many'."),
        ({"seq": ""}, "seq is empty."),
        ({"devices": "16"}, "tp x pp x cp x dp is 8, not 16."),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"dtype": "fp8", "device": "A100-80GB"}, "a100-80gb has no float8 products."),
        ({"ffn": ""}, "ffn is empty"),
        ({"memory_kind": "peak"}, "memory_kind must be allocated or reserved"),
    ],
)
def test_a_bad_row_is_named_and_gets_no_figures(predict, cells, message):
    result = predict(saved(SMALL | cells), "--json")
    assert result.exit_code == 1
    assert f"line 2 ({SMALL['id']}): " in result.stderr and message in result.stderr
    assert json.loads(result.stdout)[0]["step_seconds"] is None


def test_the_table_gives_errors_and_a_bad_row_costs_no_other(predict):
    rows = SMALL | {"tp": "3"}, SMALL | {"more": "1"}, SMALL | {"peak_memory_bytes": "?"}
    result = predict(saved(*rows), "-j2")
    assert "The mean error of the step is" in result.stdout and "over 1 run." in result.stdout
    assert [line[:6] for line in result.stderr.splitlines()] == ["line 2", "line 3", "line 4"]


def test_an_unforeseen_failure_costs_only_its_row(predict):
    result = predict(saved(SMALL | {"id": "vast", "seq": "1e15"}, SMALL | {"pp": ""}), "--json")
    vast, usual = json.loads(result.stdout)
    assert (vast["id"], vast["step_seconds"]) == ("vast", None) and usual["step_seconds"] > 0


def configured(**cells):
    return Configuration(Row(2, SMALL | cells))


def test_empty_cells_and_other_spellings_mean_the_usual():
    usual = configured(kv_heads="128")
    empty = dict.fromkeys(("kv_heads", "dp", "cp", "micro_batch", "dtype", "attention"), "")
    other = configured(**empty, device="NVIDIA B200 SXM")
    assert (other.config, other.plan, other.machine) == (usual.config, usual.plan, usual.machine)
    assert other.remarks[-1] == "dtype is empty, and taken as bf16." and not usual.remarks
    assert configured(dtype="BFloat16").plan == usual.plan
    assert configured(device="A100 80GB").machine.name == "a100-80gb"


@pytest.mark.parametrize(
    ("cells", "sizes"),
    [
        ({"heads": "10", "kv_heads": "10", "hidden": "1280"}, (12, 12, 128, 53248)),
        ({"kv_heads": "2", "ffn": "1001"}, (128, 4, 128, 1004)),
        ({"cp": "64", "devices": ""}, (256, 32, 64, 53248)),
    ],
)
def test_sizes_that_the_plan_does_not_divide_are_adapted_and_named(cells, sizes):
    found = configured(**cells)
    config = found.config
    assert (config.heads, config.kv_heads, config.head_size, config.ffn) == sizes
    assert "So that the plan divides them" in found.remarks[0]
    found.plan.check(config, found.seq)


def test_float8_speeds_up_the_layers_alone_and_is_marked():
    def saving(layers):
        half, narrow = (
            Run(Row(2, SMALL | {"layers": layers, "dtype": d})) for d in ("bf16", "fp8")
        )
        assert "unvalidated" in narrow.configuration.remarks[0]
        seconds = half.predict().step_seconds, narrow.predict().step_seconds
        assert seconds[0] / 2 < seconds[1] < seconds[0]
        return seconds[0] - seconds[1]

    assert saving("2") == pytest.approx(2 * saving("1"), rel=0.1)


def test_a_missing_column_is_named(predict):
    result = predict(RUNS.read_text().replace(",hidden,", ",width,", 1))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "it has no column named hidden." in result.stderr
