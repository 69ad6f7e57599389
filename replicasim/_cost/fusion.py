"""The kernels that a program's steps become on an accelerator, and the memory traffic of each."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._program.program import Block, Program, Step
from replicasim._program.storage import Buffer, Lifetime, View

_POINTWISE = frozenset({KernelKind.POINTWISE, KernelKind.BIAS, KernelKind.ACCUMULATION})
_FUSIBLE = _POINTWISE | {KernelKind.REDUCTION}


class Style(NamedTuple):
    """How a framework turns ops into kernels."""

    description: str
    # A kernel takes in the next step as long as its steps are of these kinds.
    continuing: frozenset[KernelKind]
    # What a matrix product does to its result before it writes it.
    epilogues: frozenset[KernelKind]
    # FSDP allocates on its collectives' streams, where Megatron reuses buffers that it keeps.
    pools_by_stream: bool = True


STYLES = {
    "eager": Style(
        "Elementwise ops run eagerly: each is a kernel that passes over memory.",
        frozenset(),
        frozenset({KernelKind.BIAS}),
    ),
    "fused": Style(
        "Elementwise chains are fused, as by Megatron's kernels, and products add into gradients.",
        _POINTWISE,
        frozenset({KernelKind.BIAS, KernelKind.ACCUMULATION}),
        pools_by_stream=False,
    ),
    "compiled": Style(
        "Elementwise chains are fused with norms and reductions, as by torch.compile.",
        _FUSIBLE,
        frozenset({KernelKind.BIAS}),
    ),
}


class Charge(NamedTuple):
    """A step's part of a kernel."""

    work: LogicalWork
    nbytes: float
    launches: float
    # Whether its results are written to memory, and not only passed on inside the kernel.
    stores: bool = True


def charges(program: Program, style: Style) -> dict[Step, Charge]:
    """For each step that is neither a collective nor holds blocks, and each that it stands for."""
    blocks = [[s for step in block for s in apart(step)] for block in program.all_blocks()]
    users = Counter(b for steps in blocks for b in {v.buffer for s in steps for v in s.operands})
    known: dict[Hashable, LogicalWork] = {}

    def work(step: Step) -> LogicalWork:
        outputs, inputs = (tuple(v.spec for v in views) for views in (step.outputs, step.inputs))
        key = step.op, outputs, inputs
        if (found := known.get(key)) is None:
            found = known[key] = step.op.work(outputs, inputs)
        return found

    found: dict[Step, Charge] = {}
    for steps in blocks:
        works = {step: work(step) for step in steps if not (step.blocks or step.grouping)}
        found.update(_block_charges(steps, works, style, users))
    return found


def apart(step: Step) -> Block:
    """Updates that were joined only for the CPU's sake are apart again."""
    return step.merged if step.merged and not step.grouping else (step,)


def _block_charges(
    steps: Sequence[Step], works: dict[Step, LogicalWork], style: Style, users: Counter[Buffer]
) -> Iterator[tuple[Step, Charge]]:
    # Who wrote what each step reads, who reads what it writes, and what outlasts the block.
    last: dict[Buffer, Step] = {}
    writers: dict[tuple[Step, Buffer], Step | None] = {}
    readers: dict[tuple[Step | None, Buffer], list[Step]] = defaultdict(list)
    for step in steps:
        for view in step.inputs:
            writers[step, view.buffer] = writer = last.get(view.buffer)
            readers[writer, view.buffer].append(step)
        last.update((view.buffer, step) for view in step.outputs)
    lasting = {
        (step, buffer)
        for buffer, step in last.items()
        if buffer.lifetime is not Lifetime.TEMPORARY or users[buffer] > 1 or readers[None, buffer]
    }

    # Each step's kernel, known by its first step.
    kernels: dict[Step | None, Step] = {}
    current: Step | None = None
    for step in steps:
        kind = works[step].kind if step in works else KernelKind.OPAQUE
        if kind is KernelKind.ADDRESSING:
            continue
        products = (
            writer
            for view in (step.inputs if kind in style.epilogues else ())
            if (writer := writers[step, view.buffer]) in works
            and works[writer].kind is KernelKind.MATMUL
            and readers[writer, view.buffer] == [step]
            and (writer, view.buffer) not in lasting
            and view.spec.nelms == step.outputs[0].spec.nelms
        )
        if product := next(products, None):
            kernels[step] = product
            continue
        kernels[step] = current if current and kind in _FUSIBLE else step
        current = kernels[step] if kind in style.continuing else None

    loaded: set[tuple[Step, View]] = set()
    for step, work in works.items():
        kernel, nbytes = kernels.get(step), work.nbytes
        if kernel is None:
            yield step, Charge(work, 0, 0, stores=False)
            continue
        stores = nbytes is not None
        if nbytes is None:
            nbytes = 0
            for view in step.inputs:
                is_at_hand = kernels.get(writers[step, view.buffer]) is kernel
                if not (is_at_hand or (kernel, view) in loaded):
                    loaded.add((kernel, view))
                    nbytes += view.spec.nbytes
            for view in step.outputs:
                takers = {kernels.get(reader) for reader in readers[step, view.buffer]}
                if takers != {kernel} or (step, view.buffer) in lasting:
                    nbytes += view.spec.nbytes
                    stores = True
        passes = 1 if style.continuing else work.eager_passes
        yield step, Charge(work, nbytes * passes, math.ceil(passes) * (kernel is step), stores)
