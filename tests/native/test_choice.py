"""Which programs get native kernels, and that all replicas then run the same ones."""

import json
import sys

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._native.processor import InstructionSet, instruction_set
from tests.harness import evaluate
from tests.native.both import NUMPY, schedule
from tests.processes import cli, execute, mpirun, write_script

SMALL, LARGE = np.ones((8, 8), np.float32), np.ones((512, 1024), np.float32)

MODEL = """
    import hashlib, json, sys
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    @ops.custom_op
    def has_compiler(x):
        return np.full_like(x, "llvmlite" in sys.modules)

    def run(**options):
        rng = np.random.default_rng(0)
        ir = rs.Ir(2)
        with ir.main_graph:
            x = rs.variable(rng.normal(size=(300, 1001)), rs.float32)
            y = ops.gelu(x * 2)
            y = ops.softmax(y, 1)
            results = [y, has_compiler(y[0, 0])]
            streams = [rs.d2h_stream(t.shape, t.dtype) for t in results]
            for stream, t in zip(streams, results):
                ops.host_store(stream, t)
        with rs.Session(ir, options=options) as session:
            y, compilers = map(session.run().get, streams)
        return [hashlib.sha256(own).hexdigest() for own in y], compilers.tolist()

    (bits, compilers), (numpy, _) = run(), run(native_kernels=False)
    print(json.dumps({"bits": bits, "numpy": numpy, "compilers": compilers}))
"""


def is_native(x, options=None):
    steps = schedule(lambda x: ops.relu(x * 2), x, options=options)
    return [step["op"] for step in steps] == ["fused"]


def test_only_programs_that_would_gain_are_fused():
    assert is_native(LARGE) and not is_native(SMALL) and not is_native(LARGE, NUMPY)


def test_the_variable_decides_unless_the_option_does(monkeypatch):
    monkeypatch.setenv("REPLICASIM_NATIVE_KERNELS", "1")
    assert is_native(SMALL) and not is_native(SMALL, NUMPY)
    monkeypatch.setenv("REPLICASIM_NATIVE_KERNELS", "0")
    assert not is_native(LARGE) and is_native(SMALL, {"native_kernels": True})
    monkeypatch.setenv("REPLICASIM_NATIVE_KERNELS", "off")
    with pytest.raises(ValueError, match="REPLICASIM_NATIVE_KERNELS must be 0 or 1, not 'off'"):
        is_native(SMALL)


def test_other_dtypes_keep_numpy_s_kernels():
    x = np.array([2**30 + 1, -7], np.int32)
    assert evaluate(lambda x: ops.abs(x) + 1, x, options={"native_kernels": True}).tolist() == [
        2**30 + 2,
        8,
    ]


def on_two_cpus(folder, lacking):
    """The model's output when the second rank's CPU lacks these features."""
    command = [sys.executable, "-m", "replicasim", "run", write_script(folder, MODEL)]
    second = ["env", f"NPY_DISABLE_CPU_FEATURES={lacking}", *command]
    cache = {"REPLICASIM_CACHE": str(folder / "cache")}
    done = execute(*mpirun(1), *command, ":", "-n", "1", *second, env=cache)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_ranks_on_unlike_cpus_get_the_same_bits_and_only_the_host_compiles(tmp_path):
    alike = on_two_cpus(tmp_path, "")
    assert alike["bits"][0] == alike["bits"][1] != alike["numpy"][0]
    assert alike["compilers"] == [True, False]
    if instruction_set() > InstructionSet.AVX2:
        assert on_two_cpus(tmp_path, "X86_V4")["bits"] == alike["bits"]


@pytest.mark.slow
def test_if_one_rank_cannot_use_the_code_none_does(tmp_path):
    found = on_two_cpus(tmp_path, "X86_V3")
    assert found["bits"] == found["numpy"] and found["compilers"] == [False, False]


@pytest.mark.slow
def test_the_schedule_the_profile_and_the_trace_show_the_members(tmp_path):
    script, trace = write_script(tmp_path, MODEL), tmp_path / "trace.json"
    lines = [line.split()[:3] for line in cli("schedule", script).stdout.splitlines()]
    start = [line[1:2] for line in lines].index(["fused"])
    assert [line[:2] for line in lines[start + 1 : start + 4]] == [
        ["+", op] for op in ("mul", "gelu", "softmax")
    ]
    assert ["After", "fusing:"] in [line[:2] for line in lines]
    assert "fused" not in cli("schedule", "--no-native-kernels", script).stdout

    profile = cli("run", "--profile", "--trace", trace, script).stderr
    assert "model.py:15: mul, gelu" in profile and "model.py:16: softmax" in profile
    events = json.loads(trace.read_text())["traceEvents"]
    assert {e["args"]["members"] for e in events if e["name"] == "fused"} == {"mul, gelu, softmax"}


def test_values_inside_a_chain_take_no_memory():
    ir = rs.Ir()
    with ir.main_graph:
        w = rs.variable(LARGE)
        ops.scaled_add_(w, ops.tanh(w) * ops.exp(w), b=0.1)
    assert rs.compile(ir).memory()["temporary_bytes"] == 0
    assert rs.compile(ir, NUMPY).memory()["temporary_bytes"] >= 2 * LARGE.nbytes


def test_avx512_is_found_by_the_names_of_numpy_2_3(monkeypatch):
    features = dict.fromkeys(("AVX2", "FMA3", "F16C", "AVX512_SKX"), True) | {"AVX512_SPR": False}
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", features)
    assert instruction_set.__wrapped__() is InstructionSet.AVX512
