"""Every example is clean, and would not be with any gradient reduction removed or narrowed."""

import linecache
import re
import runpy
import sys
from dataclasses import replace

import pytest

from replicasim._analysis.ssa import SsaForm
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Step
from replicasim._reports.check import findings_of
from replicasim._support import script_context
from replicasim.ops.collectives._gather import OwnSlice, ShardSlice
from replicasim.ops.collectives._reduce import AllReduce, Reducing
from tests.processes import EXAMPLES

COMMANDS = [
    "hello.py",
    "digits.py",
    "digits_sharded.py",
    "digits_accumulated.py",
    "digits_pipelined.py",
    "digits_remote.py",
    "digits_phased.py",
    "phased_gpt.py",
    "custom_op.py",
    "gpt2.py --tiny",
    "llama.py --tiny",
    "transformer.py --tp 2 --zero 3 --layers 1",
]


class Reached(BaseException):
    pass


@pytest.fixture(params=COMMANDS)
def compiled(request, monkeypatch):
    """An example's program at its first session, on four replicas unless it fixes its own count."""

    def stop(ir, compiled):
        raise Reached(compiled)

    script, *arguments = request.param.split()
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.syspath_prepend(EXAMPLES)
    with script_context.entered(replicas=4, on_session=[stop]), pytest.raises(Reached) as reached:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return reached.value.args[0]


def is_of_loss(source):
    return source.file.endswith("_loss.py") or "_sharded_loss(" in linecache.getline(*source)


def gradient_reductions(program):
    """The reductions that feed a variable. Those of one number are losses and norms.

    Without those of a softmax over a split vocabulary, replicas are wrong but still agree.
    """
    pending = list(SsaForm(program).fetched.values())
    feeding = dict.fromkeys(pending)
    while pending:
        new = [version for version in pending.pop().inputs if version not in feeding]
        feeding.update(dict.fromkeys(new))
        pending += new
    steps = [version.step for version in feeding if version.step and version.step.grouping]
    steps = [s for s in steps if s.grouping.size > 1 and not is_of_loss(s.source)]
    return [s for s in steps if isinstance(s.op, Reducing) and s.inputs[0].spec.nelms > 1]


def narrowed(step, size):
    """Steps that do the same but reduce over groups of `size`. Groups of one reduce nothing."""
    op = step.op
    grouping = Grouping.strided(op.grouping.replicas, op.grouping.stride, size)
    reduce = AllReduce(grouping, op.reduction, False)
    if isinstance(op, AllReduce):
        return [replace(step, op=reduce)]
    cut = ShardSlice(op.grouping, op.reorder) if op.makes_shard else OwnSlice(op.grouping, 0)
    return [Step(reduce, step.inputs, step.inputs, step.source), replace(step, op=cut)]


def with_replaced(compiled, old, new):
    def change(block):
        for step in block:
            yield from new if step is old else [step]

    program = compiled.written.program.with_blocks(change)
    return replace(compiled, written=compiled.written._replace(program=program))


def test_every_example_is_listed():
    runs = re.compile(r"Session\(|__main__")
    scripts = {path.name for path in EXAMPLES.glob("*.py") if runs.search(path.read_text())}
    # These hold the sessions of the examples that import them.
    scripts.remove("digits_addons.py")
    scripts.remove("phased_gpt_program.py")
    assert scripts == {command.split()[0] for command in COMMANDS}


def test_an_example_is_clean(compiled):
    assert compiled.program.replicas > 1
    assert findings_of(compiled) == []


def test_removing_or_narrowing_any_gradient_reduction_is_caught(compiled):
    reductions = gradient_reductions(compiled.written.program)
    assert reductions
    for step in reductions:
        for size in {1, step.grouping.size // 2}:
            found = findings_of(with_replaced(compiled, step, narrowed(step, size)))
            assert any(finding.is_fault for finding in found), (step.source, size)
