"""What a run of a program would cost on a machine, as plain data."""

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import DEFAULT, Machine
from replicasim._cost.timing import timing
from replicasim._cost.work import workload
from replicasim._ir.about import About
from replicasim._passes.kernel_choice import with_bfloat16_products, with_kernels
from replicasim._passes.lower import lower
from replicasim._passes.pipeline import Compiled
from replicasim._program.program import Program
from replicasim._reports import forecast
from replicasim._reports.forecast import Forecast
from replicasim._reports.schedule import Json, totals
from replicasim._support.garbage import collector_paused
from replicasim._support.words import counted

_OF_ROLES = (
    "The memory is the fullest role's, and the time the slowest role's, without its waits for "
    "the others, such as a pipeline's bubble."
)


def estimate(
    compiled: Compiled,
    machine: Machine | Accelerator = DEFAULT,
    about: About | None = None,
    overlap: str = "all",
) -> Json:
    """One of the `estimates` of `replicasim estimate`: for one run, on one replica."""
    if isinstance(machine, Machine):
        return _on_cpus(compiled, machine)
    merged, unmerged = (
        _with_mpi_calls(Forecast(program, machine, about or About(), overlap).figures(), program)
        for program in (compiled.program, lower(compiled.unmerged))
    )
    shared = ("replicas", "nodes", "extrapolated", "roles")
    return merged | {"unmerged": {key: v for key, v in unmerged.items() if key not in shared}}


def _with_mpi_calls(figures: Json, program: Program) -> Json:
    """The calls that replicasim itself would make to run the program."""
    wholes = [(figures, program), *zip(figures["roles"], program.by_role(), strict=False)]
    for entry, part in wholes:
        counts = totals(part.run)
        entry |= {"mpi_calls": counts.mpi_calls, "mpi_bytes": counts.mpi_bytes}
    return figures


def _on_cpus(compiled: Compiled, machine: Machine) -> Json:
    replicas = compiled.program.replicas
    with collector_paused():
        whole = compiled.executable
        apart = with_kernels(compiled.unmerged, native=whole.native)
        if machine.core.bfloat16_flops_per_second:
            whole, apart = with_bfloat16_products(whole), with_bfloat16_products(apart)
        parts = whole.by_role()
        roles = [_figures(part, machine) for part in parts]
        unmerged = [_figures(part, machine) for part in apart.by_role()]
        return {
            "replicas": replicas,
            "nodes": -(-replicas // machine.node.replicas),
            "extrapolated": replicas > machine.measured_replicas,
            **_overall(roles),
            "unmerged": _overall(unmerged),
            "roles": [
                {"replicas": list(part.members), **figures}
                for part, figures in zip(parts, roles, strict=True)
                if part.role
            ],
        }


def _overall(roles: list[Json]) -> Json:
    """The times of the slowest role, and of the other figures the largest."""
    slowest = max(roles, key=lambda figures: figures["step_seconds"])
    return {
        key: value if key.endswith("_seconds") else max(figures[key] for figures in roles)
        for key, value in slowest.items()
    }


def _figures(program: Program, machine: Machine) -> Json:
    load, counts = workload(program), totals(program.run)
    seconds = timing(load, machine)
    return {
        "step_seconds": seconds.total,
        "compute_seconds": seconds.compute,
        "communication_seconds": seconds.communication,
        "host_seconds": seconds.host,
        "mpi_calls": counts.mpi_calls,
        "mpi_bytes": counts.mpi_bytes,
        "bytes_sent": round(seconds.sent),
        "peak_memory_bytes": load.peak_bytes,
    }


def assumptions(
    machine: Machine | Accelerator = DEFAULT,
    roles: bool = False,
    kernels: str = "eager",
    overlap: str = "all",
) -> list[str]:
    """What a reader of the estimates must be told, a sentence each."""
    if isinstance(machine, Accelerator):
        return forecast.assumptions(machine, kernels, overlap)
    node, inside, between = machine.node, machine.inside_node, machine.between_nodes
    source = (
        f"The machine was measured with up to {counted(machine.measured_replicas, 'replica')}."
        if machine.measured_replicas
        else "The machine's figures were not measured; `replicasim calibrate` measures them."
    )
    return [
        f"Times are estimates from a model. {source}",
        f"Replicas fill nodes in order: {node.replicas:,} to a node of "
        f"{counted(node.cores, 'core')}, each core at "
        f"{machine.core.matmul_flops_per_second / 1e9:,.0f} GFLOP/s. Each node has its own host.",
        f"A replica sends {inside.bytes_per_second / 1e9:,.1f} GB/s inside its node, after "
        f"{inside.latency_seconds * 1e6:,.1f} us. A node's replicas share "
        f"{between.bytes_per_second / 1e9:,.1f} GB/s to the others, after "
        f"{between.latency_seconds * 1e6:,.1f} us.",
        "Collectives use recursive halving and doubling, on a network without congestion.",
        "Nothing overlaps, no core lags, and a branch takes its costlier side.",
        *([_OF_ROLES] if roles else []),
    ]
