import csv
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

import replicasim as rs
from benchmarks.published import DATA
from replicasim._cost.accelerator import Accelerator, built_in
from replicasim._cost.machine import MachineFileError, load, parse
from tests.cost.test_machine import MACHINE, TEXT, refusal
from tests.processes import ROOT

VERSION_2 = Path(__file__).with_name("accelerator_version_2.json")
PUBLISHED = list(csv.DictReader((DATA / "accelerators.csv").read_text().splitlines()))
H100 = built_in()["h100"]


def document(**fields):
    return json.dumps({"version": 2} | fields)


@pytest.mark.parametrize("row", PUBLISHED, ids=lambda row: row["device"])
def test_each_published_device_is_built_in_with_its_figures(row):
    machine = load(row["device"])
    figures = {k: float(v) for k, v in row.items() if v and k not in ("device", "source", "notes")}
    assert {name: getattr(machine, name) for name in figures} == figures
    assert parse(json.dumps(machine.as_json()).encode()) == machine


def test_devices_without_measurements_are_marked():
    tables = ((DATA / name).read_text() for name in ("collectives.csv", "training_runs.csv"))
    measured = {r["device"].lower() for t in tables for r in csv.DictReader(t.splitlines())}
    for name, machine in built_in().items():
        assert ("unvalidated" in machine.assumptions()[0]) == (name not in measured)
    assert "835 TFLOP/s, is assumed" in load("h100-96gb-500w").assumptions()[0]


def test_version_2_opens_and_says_what_it_changed():
    machine = load(VERSION_2)
    changes = {"name": "our cluster", "devices_per_node": 4, "inter_node_bytes_per_s": 12.5e9}
    assert machine == replace(H100, **changes)
    assert (
        "changed from h100: devices_per_node, inter_node_bytes_per_s." in machine.assumptions()[1]
    )


def test_a_new_peak_moves_the_measured_rate_with_it():
    machine = parse(document(base="h100", half_flops=H100.half_flops / 2).encode())
    assert machine.best_flops(rs.bfloat16) == H100.best_flops(rs.bfloat16) / 2


def test_a_device_of_ones_own_is_unvalidated_and_takes_its_architectures_constants():
    required = ("fp32_flops", "half_flops", "memory_bytes", "memory_bytes_per_s")
    required += ("devices_per_node", "intra_node_bytes_per_s", "inter_node_bytes_per_s")
    figures = {name: getattr(H100, name) for name in required}
    machine = parse(document(architecture="hopper", **figures).encode())
    assert not machine.validated
    assert machine.intra_node_hop_seconds == H100.intra_node_hop_seconds


def test_a_file_comes_before_a_device_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("h100").write_text(TEXT)
    Path("b200").mkdir()
    assert (load("h100"), load("b200").name) == (MACHINE, "b200")
    with pytest.raises(MachineFileError, match=r"Did you mean 'mi300x'\? Choose from a100-40gb, "):
        load("MI300")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"base": "h1000"}, "'base' must name a built-in machine, not \"h1000\". Did you mean"),
        ({"base": "h100", "memory_byte": 1}, "Did you mean 'memory_bytes'?"),
        ({"base": "h100", "node_links": "ring"}, "'node_links' must be \"switch\", "),
        ({"base": "h100", "matmul_efficiency": 1.5}, "must be a number from 1e-6 to 1, not 1.5."),
        ({"base": "h100", "measured_bf16_flops": 1e15}, "must not be more than 'half_flops'."),
        ({"half_flops": 1e15}, "'fp32_flops' is missing."),
    ],
)
def test_faults_are_explained(fields, message):
    assert message in refusal(document(**fields))


def test_each_bad_field_is_named():
    for name in Accelerator.__struct_fields__:
        for bad in (-1, None, [1], float("nan")):
            assert refusal(document(**{"base": "h100", name: bad})).startswith(f"{name!r} must ")


def test_every_field_and_device_is_documented_and_the_example_loads():
    page = (ROOT / "docs" / "machines.md").read_text()
    assert {*Accelerator.__struct_fields__, *built_in()} <= set(re.findall(r"`([\w-]+)`", page))
    assert parse(re.search(r"(?s)```json(.*?)```", page)[1].encode()).base == "h100"
