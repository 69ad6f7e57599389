import json
import re
from itertools import pairwise

import pytest
from click.testing import CliRunner

import replicasim as rs
from replicasim import ops
from replicasim._cli import cli as command_line
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.schedule import schedule
from tests.processes import cli, write_script

MODEL = """
    import os
    import popxl
    from popxl import ops

    def build(count):
        ir = popxl.Ir(popxl.available_replicas(4))
        with ir.main_graph:
            for index in range(count):
                w = popxl.variable([1.0] * 4, name=f"w{index}")
                w += ops.collectives.replicated_all_reduce(w)
        return ir

    print("building")
    os.system("echo from a child")
"""
SESSIONS = """
    for count in (2, 3):
        with popxl.Session(build(count), options={"merge_limit": 32}) as session:
            session.run()
            print("ran", count)
"""


def as_json(tmp_path, text, *flags, **how):
    result = cli("schedule", "--json", *flags, write_script(tmp_path, text), **how)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_it_stops_at_the_first_session_and_needs_no_mpi(tmp_path):
    env = {"MPI4PY_LIBMPI": "none", "PYTHONUNBUFFERED": ""}
    found, said = as_json(tmp_path, MODEL + SESSIONS, "-n", 4096, env=env)
    assert (found["replicas"], found["mpi_calls"], found["mpi_bytes"]) == (4096, 1, 32)
    assert found["before_merging"]["mpi_calls"] == 2
    assert (
        said == "building\nfrom a child\nStopped the script at its first Session (model.py:17).\n"
    )
    merged = found["steps"][0]
    assert (merged["op"], merged["line"], merged["grouping"]["size"]) == (
        "MultiReplicatedAllReduce",
        10,
        4096,
    )
    assert [member["inputs"][0]["name"] for member in merged["members"]] == ["w0", "w1"]


@pytest.mark.parametrize("ranks", [None, 4])
def test_earlier_sessions_run_for_real(tmp_path, ranks):
    found, said = as_json(tmp_path, MODEL + SESSIONS, "--session", 2, ranks=ranks)
    assert found["mpi_calls"] == 2
    assert "ran 2" in said
    assert "ran 3" not in said


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        (["--no-merge"], 2),
        (["--merge-limit", "16"], 2),
        (["--merge-kinds", "all-gather,reduce_scatter"], 2),
        (["--no-contiguate"], 2),
        (["--serial"], 2),
        (["--merge-kinds", "all-reduce", "--contiguate"], 1),
    ],
)
def test_flags_win_over_the_sessions_options(tmp_path, flags, calls):
    assert as_json(tmp_path, MODEL + SESSIONS, *flags)[0]["mpi_calls"] == calls


def test_without_a_session_it_takes_the_last_ir(tmp_path):
    found, said = as_json(tmp_path, MODEL + "    build(1); build(5)", "--collectives")
    assert [len(step["members"]) for step in found["steps"]] == [5]
    assert "its last Ir" in said


@pytest.mark.parametrize(
    ("ending", "flags", "message"),
    [
        ("", [], "without making an Ir"),
        ("    popxl.Ir()", [], "The Ir has no ops"),
        ("    1 / 0", [], "ZeroDivisionError"),
        (SESSIONS, ["-n", 1, "--session", 3], "no Session 3: the script ended after 2 Sessions"),
    ],
)
def test_nothing_to_inspect(tmp_path, ending, flags, message):
    result = cli("schedule", "--json", *flags, write_script(tmp_path, MODEL + ending))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_table(tmp_path):
    named = MODEL.replace('f"w{index}"', 'f"w{index}\\x1b[31m"') + "    build(2)"
    lines = cli("schedule", "--collectives", write_script(tmp_path, named)).stdout.splitlines()
    words = [" ".join(line.split()) for line in lines[-7:]]
    assert words[:2] == [
        "# op grouping bytes source tensors",
        "0 MultiReplicatedAllReduce add all 4 32 B model.py:10 2 members",
    ]
    assert words[2].startswith("+ replicated_all_reduce add all 4 16 B model.py:10")
    assert words[2].endswith("float32[4] <- w0\\x1b[31m")
    assert words[-2:] == [
        "Before merging: 4 steps, 2 MPI calls, 32 B",
        "After merging: 3 steps, 1 MPI call, 32 B",
    ]


all_reduce = ops.collectives.replicated_all_reduce


def described(fn, **options):
    ir = rs.Ir(4)
    with ir.main_graph:
        fn(rs.variable([1.0, 2.0]))
    return schedule(compile_ir(ir, rs.Options(**options)), explained=True)


def looped(fn, x, count):
    return ops.repeat(rs.gir().create_graph(fn, x), count, x)[0]


def apart(x):
    all_reduce(x)
    all_reduce(-x)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lambda x: all_reduce(-all_reduce(x)), {}, "it depends on that one, through negate at"),
        (
            lambda x: (all_reduce(x), all_reduce(x, "max")),
            {},
            "reductions differ (max here, add there)",
        ),
        (lambda x: (all_reduce(x), all_reduce(ops.cast(x, rs.int32))), {}, "dtypes differ"),
        (
            lambda x: (all_reduce(x), all_reduce(x, group=rs.gir().replica_grouping(2))),
            {},
            "groupings differ",
        ),
        (lambda x: (all_reduce(x), ops.collectives.replicated_all_gather(x)), {}, "kinds differ"),
        (lambda x: looped(all_reduce, all_reduce(x), 2), {}, "not in the same loop body"),
        (apart, {"merge": False}, "merging is off"),
        (apart, {"merge_limit": 8}, "together they are 16 B, over the merge limit of 8 B"),
        (apart, {"merge_kinds": ["all-gather"]}, "all-reduce is not among the merge kinds"),
        (apart, {"schedule": "serial"}, "is written between them, and the schedule is serial"),
        (
            lambda x: (all_reduce(x), all_reduce(ops.exp(-x))),
            {"schedule": "serial", "native_kernels": True},
            "(step 1) is written between them",
        ),
    ],
)
def test_why_two_collectives_are_apart(fn, options, reason):
    (found,) = [s["not_merged"] for s in described(fn, **options)["steps"] if "not_merged" in s]
    assert reason in found


def test_a_reason_numbers_the_steps_that_it_names():
    def layers(x):
        x = looped(ops.relu, x, 2)
        for _ in range(3):
            x = all_reduce(-x)

    steps = described(layers)["steps"]
    calls = [number for number, step in enumerate(steps) if step["grouping"]]
    for earlier, later in pairwise(calls):
        named = re.findall(r"\(step (\d+)\)", steps[later]["not_merged"])
        assert named == [str(earlier), str(later - 1)]
    assert len(calls) == 3


def test_loops_multiply_and_branches_count_their_costlier_side():
    def branch(x):
        sides = [
            rs.gir().create_graph(fn, x) for fn in (ops.negate, lambda x: looped(all_reduce, x, 5))
        ]
        return ops.conditional(rs.constant(True), *sides, [x], [x])[0]

    # Each time, one call for the replicas to compare their conditions.
    assert described(lambda x: looped(branch, x, 3))["mpi_calls"] == 3 * (1 + 5)


def test_groups_draws_a_grouping_and_its_transpose():
    result = CliRunner().invoke(command_line, "groups -n 8 --stride 2 --size 2")
    lines = result.output.splitlines()
    assert lines[3] == "  group 1  .  #  .  #  .  .  .  .   1, 3"
    assert lines[7] == "Transpose: 2 groups of size 4, no single stride"
    assert lines[9] == "  group 0  #  #  .  .  #  #  .  .   0-1, 4-5"


def test_groups_refuses_one_that_does_not_divide():
    result = CliRunner().invoke(command_line, "groups -n 8 --size 3")
    assert result.exit_code == 2
    assert "does not divide the 8 replicas" in result.output
