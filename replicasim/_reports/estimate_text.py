"""Estimates as the lines that `replicasim estimate` prints."""

from collections.abc import Sequence

from replicasim._reports.schedule import Json
from replicasim._reports.tables import table
from replicasim._support.words import byte_size, counted, duration, printable, role_name

MEMORY_PARTS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimiser state",
    "activations": "activations",
}
_BAR = 24
_CPU_HEADER = (
    "replicas",
    "",
    "step",
    "compute",
    "communication",
    "host",
    "MPI calls",
    "bytes sent",
    "peak memory",
)


def cpu_table(estimates: Sequence[Json]) -> list[str]:
    rows: list[Sequence[str]] = [_CPU_HEADER]
    for entry in estimates:
        # The underscore keeps the digits in line, since the table would drop a space.
        label = f"{entry['replicas']:,}{'*' if entry['extrapolated'] else '_'}"
        rows += [(label, "merged", *_cells(entry)), ("", "unmerged", *_cells(entry["unmerged"]))]
    return [line.replace("_", " ") for line in table(rows, ">" * len(_CPU_HEADER))]


def _cells(figures: Json) -> list[str]:
    parts = ("step", "compute", "communication", "host")
    return [
        *(duration(figures[f"{part}_seconds"]) for part in parts),
        f"{figures['mpi_calls']:,}",
        byte_size(figures["bytes_sent"]),
        byte_size(figures["peak_memory_bytes"]),
    ]


def title(entry: Json, machine: str) -> str:
    nodes = counted(entry["nodes"], "node")
    return f"One step on {entry['replicas']:,} x {printable(machine)}, in {nodes}"


def verdict(entry: Json) -> str:
    """Whether it fits, and by how much."""
    memory = entry["memory"]
    spare = memory["capacity_bytes"] - memory["reserved_bytes"]
    if entry["fits"]:
        frugal = "" if entry["prefetches"] else ", but only without prefetching"
        return f"fits, with {byte_size(spare)} to spare{frugal}"
    return f"does not fit, by {byte_size(-spare)}"


def whose(entry: Json, which: str) -> str:
    """Such as `role 3 (replicas 24-31), the busiest`."""
    if not entry["roles"]:
        return "each device"
    number = entry[f"{which}_role"]
    return f"{role_name(number, entry['roles'][number]['replicas'])}, the {which}"


def time_parts(entry: Json) -> list[tuple[str, str, float, str]]:
    """What makes up the step: each part's kind, name and seconds, and a remark."""
    return [
        ("compute", "compute", entry["compute_seconds"], ""),
        *(
            ("exposed", each["name"], each["seconds"], _hidden(each))
            for each in entry["exposed_communication"]
        ),
        ("bubble", "bubble", entry["bubble_seconds"], ""),
    ]


def _hidden(communication: Json) -> str:
    hidden = communication["total_seconds"] - communication["seconds"]
    return f"{duration(hidden)} hidden" if hidden >= 5e-7 else ""


def accelerator_lines(entry: Json) -> list[str]:
    memory, step, peak = entry["memory"], entry["step_seconds"], entry["peak_memory_bytes"]
    answers = [("step time", duration(step), "")]
    if tokens := entry["tokens_per_second"]:
        each = f"{tokens / entry['replicas']:,.0f} for each device"
        answers.append(("tokens a second", f"{tokens:,.0f}", each))
    mfu = entry["model_utilization"]
    remark = "of the peak flops" + (f"; the MFU is {mfu:.1%}" if mfu else "")
    answers.append(("utilisation", f"{entry['utilization']:.1%}", remark))
    answers.append(("peak memory", byte_size(peak), verdict(entry)))

    times = [
        (
            f"exposed: {name}" if kind == "exposed" else name,
            duration(seconds),
            *_share(seconds, step),
            remark,
        )
        for kind, name, seconds, remark in time_parts(entry)
    ]
    sizes = [
        (name, byte_size(nbytes := memory[f"{part}_bytes"]), *_share(nbytes, peak), "")
        for part, name in MEMORY_PARTS.items()
    ]
    parts = _indented(times + sizes, "<>><<")
    return [
        *_indented(answers, "<><"),
        f"\nTime on {whose(entry, 'busiest')}:",
        *parts[: len(times)],
        f"\nPeak memory on {whose(entry, 'fullest')}:",
        *parts[len(times) :],
        f"  The allocator holds {byte_size(memory['reserved_bytes'])} for these, of the "
        f"{byte_size(memory['capacity_bytes'])} that a program can use.",
    ]


def _share(part: float, whole: float) -> tuple[str, str]:
    share = part / whole if whole else 0
    return f"{share:.0%}", "#" * round(share * _BAR)


def _indented(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    return [f"  {line}".rstrip() for line in table(rows, sides)]


def scaling_table(estimates: Sequence[Json]) -> list[str]:
    """A line for each replica count."""
    header = ("devices", "step", "compute", "exposed", "bubble", "tokens/s", "utilisation")
    rows: list[Sequence[str]] = [(*header, "peak memory", "fits")]
    rows += [
        (
            f"{entry['replicas']:,}",
            *(
                duration(entry[f"{p}_seconds"])
                for p in ("step", "compute", "communication", "bubble")
            ),
            f"{tokens:,.0f}" if (tokens := entry["tokens_per_second"]) else "-",
            f"{entry['utilization']:.1%}",
            byte_size(entry["peak_memory_bytes"]),
            "yes" if entry["fits"] else "no",
        )
        for entry in estimates
    ]
    return table(rows, ">" * len(rows[0]))
