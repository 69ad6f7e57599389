"""Choose between native kernels and NumPy's, for a whole program.

The choice depends on neither the machine nor the merging. So every replica works out each op in the
same way, and the MPI calls are the same with either kind.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from replicasim._ir.op import Op
from replicasim._native.kernel import AnyKernel, Native
from replicasim._native.products import ProductKernel
from replicasim._passes.finish import finish
from replicasim._passes.fuse_chains import fuse_chains
from replicasim._passes.lower import is_bfloat16_product
from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import View

# Both in elements of a float32 pass. The second is about 0.2 ms of NumPy in each run, so a few
# hundred runs repay what the first compilation takes.
_CALL = 2_000
_LEAST_WORK = 300_000
# NumPy converts 16-bit floats an element at a time.
_CONVERSION = 4

_SWITCH = "REPLICASIM_NATIVE_KERNELS"


def choose_kernels(program: Program) -> Program:
    """The finished program as it is, or finished again with native kernels."""
    wanted = program.options.native_kernels
    if wanted is None and (switch := os.environ.get(_SWITCH, "").strip()):
        if switch not in ("0", "1"):
            raise ValueError(f"{_SWITCH} must be 0 or 1, not {switch!r}.")
        wanted = switch == "1"
    if wanted is False:
        return program
    least = 1 if wanted else _LEAST_WORK
    repays = any(
        work >= least for part in program.by_role() for work in accumulate(_work(part.run))
    )
    return with_kernels(program, native=True) if repays else program


def with_kernels(program: Program, *, native: bool) -> Program:
    def refinished(part: Program) -> Program:
        part = part.with_blocks(_unfinished)
        return finish(fuse_chains(part) if native else part)

    return replace(program, native=native).in_each_role(refinished)


def with_bfloat16_products(program: Program) -> Program:
    """For replicas that all have instructions for them. Only the parts of steps change."""
    if not (program.native and any(map(is_bfloat16_product, walk(program.steps)))):
        return program
    return with_kernels(replace(program, bfloat16_products=True), native=True)


def native_kernels(program: Program) -> set[AnyKernel]:
    """Those whose code the replicas need."""
    ops = (part.op for step in walk(program.steps) for part in step.parts or ())
    kernels: set[AnyKernel] = {op.kernel for op in ops if isinstance(op, Native)}
    return kernels | {ProductKernel()} if program.bfloat16_products else kernels


def _unfinished(block: Block) -> Iterator[Step]:
    for step in block:
        if step.merged and not step.op.over:
            yield from step.merged
        elif step.parts is None and step.staging is None:
            yield step
        else:
            yield replace(step, parts=None, staging=None)


def _work(block: Block) -> Iterator[int]:
    """What native kernels could take over from NumPy in one run of each of a block's steps."""
    for step in _unfinished(block):
        if step.blocks:
            yield (step.op.repeats or 1) * max(sum(_work(nested)) for nested in step.blocks)
        elif type(step.op).formula is not Op.formula:
            yield _CALL + max(map(_weight, step.operands))
        elif step.op.widens_half and not step.op.over:
            yield sum(_weight(view) for view in step.operands if view.spec.dtype._is_half)


def _weight(view: View) -> int:
    dtype = view.spec.dtype
    return view.spec.nelms * (_CONVERSION if dtype._is_half else dtype.name in ("float32", "bool"))
