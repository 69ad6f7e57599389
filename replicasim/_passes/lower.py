"""Spell out what each step runs, so that the replicas, the profile and the estimate agree on it.

In a program with native kernels, each op that has a formula becomes a call of one. Any other
kernel gets copies around it for operands that it cannot take as they are: 16-bit floats, and views
that are not contiguous. A collective becomes its packing, MPI calls and unpacking.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from replicasim._ir.op import Copy, Move, Op
from replicasim._ir.replica import MESSAGE_LIMIT
from replicasim._ir.spec import TensorSpec
from replicasim._native.chain import Chains
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View, aligned
from replicasim._support.arrays import Shape
from replicasim.dtypes import bfloat16, dtype, float64

Operands = tuple[View, ...]


def lower(program: Program) -> Program:
    """Without a memory plan it still gives the right MPI calls, but with more copies."""
    lowering = _Lowering(program)
    program = program.with_steps(lowering.lowered)
    memory = replace(program.memory, offsets=lowering.offsets, scratch_bytes=lowering.size)
    return replace(program, memory=memory)


def scratch_bytes(planned: Program) -> int:
    """The scratch that `lower` would use. Collectives take longest, and most are alike."""

    def outline(step: Step) -> Hashable:
        operands = [(view.window, view.spec.dtype) for view in step.operands]
        return step.op, step.staging is None, *operands

    distinct = {outline(s) if s.op.over and not s.merged else s: s for s in walk(planned.steps)}
    lowering = _Lowering(planned)
    for step in distinct.values():
        lowering.lowered(step)
    return lowering.size


def is_bfloat16_product(step: Step) -> bool:
    return (
        step.op.multiplies
        and all(view.spec.dtype is bfloat16 for view in step.inputs)
        and all(view.spec.nelms and view.spec.dtype is not float64 for view in step.operands)
    )


def _takes_as_they_are(op: Op, operands: Operands) -> bool:
    checked = None
    for view in operands:
        own = view.spec.dtype
        if own is not checked and op.kernel_dtype(checked := own) is not own:
            return False
        if not (op.strided or view.window.is_dense):
            return False
    return True


class _Lowering:
    """Scratch is a stack, which each step leaves empty."""

    def __init__(self, program: Program) -> None:
        self.reproducible, self.message_limit = program.options.reproducible, MESSAGE_LIMIT
        self.offsets = dict(program.memory.offsets)
        self.size = self._top = 0
        self._scratch: dict[tuple[int, Shape, dtype], View] = {}
        self._chains = Chains() if program.native else None
        self._bfloat16_products = program.bfloat16_products

    def lowered(self, step: Step) -> Step:
        op, kernels = step.op, step.kernels
        if self._chains and len(kernels) == 1 and (native := self._native(kernels[0])):
            return replace(step, parts=(native,))
        as_it_is = step.parts is None and type(op).lower is Op.lower
        if step.blocks or (as_it_is and _takes_as_they_are(op, step.inputs + step.outputs)):
            return step
        self._keeps_inputs = self._bfloat16_products and is_bfloat16_product(step)
        self._step, self.staging = step, step.staging
        self._parts: list[Step] = []
        for kernel in kernels:
            self._with_copies(
                kernel.op, kernel.outputs, kernel.inputs, partial(kernel.op.lower, self)
            )
        return replace(step, parts=tuple(self._parts))

    def scratch(self, shape: Shape, dtype: dtype) -> View:
        key = self._top, shape, dtype
        if key not in self._scratch:
            placement = self._step.operands[0].buffer.placement
            buffer = Buffer("scratch", TensorSpec(shape, dtype), Lifetime.SCRATCH, placement)
            self._scratch[key], self.offsets[buffer] = buffer.whole(), self._top
        self._top += aligned(self._scratch[key].spec.nbytes)
        self.size = max(self.size, self._top)
        return self._scratch[key]

    def run(self, op: Op, outputs: Sequence[View], inputs: Sequence[View]) -> None:
        def add(results: Operands, operands: Operands) -> None:
            self._parts.append(Step(op, operands, results, self._step.source))

        self._with_copies(op, tuple(outputs), tuple(inputs), add)

    def copy(self, out: View, x: View) -> None:
        if out.spec.nelms and not self._same_memory(out, x):
            packs = self._step.op.over and out.spec.dtype is x.spec.dtype
            part = Step(Move() if packs else Copy(), (x,), (out,), self._step.source)
            # Other buffers may share addresses inside an MPI buffer, which only NumPy would notice.
            apart = Lifetime.SCRATCH in (out.buffer.lifetime, x.buffer.lifetime)
            self._parts.append((apart and not packs and self._native(part)) or part)

    def _native(self, step: Step) -> Step | None:
        chain = self._chains.start(step) if self._chains else None
        # Nothing beats the C library at a plain copy.
        return chain.as_step(()) if chain and not chain.is_plain_copy else None

    def _stand_in(self, op: Op, view: View, dtype: dtype) -> View:
        """Scratch for an operand. A transposed matrix stays so, which makes the copy quick."""
        shape, strides = view.spec.shape, view.window.strides
        if not (op.strided and len(shape) > 1 and strides[-2] == 1 != strides[-1]):
            return self.scratch(shape, dtype)
        swapped = self.scratch((*shape[:-2], shape[-1], shape[-2]), dtype)
        return swapped.transpose((*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))

    def _with_copies(
        self, op: Op, outputs: Operands, inputs: Operands, use: Callable[[Operands, Operands], None]
    ) -> None:
        """Give `use` the operands in a form that the op can take, and copy the results back."""
        top = self._top
        if _takes_as_they_are(op, inputs + outputs):
            use(outputs, inputs)
        else:
            copies = self._copies(op, outputs, inputs)
            use(tuple(copies.get(v, v) for v in outputs), tuple(copies.get(v, v) for v in inputs))
            for view in outputs:
                self.copy(view, copies.get(view, view))
        self._top = top

    def _copies(self, op: Op, outputs: Operands, inputs: Operands) -> dict[View, View]:
        # Sets, since a merged collective has thousands of operands.
        copies, written, read = {}, set(outputs), set(inputs)
        for view in dict.fromkeys(inputs + outputs):
            is_output, own = view in written, view.spec.dtype
            wanted = own if self._keeps_inputs and not is_output else op.kernel_dtype(own)
            if wanted is not own or not (op.strided or view.window.is_dense):
                copies[view] = (
                    self.scratch(view.spec.shape, wanted)
                    if is_output
                    else self._stand_in(op, view, wanted)
                )
                if view in read:
                    self.copy(copies[view], view)
        return copies

    def _same_memory(self, a: View, b: View) -> bool:
        if a.buffer is b.buffer and a.window == b.window:
            return True
        address = self._address(a)
        return address is not None and a.spec.dtype is b.spec.dtype and address == self._address(b)

    def _address(self, view: View) -> int | None:
        """Where it starts in the temporary memory, if it lies there without gaps."""
        start, window = self.offsets.get(view.buffer), view.window
        if start is None or view.buffer.lifetime is not Lifetime.TEMPORARY or not window.is_dense:
            return None
        return start + window.offset * view.spec.dtype.as_numpy().itemsize
