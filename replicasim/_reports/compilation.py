"""Compiling an Ir without running it, and reading the result as plain data."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from replicasim._analysis.findings.finding import Finding
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import DEFAULT, Machine, load
from replicasim._cost.prices import style_of
from replicasim._cost.simulation import overlap_named
from replicasim._ir.about import About
from replicasim._ir.ir import Ir
from replicasim._ir.streams import HostToDeviceStream
from replicasim._ir.tensor import Tensor
from replicasim._passes.pipeline import Compiled
from replicasim._program.options import Options
from replicasim._reports.check import findings_of, stream_names
from replicasim._reports.estimate import estimate
from replicasim._reports.schedule import Json, schedule, totals
from replicasim._reports.tiles import TileReport
from replicasim._support.words import byte_size, counted, first_few
from replicasim.session import _compile


class Compilation:
    """What `compile` returns. Its methods give the data that the commands print with `--json`."""

    # A recorded program has no Ir, and no tiles.
    _is_recorded = False

    def __init__(self, _ir: Ir, _compiled: Compiled) -> None:
        self._ir, self._compiled, self._program = _ir, _compiled, _compiled.program
        self._described = _ir._about

    @property
    def _is_checked(self) -> bool:
        return True

    @property
    def replicas(self) -> int:
        """The number of replicas that the program was compiled for."""
        return self._program.replicas

    @property
    def options(self) -> Options:
        """The options in force, including the Ir's PopART switches and the command's flags."""
        return self._program.options

    def findings(self, equal_streams: Iterable[HostToDeviceStream | str] = ()) -> list[Finding]:
        """The mistakes in how the program uses its replicas, as `check` returns it."""
        return findings_of(self._compiled, stream_names(self._ir, equal_streams))

    def schedule(self, explain: bool = False) -> Json:
        """The steps and MPI calls. With `explain`, a collective says why it was not merged."""
        return schedule(self._compiled, explain)

    def estimate(
        self,
        machine: Machine | Accelerator | str | os.PathLike[str] | None = None,
        *,
        kernels: str | None = None,
        overlap: bool | str = True,
        tokens: int | None = None,
    ) -> Json:
        """The predicted time, traffic and memory of one run.

        `machine` is a built-in accelerator's name, such as `"h100"`, or a machine file's path. The
        rest concerns accelerators. `kernels` is `"eager"`, `"fused"` or `"compiled"`. `overlap` can
        also be `"data"` or `"model"`, for the collectives of weights or of activations alone.
        `tokens` is the number in one run, over all replicas.
        """
        found = load(machine) if isinstance(machine, str | os.PathLike) else machine or DEFAULT
        return estimate(self._compiled, found, self._about(kernels, tokens), overlap_named(overlap))

    def _about(self, kernels: str | None = None, tokens: int | None = None) -> About:
        """What the Ir's builder said of it, with the user's changes."""
        about = self._described
        if tokens is not None and not (isinstance(tokens, Integral) and tokens > 0):
            raise ValueError(f"tokens must be a whole number from 1, not {tokens!r}.")
        style_of(kernels := about.kernels if kernels is None else kernels)
        return replace(about, kernels=kernels, tokens=int(tokens) if tokens else about.tokens)

    def memory(self) -> dict[str, int]:
        """The bytes of one replica's tensors: those that outlast a run, and the temporary ones."""
        plan = self._compiled.executable.memory
        return {"persistent_bytes": plan.persistent_bytes, "temporary_bytes": plan.temporary_bytes}

    def tiles(self, tensor: Tensor | str | None = None) -> Json:
        """The memory on each tile and the exchange between tiles, and the layout of `tensor`."""
        report = TileReport(self._compiled)
        chosen = None if tensor is None else report.describe_tensor(self._tensor(tensor))
        return report.summary() | {"tensor": chosen}

    def _tensor(self, name: Tensor | str) -> Tensor:
        """The tensor with this id, or else the only one with this name in any graph."""
        if isinstance(name, Tensor):
            if name.ir is not self._ir:
                raise ValueError(f"{name} belongs to another Ir than the one that was compiled.")
            return name
        by_id = {t.id: t for t in [*self._ir.main_graph.tensors, *self._compiled.written.tensors]}
        matches = [name] if name in by_id else [t.id for t in by_id.values() if t.name == name]
        if len(matches) == 1:
            return by_id[matches[0]]
        if matches:
            raise ValueError(f"Several tensors are called '{name}': {first_few(matches, 8)}.")
        close = get_close_matches(name, by_id)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(f"There is no tensor '{name}'.{hint}")

    def __repr__(self) -> str:
        program = self._compiled.executable
        run = totals(program.run)
        return (
            f"<Compilation for {counted(self.replicas, 'replica')}: {counted(run.steps, 'step')}, "
            f"{counted(run.mpi_calls, 'MPI call')} of {byte_size(run.mpi_bytes)} in all, "
            f"{byte_size(sum(self.memory().values()))} of tensors on each>"
        )


def compile(ir: Ir, options: Options | Mapping[str, Any] | None = None) -> Compilation:
    """Compile an Ir as a `Session` would, but start no replica, so any replica count will do."""
    return Compilation(ir, _compile(ir, options))


def check(
    ir: Ir,
    *,
    equal_streams: Iterable[HostToDeviceStream | str] = (),
    options: Options | Mapping[str, Any] | None = None,
) -> list[Finding]:
    """What may make an Ir's replicas drift apart, or agree on a wrong result. Nothing is run.

    Causes come before their consequences, and notes last. `equal_streams` are input streams, or
    their names, that are assumed to bring the same data to every replica.
    """
    return compile(ir, options).findings(equal_streams)
