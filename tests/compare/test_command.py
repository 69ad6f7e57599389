"""`replicasim compare`, its section of the report, and the examples."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import replicasim as rs
from benchmarks.mutations import comparing
from replicasim._cli import cli
from replicasim._compare.sessions import instrument, journal
from tests.compare import programs

SCRIPT = """\
import sys
import numpy as np
import replicasim as rs
from replicasim import ops

n = rs.available_replicas()
ir = rs.Ir(replication=2 if "fixed" in sys.argv else n)
with ir.main_graph:
    w = rs.variable(np.random.normal(size=3), name="<w>")
    g = ops.collectives.replicated_all_reduce(ops.sin(w), sys.argv[1])
    ops.scaled_add_(w, g, b=-0.1)
with rs.Session(ir) as session:
    while True:
        print("a step", session.run())
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path", "excepthook"):
        value = getattr(sys, name)
        monkeypatch.setattr(sys, name, value if callable(value) else list(value))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    return lambda text: CliRunner().invoke(cli, text.split())


def test_the_exit_code_is_the_verdict(command):
    same = command("compare -n 2 --steps 2 model.py mean")
    assert same.exit_code == 0
    stopped, summary = same.output.splitlines()
    assert "stopped in Session 1 (model.py:12)" in stopped and "--session 2" in stopped
    assert summary == "The runs on 2 replicas and 1 agree over 2 steps, in 1 variable."
    fixed = command("compare -n 2 model.py mean fixed")
    assert fixed.exit_code == 2 and "Ir at model.py:7 ignores available_" in fixed.output


def test_json_names_the_line(command):
    done = command("compare -n 2 --json model.py add")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["agree"], found["verdict"]) == (1, False, "differ")
    assert (found["difference"]["line"], found["difference"]["code"]) == (10, "scaled")
    assert [(r["name"], r["status"], r["step"]) for r in found["results"]] == [
        ("<w>", "differs", 1)
    ]
    assert {line["op"]: line["relation"] for line in found["lines"]}["sin"] == "equal"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("compare model.py", "Give the replica count"),
        ("compare -n 1 model.py", "Give two counts"),
        ("compare -n 2 absent.py", "Cannot open"),
        ("compare -n 2 --layout w model.py", "NAME=HOW"),
        ("compare -n 2 --layout w=rows model.py", "There is no layout 'rows'"),
        ("report -o page.html --steps 2 model.py", "need --compare"),
    ],
)
def test_bad_input_is_refused(command, text, words):
    done = command(text)
    assert done.exit_code == 2 and words in done.output


def test_the_report_shows_the_first_difference(command):
    assert command("report -n 2 --compare -o page.html model.py add").exit_code == 0
    page = Path("page.html").read_text()
    section = page[page.index('<section id="comparison">') :].partition("</section>")[0]
    assert "model.py:10" in section and "2.00 times the reference" in section
    assert "&lt;w&gt;" in section and "<w>" not in section
    assert "without running the program" not in page


def test_the_callers_generators_are_left_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    rs.compare(np.random.normal, replicas=2)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_mistake_is_found_when_intermediates_are_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(instrument, "MOST_VALUES", 20)
    found = rs.compare(programs.regression, ["sum"], replicas=2)
    assert found.verdict == "differ" and "were left out" in str(found)
    assert rs.compare(programs.regression, replicas=2)


def test_the_python_form_runs_a_script_that_imports_popxl(tmp_path):
    (tmp_path / "model.py").write_text(
        SCRIPT.replace("from replicasim import", "from popxl import")
    )
    # In a process of its own, since other tests have made `popxl` importable in this one.
    call = "import replicasim; print(replicasim.compare('model.py', replicas=2).difference)"
    done = subprocess.run(
        [sys.executable, "-c", call], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    # It has no arguments, so it fails after its imports and before it needs any replica.
    assert "IndexError" in done.stdout


def test_an_endless_script_that_trains_nothing_is_stopped(monkeypatch):
    monkeypatch.setattr(journal, "MOST_RUNS", 5)
    found = rs.compare(programs.serves_for_ever, replicas=2)
    assert found and "The script was stopped" in str(found)


@pytest.mark.parametrize(
    ("mutation", "said"),
    [
        # A key's bias has a gradient of zero, which must not clear the collective behind it.
        (108, "2.00 times the reference"),
        # The targets' logits are summed over the wrong group, and the losses still average out.
        (93, "not those that are needed there"),
    ],
)
def test_a_mutation_of_the_transformer_is_judged_at_its_line(mutation, said):
    found = comparing.compared("tp-dp", mutation, "fp32", steps=1)
    assert found.verdict == "differ" and said in str(found), found
    assert comparing.naming(found.difference, "tp-dp", mutation) == "at its line"
