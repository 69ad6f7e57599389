from dataclasses import asdict, replace

import pytest

from replicasim._cost import calibration
from replicasim._cost.calibration import Measurement, fit
from replicasim._cost.machine import DEFAULT
from replicasim._cost.timing import timing
from replicasim._cost.work import workload
from replicasim._passes.pipeline import compile_ir
from tests.cost.test_machine import MACHINE


def test_the_probes_reveal_every_price_despite_bursts_of_noise():
    measurements = []
    for probe, replicas in calibration._plan(8, local=4, cores=2):
        load = workload(compile_ir(probe.ir(replicas), calibration._OPTIONS).program)
        seconds = timing(load, MACHINE).total
        measurements.append(Measurement(probe.name, load, [seconds, 30 * seconds, seconds]))
    start = replace(DEFAULT, node=replace(DEFAULT.node, replicas=4, cores=2))
    found = asdict(fit(start, measurements))
    for section, prices in asdict(MACHINE).items():
        if isinstance(prices, dict):
            assert found[section] == pytest.approx(prices, rel=0.1), section
