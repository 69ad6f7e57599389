"""Fitting prices to times: real ones that others published, and ones whose prices are known."""

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

import replicasim as rs
from replicasim import ops
from replicasim._cost import calibration, probes
from replicasim._cost.calibration import Measurement, fit
from replicasim._cost.machine import DEFAULT
from replicasim._cost.timing import timing
from replicasim._cost.work import workload
from replicasim._native.processor import InstructionSet
from replicasim._passes.pipeline import compile_ir
from replicasim.ops._needed import needed
from tests.cost.test_machine import MACHINE

# Microseconds for a call on eight A100s with NCCL 2.27.3, by the bytes of the larger buffer.
# From nccl_perf.parquet of NVIDIA's ai-dynamo/aiconfigurator.
SIZES = [2**10, 2**13, 2**16, 2**19, 2**22, 2**25, 2**28]
MICROSECONDS = {
    "all_gather": [14.98, 14.58, 21.15, 21.93, 47.95, 217.6, 1216.8],
    "reduce_scatter": [15.25, 14.52, 18.04, 19.08, 52.03, 210.0, 1149.5],
    "all_reduce": [21.77, 21.27, 28.06, 30.08, 77.31, 367.0, 2182.5],
}
# One way, from NVIDIA's whitepaper.
NVLINK_BYTES_PER_SECOND = 300e9
CALLS = 1000


def published(kind):
    """Each measurement was a loop of calls, with nothing between them."""

    def call(x):
        needed(getattr(ops.collectives, f"replicated_{kind}")(x))

    for nbytes, microseconds in zip(SIZES, MICROSECONDS[kind], strict=True):
        ir = rs.Ir(8)
        with ir.main_graph:
            x = ops.init((nbytes // 4 // (8 if kind == "all_gather" else 1),), rs.float32)
            ops.repeat(ir.create_graph(call, x), CALLS, x)
        load = workload(compile_ir(ir, rs.Options(merge=False)).program)
        yield Measurement(f"{kind} {nbytes}", load, [CALLS * microseconds * 1e-6])


def test_a_fit_to_real_times_predicts_a_collective_that_it_has_not_seen():
    start = replace(DEFAULT, node=replace(DEFAULT.node, replicas=8, cores=8))
    machine = fit(start, [*published("all_gather"), *published("reduce_scatter")])
    ratios = [timing(m.load, machine).total / m.seconds for m in published("all_reduce")]
    # The model errs on the slow side: it pays the latency of both halves, where NCCL starts once.
    assert all(0.8 < ratio < 1.6 for ratio in ratios), ratios
    assert 0.5 < machine.inside_node.bytes_per_second / NVLINK_BYTES_PER_SECOND < 1


def test_the_probes_tell_every_price_apart_despite_bursts_of_noise(monkeypatch):
    """The model makes these times, so this tests the choice of probes, and not the model."""
    monkeypatch.setattr(probes, "instruction_set", lambda: InstructionSet.AMX)
    core = replace(MACHINE.core, operations_per_second=2.5e10, bfloat16_flops_per_second=6e11)
    machine, measurements = replace(MACHINE, core=core), []
    for probe, replicas in calibration._plan(8, local=4, cores=2):
        load = calibration._workload(probe.ir(replicas), probe.options)
        seconds = timing(load, machine).total
        measurements.append(Measurement(probe.name, load, [seconds, 30 * seconds, seconds]))
    start = replace(DEFAULT, node=replace(DEFAULT.node, replicas=4, cores=2))
    start = replace(start, core=replace(start.core, bfloat16_flops_per_second=1e12))
    found = to_builtins(fit(start, measurements))
    for section, prices in to_builtins(machine).items():
        if isinstance(prices, dict):
            assert found[section] == pytest.approx(prices, rel=0.1), section
