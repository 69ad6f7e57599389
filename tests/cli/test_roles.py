"""How the commands show roles."""

import json
import re
from pathlib import Path

import pytest

import replicasim as rs
from tests.passes.programs import weight
from tests.pipelines import on
from tests.processes import cli, write_script
from tests.reports.pages import data_of, page_of

pytestmark = pytest.mark.timeout(120)

EXAMPLE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/pipelines.md").read_text(), re.S
)[1]


def lopsided(sizes=(1024, 4096)):
    ir = rs.Ir(2)
    with ir.main_graph:
        for stage, size in enumerate(sizes):
            on(stage, lambda w: rs.ops.add_(w, w * 2), weight(f"w{stage}", (size,)))
    return ir


def test_figures_are_those_of_the_fullest_role():
    options = {"target": rs.Target(tiles=1)}
    compilation = rs.compile(lopsided(), options)
    estimate, tiles = compilation.estimate(), compilation.tiles()
    assert [role["peak_bytes"] for role in tiles["roles"]] == [2 * 4096 + 4, 2 * 16384 + 4]
    assert tiles["ipus"][0]["peak_bytes"] == 2 * 16384 + 4
    small, large = estimate["roles"]
    assert (small["replicas"], large["replicas"]) == ([0], [1])
    for key in ("peak_memory_bytes", "step_seconds"):
        assert small[key] < large[key] == estimate[key]
    assert compilation.memory()["persistent_bytes"] == 16384


def test_the_page_has_a_level_for_each_row_of_the_schedule():
    page = page_of(lopsided())
    data = data_of(page)
    assert "role 1 (replica 1)" in page
    assert data["ipus"][0]["steps"] == sum(map(len, data["schedule"]["after"])) == 6


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("schedule", ["role 0 (replica 0)", "replicated_permute 0->1", "(replica 1): 1 variable"]),
        ("tiles", ["role 1 (replica 1): peak on a tile"]),
        ("estimate", ["the fullest role's"]),
    ],
)
def test_commands_name_the_roles(tmp_path, command, phrases):
    result = cli(command, write_script(tmp_path, EXAMPLE))
    assert [phrase for phrase in phrases if phrase not in result.stdout] == []


def test_the_documented_pipeline_runs_with_a_profile_and_a_trace(tmp_path):
    trace = tmp_path / "trace.json"
    result = cli("run", "--profile", "--trace", trace, write_script(tmp_path, EXAMPLE), ranks=2)
    assert result.returncode == 0, result.stderr
    assert "role 1 (replica 1)" in result.stdout + result.stderr
    events = json.loads(trace.read_text())["traceEvents"]
    (track,) = [e["tid"] for e in events if e.get("args") == {"name": "replica 1 (role 1)"}]
    names = {event["name"] for event in events if event.get("tid") == track}
    assert {"role 1 (replica 1)", "host_store"} <= names
    assert "host_load" not in names
