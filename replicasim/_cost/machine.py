"""A description of a machine, and the JSON file that stores one."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, is_dataclass
from difflib import get_close_matches
from typing import Any

VERSION = 1
_MOST_FILE_BYTES = 2**20
# Far beyond any hardware, and near enough to 1 that no estimate overflows.
_LARGEST = 1e30


@dataclass(frozen=True)
class MachineNode:
    replicas: int
    cores: int
    # The last level of cache, which the node's replicas share.
    cache_bytes: float


@dataclass(frozen=True)
class Core:
    """The price of each quantity in a `Cost`."""

    call_seconds: float
    row_seconds: float
    # Each kind of op, and of MPI call, finds its code out of the cache once in a run.
    op_warm_up_seconds: float
    mpi_warm_up_seconds: float
    cache_bytes_per_second: float
    memory_bytes_per_second: float
    indexed_elements_per_second: float
    exponentials_per_second: float
    float16_conversions_per_second: float
    matmul_flops_per_second: float
    matmul_bytes_per_second: float
    # How fast MPI adds up what it receives.
    reduced_bytes_per_second: float
    # What a message waits for each other replica on its receiver's core.
    switch_seconds: float
    # The longest that one of those keeps the core, and so how far apart they drift.
    time_slice_seconds: float


@dataclass(frozen=True)
class Link:
    latency_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Host:
    """What feeding a node's replicas adds to each run."""

    run_seconds: float
    replica_seconds: float
    stream_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Machine:
    node: MachineNode
    core: Core
    # Each replica has a link of its own inside a node. A node has one to the others.
    inside_node: Link
    between_nodes: Link
    host: Host
    # The most replicas that calibration ran, or 0 for figures that were not measured.
    measured_replicas: int = 0

    def sharing(self, replicas: int) -> float:
        """How many of a job's replicas there are for each core of a node."""
        return min(replicas, self.node.replicas) / self.node.cores

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)


DEFAULT = Machine(
    MachineNode(replicas=8, cores=8, cache_bytes=32e6),
    Core(
        call_seconds=6e-7,
        row_seconds=1e-8,
        op_warm_up_seconds=3e-6,
        mpi_warm_up_seconds=2e-5,
        cache_bytes_per_second=6e10,
        memory_bytes_per_second=2e10,
        indexed_elements_per_second=1e9,
        exponentials_per_second=8e8,
        float16_conversions_per_second=5e8,
        matmul_flops_per_second=8e10,
        matmul_bytes_per_second=2e10,
        reduced_bytes_per_second=8e9,
        switch_seconds=5e-6,
        time_slice_seconds=2e-3,
    ),
    inside_node=Link(latency_seconds=2e-6, bytes_per_second=8e9),
    between_nodes=Link(latency_seconds=1e-5, bytes_per_second=3.125e9),
    host=Host(run_seconds=3e-5, replica_seconds=1.5e-5, stream_seconds=5e-6, bytes_per_second=3e9),
)


class MachineFileError(ValueError):
    """A description that cannot be used. The message names the field."""


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, since a dict would hide a repeated key."""


def load(path: str | os.PathLike[str]) -> Machine:
    with open(path, "rb") as file:
        data = file.read(_MOST_FILE_BYTES + 1)
    if len(data) > _MOST_FILE_BYTES:
        raise MachineFileError(f"it is larger than {_MOST_FILE_BYTES / 2**20:.1f} MiB.")
    return parse(data)


def parse(data: bytes) -> Machine:
    """The machine that a file describes. Any object in it may have `comment` keys."""
    try:
        document = json.loads(data, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0].strip()
        hint = ' Write a comment as "comment": "...".' if rest.startswith(("/", "#")) else ""
        where = repr(rest) if rest else "the end"
        raise MachineFileError(f"it is not valid JSON at {where}: {error}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise MachineFileError(f"it is not valid JSON: {error}.") from None
    given = _members(document, "")
    if "version" not in given:
        raise MachineFileError(f"'version' is missing. This release writes version {VERSION}.")
    version = _number(given.pop("version"), "version", whole=True)
    if version > VERSION:
        raise MachineFileError(
            f"'version' is {version}, but this release reads up to {VERSION}. Upgrade replicasim."
        )
    machine: Machine = _build(Machine, {"measured_replicas": 0} | given, "")
    return machine


def _build(kind: Any, given: dict[str, Any], prefix: str) -> Any:
    types = {field.name: field.type for field in fields(kind)}
    for name in given:
        if name not in types:
            raise MachineFileError(f"{prefix + name!r} is not a field. {_hint(name, types)}")
    values = {}
    for name, expected in types.items():
        path = prefix + name
        if name not in given:
            raise MachineFileError(f"{path!r} is missing.")
        if is_dataclass(expected):
            values[name] = _build(expected, _members(given[name], f"{path}."), f"{path}.")
        else:
            values[name] = _number(given[name], path, whole=expected is int)
    return kind(**values)


def _members(value: object, prefix: str) -> dict[str, Any]:
    if not isinstance(value, _Pairs):
        what = repr(prefix[:-1]) if prefix else "it"
        raise MachineFileError(f"{what} must be an object in braces, not {_shown(value)}.")
    members: dict[str, Any] = {}
    for name, member in value:
        if name in members:
            raise MachineFileError(f"{prefix + name!r} is given twice.")
        if name != "comment":
            members[name] = member
    return members


def _number(value: object, path: str, whole: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise MachineFileError(f"{path!r} must be a number, not {_shown(value)}.")
    may_be_zero = path.endswith(("_seconds", "_bytes", "measured_replicas"))
    if isinstance(value, float) and not math.isfinite(value):
        need = "finite"
    elif value < 0 or (value == 0 and not may_be_zero):
        need = "0 or more" if may_be_zero else "more than 0"
    elif whole and value != int(value):
        need = "a whole number"
    elif value and not 1 / _LARGEST <= value <= _LARGEST:
        need = f"between {1 / _LARGEST:g} and {_LARGEST:g}"
    else:
        return int(value) if whole else float(value)
    raise MachineFileError(f"{path!r} must be {need}, not {_shown(value)}.")


def _shown(value: object) -> str:
    if isinstance(value, list):
        return "an object" if isinstance(value, _Pairs) else "a list"
    return json.dumps(value)[:40]


def _hint(name: str, names: Iterable[str]) -> str:
    close = get_close_matches(name, list(names), 1)
    return f"Did you mean {close[0]!r}?" if close else f"The fields here are {', '.join(names)}."
