"""What can be added to the judge's explanation by knowing PyTorch. It changes no verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from replicasim._compare.capture import Capture, Variable
from replicasim._compare.comparison import Comparison, Difference
from replicasim._compare.pytorch.trace import Trace
from replicasim._support.words import first_few

_SAME_DATA = "A step must take the same samples, so divide the batch size by the world size."
_SAME_WEIGHTS = "Give every rank the same seed before the script makes its model."
_BATCH_NORM = "BatchNorm sees only each rank's own samples, where SyncBatchNorm sees them all."


def advised(found: Comparison, subject: Capture, traces: Sequence[Trace]) -> Comparison:
    if not (difference := found.difference):
        return found
    step, kept = difference.step, {n: k for trace in traces for n, k in trace.variables.items()}
    differing = {r.name for r in found.results if r.status == "differs" and r.step == step}
    parted = [
        variable.name
        for variable in subject.variables
        if step and variable.name in differing and kept[variable.name].is_parameter
        if _is_replicated(variable, step - 1) and not _is_replicated(variable, step)
    ]
    details = *difference.details, *_advice(difference, subject, differing, parted)
    difference = replace(difference, details=details)
    if bypass := next(filter(None, (kept[name].bypass for name in parted)), None):
        details = f"{difference.message[0].upper()}{difference.message[1:]}", *details
        message = "this forward pass bypasses the DDP wrapper, so its gradients are not reduced."
        difference = Difference("ddp-bypassed", message, details, *bypass, step)
    return replace(found, difference=difference)


def _advice(
    difference: Difference, subject: Capture, differing: set[str], parted: Sequence[str]
) -> Iterator[str]:
    if difference.code == "unequal-start" or "does not start with" in difference.message:
        yield _SAME_WEIGHTS
    elif difference.code == "different-data":
        yield _SAME_DATA
    elif parted:
        names = first_few([f"'{name}'" for name in parted], 3)
        yield f"From this step on, the ranks no longer have the same {names}."
    elif any(name.endswith("running_var") for name in differing) and any(
        tensor.site.op == "native_batch_norm" for tensor in subject.tensors
    ):
        yield _BATCH_NORM


def _is_replicated(variable: Variable, step: int) -> bool:
    first, *rest = variable.states[step].values.values()
    return bool(rest) and all(np.array_equal(other, first) for other in rest)
