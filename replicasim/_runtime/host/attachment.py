"""A session's program while replicas hold it."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from replicasim._ir.ir import Ir
from replicasim._ir.streams import Stream
from replicasim._ir.variables import Variable
from replicasim._program.program import Program
from replicasim._runtime.control.controller import OutOfStepError
from replicasim._runtime.control.locks import lock_of
from replicasim._runtime.execute.replica import BlockName, lasting_writes
from replicasim._runtime.execute.report import Report, failure_in, warn_user
from replicasim._runtime.host.damage import Damage
from replicasim._runtime.host.streams import HostStaging, HostStreams
from replicasim._runtime.host.variables import HostVariables, set_host_copies
from replicasim._runtime.launch import environment
from replicasim._runtime.launch.start import controller_for
from replicasim._support import script_context
from replicasim._support.arrays import Array
from replicasim.errors import ProgramError


class Attachment:
    """The session's lock guards it. The Ir's lock guards the host copies, which sessions share."""

    def __init__(
        self, ir: Ir, program: Program, streams: HostStreams, variables: HostVariables
    ) -> None:
        self._ir, self._program, self._variables = ir, program, variables
        self._staging = HostStaging(streams, program)
        # Until the program is loaded, another thread could replace the pool with a larger one.
        with lock_of(controller_for if program.replicas > 1 else self):
            self._controller = controller_for(program)
            self._loaded = self._controller.load(program)
        self._runs = 0
        # Whether a run has changed the replicas' variables since they were last fetched.
        self._stale = False
        self._at_risk = lasting_writes(program.steps)
        # True during a run, and so still true afterwards if the run was interrupted.
        self._unfinished = False
        self._damage: Damage | None = None

    def push(self) -> None:
        """Copy every variable to the replicas."""
        if self._damaged():
            self._command("clear")
        self._write(None)
        self._damage = None
        self._mark(stale=False)

    def write(self, arrays: Mapping[Variable, Array]) -> None:
        """Set some variables, here and on the replicas, and leave the others as they are there."""
        self._controller.check_reachable()
        damage = self._damaged()
        if not damage:
            self._run_block("fetch")
        set_host_copies(self._ir, arrays)
        if not damage:
            self._write(list(arrays))
        elif damage.variables and damage.variables <= arrays.keys():
            self.push()
        else:
            damage.variables -= arrays.keys()

    def fetch(self) -> None:
        if (variable := self._variables.read_only) is not None:
            raise ProgramError(
                f"The weights cannot be fetched: '{variable.name}' is a read-only memory map."
            )
        if damage := self._damaged():
            raise damage.error()
        self._run_block("fetch")
        with lock_of(self._ir):
            self._variables.fetch(self._command)
        self._mark(stale=False)

    def must_fetch(self, variables: Collection[Variable]) -> bool:
        """Whether the host copies of these variables are out of date."""
        if damage := self._damaged():
            return not damage.variables.isdisjoint(variables)
        return self._stale and bool(variables)

    def fetches_at_exit(self) -> bool:
        """Whether leaving the session can fetch the weights. Warns if updates are lost by that."""
        if self._variables.read_only is not None or not self._controller.is_reachable:
            return False
        damage = self._damaged()
        if not damage and self._controller.lost is None:
            return True
        if self._variables.held_in(self._at_risk) and (damage or self._stale):
            why = damage or "The replicas are gone"
            warn_user(f"{why}, so the session ends with the values last fetched.")
        return False

    def run(self, inputs: Mapping[Stream, Array], outputs: Mapping[Stream, Array]) -> None:
        if damage := self._damaged():
            raise damage.error()
        self._controller.check_reachable()
        self._staging.pack(inputs)
        for hook in script_context.current().on_command:
            hook(self._program, "step", self._staging.inboxes[:, None])
        self._unfinished = True
        try:
            reports = self._controller.run(self._loaded, self._staging)
        except (ValueError, OutOfStepError):
            # Refused before any replica started.
            self._unfinished = False
            raise
        self._runs += 1
        self._mark(stale=True)
        self._finish(reports)
        instance = self._ir._instance
        self._staging.unpack(outputs, [reports[instance.rank]] if instance else reports)
        if self._program.options.verify and self._program.replicas > 1:
            self._variables.verify(self._command("checksums"), self._runs)

    def close(self, cause: BaseException | None) -> None:
        if self._controller.is_reachable:
            self._controller.close(self._loaded, cause)

    def _command(self, name: str, arguments: Sequence[Sequence[Any]] = ()) -> list[Any]:
        for hook in script_context.current().on_command:
            hook(self._program, name, arguments)
        return self._controller.command(self._loaded, name, arguments)

    def _damaged(self) -> Damage | None:
        if self._unfinished:
            self._unfinished = False
            # If the replicas are gone, every command raises its own error instead.
            if self._controller.lost is None:
                self._note_damage("the run was interrupted.")
        return self._damage

    def _note_damage(self, cause: str) -> None:
        if self._at_risk:
            self._damage = Damage(cause, self._variables.held_in(self._at_risk))
            self._mark(stale=True)

    def _write(self, variables: Sequence[Variable] | None) -> None:
        with lock_of(self._ir):
            self._variables.push(self._command, variables)
            if self._controller.is_spmd and self._variables.read_only is None:
                # Rank 0's data was written, so the other ranks' host copies must become that too.
                self._variables.fetch(self._command, variables)
        self._run_block("push")

    def _run_block(self, name: BlockName) -> None:
        if getattr(self._program, name):
            self._finish(self._command("run", [[name]] * self._program.replicas))

    def _finish(self, reports: Sequence[Report | None]) -> None:
        """Print what the replicas printed, and raise what they raised."""
        if not any(reports):
            self._unfinished = False
            return
        failure = failure_in(reports)
        if failure and not all(report and report.harmless for report in reports):
            self._note_damage(str(failure).partition("\n")[0])
        self._unfinished = False
        lines = [
            f"[replica {replica}] {text}\n" if len(reports) > 1 else f"{text}\n"
            for replica, report in enumerate(reports)
            for text in (report.printed if report else ())
        ]
        if lines and environment.speaks():
            # PopXL writes to the descriptor, wherever sys.stderr has been pointed.
            sys.stderr.flush()
            with open(2, "w", encoding="utf-8", closefd=False) as stderr:
                stderr.writelines(lines)
        if failure:
            raise failure

    def _mark(self, stale: bool) -> None:
        self._stale, self._ir._in_sync = stale, not stale
