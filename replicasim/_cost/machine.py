"""A description of a machine of CPUs, and the JSON file that stores one or an accelerator."""

import json
import os
import re
from collections import Counter
from typing import Any, TypeVar

import msgspec

from replicasim._cost import accelerator
from replicasim._cost.accelerator import Accelerator, built_in
from replicasim._cost.fields import Amount, Count, Rate, Section, Tally
from replicasim._support.words import did_you_mean

# Version 1 describes CPUs, and version 2 accelerators.
VERSION = 1
_MOST_FILE_BYTES = 2**20


class MachineNode(Section, frozen=True):
    replicas: Count
    cores: Count
    # The last level of cache, which the node's replicas share.
    cache_bytes: Amount


class Core(Section, frozen=True):
    """The price of each quantity in a `Cost`."""

    call_seconds: Amount
    row_seconds: Amount
    # Each kind of op, and of MPI call, finds its code out of the cache once in a run.
    op_warm_up_seconds: Amount
    mpi_warm_up_seconds: Amount
    cache_bytes_per_second: Rate
    memory_bytes_per_second: Rate
    indexed_elements_per_second: Rate
    exponentials_per_second: Rate
    float16_conversions_per_second: Rate
    matmul_flops_per_second: Rate
    matmul_bytes_per_second: Rate
    # How fast MPI adds up what it receives.
    reduced_bytes_per_second: Rate
    # What a message waits for each other replica on its receiver's core.
    switch_seconds: Amount
    # The longest that one of those keeps the core, and so how far apart they drift.
    time_slice_seconds: Amount
    # A file may leave out the last two. An operation is a native kernel's, on one element.
    operations_per_second: Rate = 4e10
    # It is 0 for a core that cannot multiply bfloat16 matrices as they are.
    bfloat16_flops_per_second: Amount = 0


class Link(Section, frozen=True):
    latency_seconds: Amount
    bytes_per_second: Rate


class Host(Section, frozen=True):
    """What feeding a node's replicas adds to each run."""

    run_seconds: Amount
    replica_seconds: Amount
    stream_seconds: Amount
    bytes_per_second: Rate


class Machine(Section, frozen=True):
    node: MachineNode
    core: Core
    # Each replica has a link of its own inside a node. A node has one to the others.
    inside_node: Link
    between_nodes: Link
    host: Host
    # The most replicas that calibration ran, or 0 for figures that were not measured.
    measured_replicas: Tally = 0

    def sharing(self, replicas: int) -> float:
        """How many of a job's replicas there are for each core of a node."""
        return min(replicas, self.node.replicas) / self.node.cores

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | dict(msgspec.to_builtins(self))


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


_REPEATED = object()
S = TypeVar("S", bound=Section)


def load(path: str | os.PathLike[str]) -> Machine | Accelerator:
    """The machine in the file at this path, or else the built-in accelerator of this name."""
    if isinstance(path, str) and re.fullmatch(r"[\w -]+", path) and not os.path.isfile(path):
        if (name := path.strip().lower()) not in built_in():
            raise MachineFileError(f"it is no file and no built-in machine.{_choices(name)}")
        return built_in()[name]
    with open(path, "rb") as file:
        data = file.read(_MOST_FILE_BYTES + 1)
    if len(data) > _MOST_FILE_BYTES:
        raise MachineFileError(f"it is larger than {_MOST_FILE_BYTES / 2**20:.1f} MiB.")
    return parse(data)


def _choices(name: str) -> str:
    return f"{did_you_mean(name.lower(), built_in())} Choose from {', '.join(built_in())}."


def parse(data: bytes) -> Machine | Accelerator:
    """The machine that a file describes. Any object in it may have `comment` keys."""
    try:
        document = json.loads(data, object_pairs_hook=_members, parse_float=_number)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0].strip()
        hint = ' Write a comment as "comment": "...".' if rest.startswith(("/", "#")) else ""
        where = repr(rest) if rest else "the end"
        raise MachineFileError(f"it is not valid JSON at {where}: {error}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise MachineFileError(f"it is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise MachineFileError(f"it must be an object in braces, not {_shown(document)}.")
    if "version" not in document:
        raise MachineFileError("'version' is missing. It is 1 for CPUs and 2 for accelerators.")
    if type(version := document.pop("version")) is not int or version < 1:
        raise MachineFileError(f"'version' must be a number from 1, not {_shown(version)}.")
    if version > (newest := accelerator.VERSION):
        raise MachineFileError(
            f"'version' is {version}, but this release reads up to {newest}. Upgrade replicasim."
        )
    if version == VERSION:
        return _converted(document, Machine)
    machine = _accelerator(document)
    for measured, peak in accelerator.MEASURED_PEAKS.items():
        if measured in document and getattr(machine, measured) > getattr(machine, peak):
            raise MachineFileError(f"{measured!r} must not be more than {peak!r}.")
    return machine


def _accelerator(document: dict[str, Any]) -> Accelerator:
    if (base := document.get("base", "")) == "":
        constants = accelerator.fitted_constants(str(document.get("architecture")))
        return _converted(constants | document, Accelerator)
    if not isinstance(base, str) or base.strip().lower() not in built_in():
        fault = f"'base' must name a built-in machine, not {_shown(base)}."
        raise MachineFileError(fault + _choices(str(base)))
    start = built_in()[base.strip().lower()]
    changed = _converted(msgspec.to_builtins(start) | document | {"base": start.base}, Accelerator)
    # A product measured at another peak keeps its share of the peak.
    return msgspec.structs.replace(
        changed,
        **{
            measured: getattr(start, measured) * (getattr(changed, peak) / getattr(start, peak))
            for measured, peak in accelerator.MEASURED_PEAKS.items()
            if measured not in document and getattr(start, measured)
        },
    )


def _converted(document: dict[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise MachineFileError(_explained(str(error), document, kind)) from None


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object without its comments. A repeated key gets a value that no field accepts."""
    counts = Counter(name for name, _ in pairs)
    return {n: _REPEATED if counts[n] > 1 else value for n, value in pairs if n != "comment"}


def _number(text: str) -> float:
    """A count may be written as `2.0` or `1e3`."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 1e18 else number


def _explained(error: str, value: Any, kind: Any) -> str:
    """A fault that msgspec found, in the file's own terms."""
    fault, where = re.split(r" - at `\$([\w.]*)`$|$", error, maxsplit=1)[:2]
    path = re.findall(r"\w+", where or "")
    for name in path:
        kind, value = kind.__annotations__[name], value[name]
    if key := re.fullmatch(r"Object (missing|contains) \w+ field `(.*)`", fault, re.DOTALL):
        name, names = repr(".".join([*path, key[2]])), kind.__struct_fields__
        if key[1] == "missing":
            return f"{name} is missing."
        hint = did_you_mean(key[2], names) or f" Choose from {', '.join(names)}."
        return f"{name} is not a field.{hint}"
    need = "an object in braces" if isinstance(kind, type) else kind.__metadata__[0].description
    if ">=" in fault and value <= 0:
        need = "more than 0" if kind.__metadata__[0].ge else "0 or more"
    fault = "is given twice" if value is _REPEATED else f"must be {need}, not {_shown(value)}"
    return f"{'.'.join(path)!r} {fault}."


def _shown(value: object) -> str:
    words: dict[type, str] = {dict: "an object", list: "a list", object: "two values"}
    return words.get(type(value)) or json.dumps(value)[:40]
