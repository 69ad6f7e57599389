"""Variables that `-=` or its like was meant to update. In PopXL only `+=` writes in place."""

from collections.abc import Iterator

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._program.inlined import Inlined
from replicasim._program.program import walk
from replicasim._program.storage import View

_IN_PLACE = {"-=": "w += -x", "*=": "ops.var_updates.accumulator_scale_(w, x)"}


def unwritten_variables(written: Inlined) -> Iterator[Finding]:
    program = written.program
    unwritten = {slot.view.buffer: slot.name for slot in program.variables}
    for step in walk(program.run):
        for view in step.outputs:
            unwritten.pop(view.buffer, None)
    # A view of a variable, its shard and an input by reference all have the variable's buffer.
    for t, value in written.tensors.items():
        if t._rebound and isinstance(value, View) and value.buffer in unwritten:
            name, (symbol, source) = unwritten[value.buffer], t._rebound
            fix = _IN_PLACE.get(symbol, f"ops.var_updates.copy_var_update_(w, w {symbol[:-1]} x)")
            yield finding(
                "unwritten-variable",
                name,
                source,
                f"variable '{name}' is never written: `{symbol}` makes a new tensor, and only the "
                "Python name moves to it.",
                f"To update the variable, write `{fix}`. "
                f"If a new tensor is meant, write `y = w {symbol[:-1]} x`.",
            )
