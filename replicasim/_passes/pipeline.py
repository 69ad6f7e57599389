"""The passes, in order."""

import sys
from dataclasses import dataclass
from functools import cached_property, partial

from replicasim._ir.ir import Ir
from replicasim._passes.buckets import merge_within_memory
from replicasim._passes.copies import remove_copies
from replicasim._passes.inline.inliner import inline
from replicasim._passes.kernel_choice import choose_kernels
from replicasim._passes.mean_folding import fold_means
from replicasim._passes.merge import merge
from replicasim._passes.merge_roles import merge_in_roles
from replicasim._passes.prune import prune
from replicasim._passes.roles import assign_roles
from replicasim._passes.sharding import assign_reorders
from replicasim._program.bundle import Bundle
from replicasim._program.inlined import Inlined
from replicasim._program.options import Options
from replicasim._program.program import Program
from replicasim._support.garbage import collector_paused

# These see one role at a time, after pruning and before any collective moves.
_SIMPLIFYING_PASSES = (remove_copies, fold_means)


@dataclass(frozen=True)
class Compiled:
    """A program at the stages that analyses and reports read."""

    # Every op and copy, in the order written. Each tensor has a buffer or a view of its own.
    # If there are roles, each has only the steps that it needs.
    written: Inlined
    # The steps that are left to run, still in the order written, with no addresses.
    unmerged: Program
    # Merged, planned and lowered, with NumPy's kernels: each op is still a step of its own.
    program: Program
    bundle: Bundle

    @cached_property
    def executable(self) -> Program:
        """What a session runs: `program`, with native kernels if they are chosen."""
        with collector_paused():
            return choose_kernels(self.program)


def compile_ir(ir: Ir, options: Options) -> Compiled:
    if not ir.main_graph._nodes:
        raise RuntimeError("The Ir has no ops. Add some inside `with ir.main_graph:`.")
    with collector_paused():
        written, bundle = assign_reorders(ir, inline(ir, options))
        written = written._replace(program=assign_roles(written.program))
        unmerged = _simplified(written.program)
        program = merge_in_roles(unmerged, partial(merge_within_memory, measured={}))
        return Compiled(written, unmerged, program, bundle)


def compile_steps(ir: Ir, options: Options) -> Program:
    """The steps of `compile_ir`, for an accelerator's estimate, in a third of the time.

    They lack what only a run needs: reorders, addresses and lowering. So the options must leave
    nothing to the memory plan: they move no collective, and put no bound on merging's memory.
    """
    assert options.merge and not options._contiguates and options.merge_memory == sys.maxsize
    with collector_paused():
        return merge_in_roles(_simplified(assign_roles(inline(ir, options).program)), merge)


def _simplified(written: Program) -> Program:
    # Roles were pruned when they were assigned.
    program = written if written.roles else prune(written)
    for simplify in _SIMPLIFYING_PASSES:
        program = program.in_each_role(simplify)
    return program
