"""A row of collectives.csv as a call of the network model."""

from dataclasses import dataclass

import msgspec

from benchmarks.published import DATA
from benchmarks.published.configuration import machine_of
from benchmarks.published.table import Row, read
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.network import collective_seconds
from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Pattern

LARGE_BYTES = 2**20
_COLUMNS = ("machine", "device", "devices", "collective", "message_bytes", "time_us", "source")
# The table has no rate for this network. stas00/ml-engineering gives one for its sibling, p4d.
_ASSUMED_RATES = {"AWS p4de with EFA": 6.25e9}


@dataclass(frozen=True)
class Call:
    row: Row
    machine: Accelerator
    pattern: Pattern
    nbytes: int
    grouping: Grouping

    def seconds(self, machine: Accelerator) -> float:
        return collective_seconds(machine, self.pattern, self.nbytes, self.grouping)


def read_calls() -> list[Call]:
    calls = []
    for row in read(DATA / "collectives.csv", _COLUMNS):
        machine, devices = machine_of(row), int(row.text("devices"))
        if rate := _ASSUMED_RATES.get(row.text("machine")):
            machine = msgspec.structs.replace(machine, inter_node_bytes_per_s=rate)
        pattern, nbytes = Pattern[row.text("collective").upper()], int(row.text("message_bytes"))
        calls.append(Call(row, machine, pattern, nbytes, Grouping.strided(devices)))
    return calls
