"""How the commands that inspect a script get the program of one that is written for `torchrun`."""

from collections.abc import Callable, Sequence

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._cli import torchrun
from replicasim._cli.exits import as_bad_input
from replicasim._cli.script import Script
from replicasim._program.options import Options
from replicasim._runtime.launch import limits
from replicasim._support import script_context
from replicasim._support.words import counted
from replicasim._torch.record import compilation, job
from replicasim._torch.record.compilation import Recorded

# A script for torchrun has no count of its own.
_DEFAULT_RANKS = 2
# A report runs no more real ranks than this for its findings.
_MOST_CHECKED = 16


def ranks_of(script: Script) -> int:
    return script.replicas or script_context.current().replicas or _DEFAULT_RANKS


def at_scale(script: Script, merges: bool, err: bool) -> Recorded:
    """Without `merges` the calls stay as the script makes them, unless a flag says otherwise."""
    recorded = _record(compilation.at_scale, script, merges)
    script.say_once(_which(recorded, "with fake tensors and a fake process group"), err=err)
    return recorded


def findings(script: Script, err: bool) -> list[Finding]:
    try:
        recorded = _record(compilation.on_ranks, script, False)
    except job.CallFault as fault:
        remedy = "Every rank of a group must make each of its calls, in the same order."
        lines = [line.strip() for line in str(fault).split("\n")]
        return [finding("unmatched-collective", "", fault.source, *lines, remedy)]
    script.say_once(_which(recorded, f"on {counted(recorded.replicas, 'rank')}"), err=err)
    return recorded.findings()


def for_report(script: Script) -> Recorded:
    """It has findings too if this machine has room to run the ranks."""
    recorded = at_scale(script, True, False)
    ranks, each = recorded.replicas, job.RANK_BYTES + 2 * recorded._program.memory.nbytes
    if ranks <= _MOST_CHECKED and ranks * each <= limits.free_memory():
        found = findings(script, False)
        recorded.check = lambda: found
    return recorded


def _record(
    record: Callable[[str, Sequence[str], int, Options], Recorded], script: Script, merges: bool
) -> Recorded:
    torchrun.require_torch(script)
    with as_bad_input(ValueError):
        options = Options(**{"merge": merges, **script.overrides})
    with as_bad_input(job.NotRecorded):
        return record(script.path, script.args, ranks_of(script), options)


def _which(recorded: Recorded, how: str) -> str:
    text = f"Recorded step {recorded.step} of the script {how}."
    if recorded.step < compilation.STEPS:
        text += f" The script is short, and steps are steady from step {compilation.STEPS} on."
    return text
