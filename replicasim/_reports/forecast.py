"""What a run of a program would take on accelerators, as plain data."""

from replicasim import dtypes
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.prices import style_of
from replicasim._cost.simulation import RoleTime, Simulation
from replicasim._cost.timeline.memory import MemorySplit
from replicasim._ir.about import About
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Program
from replicasim._reports.schedule import Json, describe_grouping

_OVERLAPS = {
    "all": "Collectives run beside compute wherever the program's dependencies allow.",
    "data": "Only the collectives of weights and gradients run beside compute.",
    "model": "Only the collectives of activations run beside compute.",
    "none": "Overlap is off: compute stops for every collective.",
}


class Forecast:
    """The program may be lowered or not. With `spans`, so many are recorded for a drawing."""

    def __init__(
        self,
        program: Program,
        machine: Accelerator,
        about: About,
        overlap: str = "all",
        spans: int = 0,
    ) -> None:
        self.machine, self.about, self.replicas = machine, about, program.replicas
        simulation = Simulation(program, about.kernels, overlap)
        # Gathering ahead is given up where only its memory keeps the program from fitting.
        self.prefetches, needed = True, simulation.memory.claimed
        if not machine.fits(needed) and machine.fits(needed - simulation.most_prefetched_bytes):
            frugal = Simulation(program, about.kernels, overlap, prefetch=False)
            if machine.fits(frugal.memory.claimed):
                self.prefetches, simulation = False, frugal
        self.outcome = simulation.run(machine, spans)

    def name_of(self, grouping: Grouping) -> str:
        """Such as `tensor (stride 1, size 8)`."""
        text = f"assigned groups of {grouping.size}" if grouping.table else str(grouping)
        name = self.about.grouping_names.get(grouping)
        return f"{name} ({text})" if name else text

    def figures(self) -> Json:
        """The times are the busiest role's, and the memory is the fullest role's."""
        outcome, machine = self.outcome, self.machine
        tokens, flops = self.about.tokens, self.about.model_flops
        roles, seconds = outcome.roles, outcome.step_seconds
        fullest = max(roles, key=lambda role: role.memory.claimed)
        peak = self.replicas * machine.peak_flops(self._product_dtype())
        return {
            "replicas": self.replicas,
            "nodes": -(-self.replicas // machine.devices_per_node),
            "extrapolated": not machine.validated,
            **self._times(outcome.busiest),
            "bytes_sent": round(max(role.sent_bytes for role in roles)),
            "tokens_per_second": tokens / seconds if tokens and seconds else None,
            "utilization": outcome.utilization,
            "model_utilization": flops / peak / seconds if flops and seconds else None,
            **self._memory(fullest.memory),
            "prefetches": self.prefetches,
            "busiest_role": roles.index(outcome.busiest),
            "fullest_role": roles.index(fullest),
            "roles": [
                {
                    "replicas": list(role.members),
                    **self._times(role),
                    "bytes_sent": round(role.sent_bytes),
                    **self._memory(role.memory),
                }
                for role in roles
                if len(roles) > 1
            ],
        }

    def _product_dtype(self) -> dtypes.dtype:
        """That of the largest product."""
        works = (charge.work for charge in self.outcome.tariff.catalogue.charges.entries)
        largest = max(works, key=lambda work: work.flops, default=None)
        return (largest and largest.dtype) or dtypes.float32

    def _times(self, role: RoleTime) -> Json:
        return {
            "step_seconds": self.outcome.step_seconds,
            "compute_seconds": role.compute,
            "communication_seconds": sum(role.exposed.values(), 0.0),
            "bubble_seconds": role.bubble,
            "host_seconds": 0.0,
            "exposed_communication": [
                {
                    "grouping": describe_grouping(grouping),
                    "name": self.name_of(grouping),
                    "seconds": seconds,
                    "total_seconds": role.communication[grouping],
                }
                for grouping, seconds in sorted(role.exposed.items(), key=lambda pair: -pair[1])
            ],
        }

    def _memory(self, split: MemorySplit) -> Json:
        parts = split._asdict()
        del parts["stranded"]
        return {
            "peak_memory_bytes": split.total,
            "memory": {
                **{f"{part}_bytes": nbytes for part, nbytes in parts.items()},
                "reserved_bytes": self.machine.reserved_bytes(split.claimed),
                "capacity_bytes": self.machine.usable_memory_bytes,
            },
            "fits": self.machine.fits(split.claimed),
        }


def assumptions(machine: Accelerator, kernels: str, overlap: str) -> list[str]:
    return [
        *machine.assumptions(),
        style_of(kernels).description,
        _OVERLAPS[overlap],
        "No device lags, loading data takes no time, and a branch takes its costlier side.",
    ]
