"""Variables that are only working storage, and so need not agree between replicas."""

from replicasim._program.program import Block, Program, walk
from replicasim._program.storage import Buffer, Lifetime


def local_accumulators(program: Program) -> set[str]:
    """The variables that each run clears before any other use, and that then feed a collective."""
    local: set[str] = set()
    others: set[str] = set()
    for part in program.by_role():
        local |= (own := _local_in(part))
        others.update(slot.name for slot in part.variables if slot.name not in own)
    return local - others


def _local_in(program: Program) -> set[str]:
    cleared: dict[Buffer, bool] = {}
    _note_first_uses(program.run, cleared, always_runs=True)
    candidates = [slot for slot in program.variables if cleared.get(slot.view.buffer)]
    if not candidates:
        return set()
    exchanged: set[Buffer] = set()
    for step in reversed(list(walk(program.run))):
        if step.op.traffic or any(v.buffer in exchanged for v in step.outputs):
            exchanged.update(view.buffer for view in step.inputs)
    return {slot.name for slot in candidates if slot.view.buffer in exchanged}


def _note_first_uses(block: Block, cleared: dict[Buffer, bool], always_runs: bool) -> None:
    for step in block:
        for view in step.inputs:
            cleared.setdefault(view.buffer, False)
        for view in step.outputs:
            if view.buffer.lifetime is Lifetime.PERSISTENT and view.buffer not in cleared:
                fixed = all(v.buffer.lifetime is Lifetime.CONSTANT for v in step.inputs)
                clears = fixed and step.op.effect is None and step.op.deterministic
                cleared[view.buffer] = always_runs and clears and view.is_whole
        for nested in step.blocks:
            _note_first_uses(nested, cleared, always_runs and step.op.repeats is not None)
