"""Join neighbouring elementwise ops and row reductions into steps that one native kernel runs.

No step moves, and each op's result has the same bits whether or not it is joined to others.
"""

from collections.abc import Iterator

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.op import Op
from replicasim._native.chain import Chain, Chains
from replicasim._program.program import Block, Program, Step
from replicasim._program.storage import Lifetime


class FusedChain(Op):
    """Stands for its step's members. The step's one part does their work."""

    name = "fused"


def fuse_chains(program: Program) -> Program:
    """It comes before the memory plan, since values that stay inside a chain need no memory."""
    timeline, chains = Timeline(program.steps), Chains()

    def as_one(chain: Chain) -> Step:
        steps = chain.steps
        if len(steps) == 1:
            return steps[0]
        start, end = timeline.position[steps[0]], timeline.position[steps[-1]]
        inside = {
            buffer
            for buffer in chain.made()
            if buffer.lifetime is Lifetime.TEMPORARY
            and start <= timeline.first[buffer] <= timeline.last[buffer] <= end
        }
        part = chain.as_step(inside)
        read, written = ({view.buffer for view in side} for side in (part.inputs, part.outputs))
        inputs = dict.fromkeys(v for step in steps for v in step.inputs if v.buffer in read)
        outputs = dict.fromkeys(v for step in steps for v in step.outputs if v.buffer in written)
        op, source = FusedChain(), steps[0].source
        return Step(op, tuple(inputs), tuple(outputs), source, merged=tuple(steps), parts=(part,))

    def fused(block: Block) -> Iterator[Step]:
        chain: Chain | None = None
        for step in block:
            started = chains.start(step)
            if chain and started and chain.join(started):
                continue
            if chain:
                yield as_one(chain)
            if not (chain := started):
                yield step
        if chain:
            yield as_one(chain)

    return program.with_blocks(fused)
