"""The digits examples in the style of `popxl_addons`."""

import copy
import re
import runpy
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import replicasim as rs
from replicasim._cli import cli
from replicasim._support import script_context
from tests.processes import EXAMPLES

STYLES = ["accumulated", "pipelined", "remote", "phased"]


def run(name, replicas):
    """The example's globals after an epoch, and its first session's Ir."""
    irs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, "--epochs", "1"])
        patch.syspath_prepend(EXAMPLES)
        with script_context.entered(replicas=replicas, on_ir=[irs.append]):
            return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), irs[0]


@pytest.fixture(scope="module")
def plain():
    main = run("digits.py", 1)[1].main_graph
    return [main.get_tensor(f"{kind}{layer}")._data for layer in range(3) for kind in "wb"]


@pytest.mark.parametrize("style", STYLES)
def test_it_gives_the_plain_weights(style, plain):
    for found, expected in zip(run(f"digits_{style}.py", 4)[0]["trained"], plain, strict=True):
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_compare_accepts_shards_over_part_of_the_replicas():
    assert rs.compare(EXAMPLES / "digits_remote.py", replicas=4, steps=1)


@pytest.mark.parametrize("style", STYLES)
def test_the_commands_name_the_examples_own_lines(style, monkeypatch, tmp_path):
    for name in ("argv", "path", "excepthook"):
        monkeypatch.setattr(sys, name, copy.copy(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    page, script, text = tmp_path / "report.html", EXAMPLES / f"digits_{style}.py", ""
    for command in ["schedule"], ["tiles"], ["estimate", "--machine=h100"], ["report", "-o", page]:
        result = CliRunner().invoke(cli, [*map(str, command), "-n", "4", str(script)])
        assert result.exit_code == 0, result.output
        text += result.output
    files = set(re.findall(r"(\w+\.py):\d+", text + page.read_text()))
    assert script.name in files and all((EXAMPLES / name).exists() for name in files)
