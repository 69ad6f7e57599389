"""Measuring a machine: time the probes on real ranks, and find the prices that explain them."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replicasim._cost import probes
from replicasim._cost.machine import DEFAULT, Link, Machine
from replicasim._cost.timing import timing
from replicasim._cost.work import Workload, workload
from replicasim._ir.ir import Ir
from replicasim._passes.kernel_choice import with_bfloat16_products
from replicasim._passes.pipeline import compile_ir
from replicasim._program.options import Options
from replicasim._support.arrays import Array
from replicasim.session import Session

# Each round times every probe, so a burst of noise spoils one sample of many, not all of one.
_ROUNDS = 25
_SAMPLE_SECONDS = 0.005
# No round starts that would end after this long.
_MOST_SECONDS = 35
# How hard the fit pulls a price towards its default, which decides those that no probe shows.
_PULL = 0.02
# Where the fit starts for a core that multiplies bfloat16: between AVX-512's rate and AMX's.
_BFLOAT16_FLOPS = 4e11


@dataclass
class Measurement:
    name: str
    load: Workload
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return typical(self.samples)


class Calibration(NamedTuple):
    machine: Machine
    # How far a probe's time typically lay from its median, as a fraction.
    noise: float


def calibrate(replicas: int, progress: Callable[[float], object]) -> Calibration:
    """This machine, as `replicas` ranks find it. `progress` is told the fraction done."""
    local, cores = probes.first_node(replicas)
    node = replace(DEFAULT.node, replicas=local, cores=cores)
    start = replace(DEFAULT, node=node, measured_replicas=replicas)
    if probes.multiplies_bfloat16():
        start = replace(start, core=replace(start.core, bfloat16_flops_per_second=_BFLOAT16_FLOPS))
    measurements = measure(_plan(replicas, local, cores), progress)
    machine = fit(start, measurements)
    noise = statistics.median(abs(s / m.seconds - 1) for m in measurements for s in m.samples)
    return Calibration(machine if replicas > local else _with_assumed_network(machine), noise)


def _with_assumed_network(machine: Machine) -> Machine:
    """The default network, slowed if need be so that it does not beat shared memory."""
    inside, between = machine.inside_node, DEFAULT.between_nodes
    latency = max(between.latency_seconds, 2 * inside.latency_seconds)
    rate = min(between.bytes_per_second, inside.bytes_per_second / 2)
    return replace(machine, between_nodes=Link(latency, rate))


def _plan(replicas: int, local: int, cores: int) -> list[tuple[probes.Probe, int]]:
    """Each probe with its replica count: a core each, a whole node, and all the nodes."""
    uncrowded = min(local, cores)
    plan = [(probe, uncrowded) for probe in probes.compute_probes()]
    for count in sorted({uncrowded, local, replicas}):
        if count <= local:
            plan += [(probe, count) for probe in probes.host_probes()]
        if count > 1:
            plan += [(probe, count) for probe in probes.collective_probes(count)]
    return plan


def measure(
    plan: Sequence[tuple[probes.Probe, int]], progress: Callable[[float], object]
) -> list[Measurement]:
    started = time.monotonic()
    runs: list[tuple[Measurement, Callable[[], object]]] = []
    with ExitStack() as stack:
        for probe, replicas in plan:
            ir = probe.ir(replicas)
            load = _workload(ir, probe.options)
            session = Session(ir, weights_to_host_on_exit=False, options=probe.options)
            runs.append((Measurement(probe.name, load), _runner(stack.enter_context(session))))
            progress(len(runs) / len(plan) / (_ROUNDS + 1))
        for done in range(1, _ROUNDS + 1):
            round_started = time.monotonic()
            # In a new order, or like probes would always meet the same bursts.
            for index, (measurement, run) in enumerate(Random(done).sample(runs, len(runs)), 1):
                measurement.samples.append(sample(run))
                progress((done + index / len(runs)) / (_ROUNDS + 1))
            if 2 * time.monotonic() - round_started - started > _MOST_SECONDS:
                break
    progress(1)
    return [measurement for measurement, _ in runs]


def _workload(ir: Ir, options: Options) -> Workload:
    program = compile_ir(ir, options).executable
    return workload(with_bfloat16_products(program) if probes.multiplies_bfloat16() else program)


def typical(samples: Sequence[float]) -> float:
    """The mean of the middle half. A median would jump where a shared core has two speeds."""
    outer = (len(samples) + 1) // 4
    return statistics.fmean(sorted(samples)[outer : len(samples) - outer])


def _runner(session: Session) -> Callable[[], object]:
    inputs = {
        stream: np.ones(session._full_input_shape(stream.shape), np.float32)
        for stream in session.expected_inputs()
    }
    return lambda: session.run(inputs)


def sample(run: Callable[[], object], seconds: float = _SAMPLE_SECONDS) -> float:
    """The median time of runs in a row. The first only warms the caches."""
    run()
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        run()
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def fit(start: Machine, measurements: Sequence[Measurement]) -> Machine:
    """The prices under which the model's relative errors are least, with outliers discounted."""
    from scipy.optimize import least_squares

    sections = {name: part for name, part in start.as_json().items() if isinstance(part, dict)}
    prices = [(s, n) for s, part in sections.items() for n in part if isinstance(part[n], float)]

    def scaled(logarithms: Array, digits: int = 17) -> Machine:
        changes: dict[str, dict[str, float]] = {section: {} for section in sections}
        for (section, name), logarithm in zip(prices, logarithms, strict=True):
            changes[section][name] = float(
                f"{sections[section][name] * math.exp(logarithm):.{digits}g}"
            )
        return replace(start, **{s: replace(getattr(start, s), **c) for s, c in changes.items()})

    def errors(logarithms: Array) -> Array:
        machine = scaled(logarithms)
        ratios = [timing(m.load, machine).total / m.seconds for m in measurements]
        return np.concatenate([np.log(ratios), _PULL * logarithms])

    best = least_squares(
        errors, np.zeros(len(prices)), bounds=(-12, 12), loss="soft_l1", f_scale=0.1, max_nfev=100
    )
    return scaled(best.x, digits=3)
