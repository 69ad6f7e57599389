"""A tile mapping for every buffer of a program, as it was written.

A variable or input looks ahead for an op that asks for a layout. An elementwise result follows its
first full-shaped input. Everything else is linear.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._program.indirect import Indirect, Value
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._tiles import (
    FLOOR_BYTES,
    SMALL_TENSOR,
    TileMapping,
    concatenate,
    linear,
)
from replicasim.ops._indexing.slicing import Concat

# An input, and the mapping that is wanted for it.
Request = tuple[View, TileMapping]


def itemsize(spec: TensorSpec) -> int:
    return spec.dtype.as_numpy().itemsize


class Layouts:
    """The mappings of a program's buffers on its target, apart from those that are `fixed`.

    Later passes only drop buffers, so these serve the final schedule too.
    """

    def __init__(self, program: Program, fixed: Mapping[Buffer, TileMapping] | None = None) -> None:
        self.target = program.options.target
        self._mappings: dict[Buffer, TileMapping] = {}
        # The step whose inputs decide a buffer's mapping. Following views can be slow, so that
        # waits until the mapping is asked for.
        self._origins: dict[Buffer, tuple[Op, Sequence[View]]] = {}
        self._indirect: dict[Indirect, TileMapping] = {}
        self._next_tile: Counter[int] = Counter()

        steps = list(walk(program.steps))
        preferred = _unwind([(step, list(self._requests(step))) for step in steps])
        for slot in program.variables:
            self._create(slot.view.buffer, preferred.get(slot.view.buffer))
        for step in steps:
            for view in step.inputs:
                self._create(view.buffer, preferred.get(view.buffer))
            arrives = not step.inputs or step.op.remote_buffer or step.op.joins_shards
            for view in step.outputs:
                if view.is_whole and (own := step.op.result_layout(view.spec, self.target)):
                    self._create(view.buffer, own)
                if not self._has(view.buffer) and (followed := _followed_inputs(step, view)):
                    self._origins[view.buffer] = step.op, followed
                self._create(view.buffer, preferred.get(view.buffer) if arrives else None)
        self._mappings.update(fixed or {})

    def of(self, value: Value) -> TileMapping:
        """A tensor's mapping. A view whose exact one has no compact form counts as linear."""
        if isinstance(value, View):
            return _through(value, self.of_buffer(value.buffer)) or self._linear(value.spec)
        if value not in self._indirect:
            parts = [self.of(part) for part in value.parts]
            op = value.op
            mapping = concatenate(parts, op.axis) if isinstance(op, Concat) else op.view(parts[0])
            self._indirect[value] = mapping or self._linear(value.spec)
        return self._indirect[value]

    def of_buffer(self, buffer: Buffer) -> TileMapping:
        self._create(buffer, None)
        pending = [buffer]
        while pending:
            current = pending.pop()
            if current in self._mappings:
                continue
            op, inputs = self._origins[current]
            if missing := [x.buffer for x in inputs if x.buffer not in self._mappings]:
                pending += [current, *missing]
                continue
            parts = [self.of(x) for x in inputs]
            mapping = parts[0] if op.joins_along is None else concatenate(parts, op.joins_along)
            self._mappings[current] = self._fitted(mapping, current.spec)
        return self._mappings[buffer]

    def _has(self, buffer: Buffer) -> bool:
        return buffer in self._mappings or buffer in self._origins

    def _requests(self, step: Step) -> Iterator[Request]:
        for index, x in enumerate(step.inputs):
            if wanted := step.op.layout(index, x.spec, self.target, 0):
                yield x, self._on_next_tiles(wanted, x.buffer)

    def _create(self, buffer: Buffer, preference: TileMapping | None) -> None:
        if self._has(buffer):
            return
        mapping = self._fitted(preference, buffer.spec)
        # A shard's real place comes from its reorder.
        if not (preference or buffer.spec.meta_shape or buffer.lifetime is Lifetime.REMOTE):
            mapping = self._on_next_tiles(mapping, buffer)
        self._mappings[buffer] = mapping

    def _on_next_tiles(self, mapping: TileMapping, buffer: Buffer) -> TileMapping:
        # Big tensors fill most tiles anyway, and share cached figures if all start on tile 0.
        if prod(mapping.shape) > SMALL_TENSOR:
            return mapping
        first = self._next_tile[buffer.placement.ipu]
        self._next_tile[buffer.placement.ipu] += mapping.tiles_used
        return mapping._shifted(first)

    def _fitted(self, mapping: TileMapping | None, spec: TensorSpec) -> TileMapping:
        """The mapping, unless there is none or it spreads a tensor that belongs on one tile."""
        if mapping is None:
            return self._linear(spec)
        if spec.nbytes <= FLOOR_BYTES and mapping.tiles_used > 1:
            return self._linear(spec)._shifted(int(mapping.elements_per_tile().argmax()))
        return mapping.reshape(spec.shape)

    def _linear(self, spec: TensorSpec) -> TileMapping:
        return linear(spec.shape, itemsize(spec), self.target)


def _followed_inputs(step: Step, out: View) -> Sequence[View]:
    """The inputs whose mappings a result takes on."""
    if not out.is_whole:
        return ()
    if step.op.joins_along is not None:
        return step.inputs
    if step.op.keeps_positions:
        return [x for x in step.inputs if x.spec.shape == out.spec.shape][:1]
    return ()


def _unwind(steps: Sequence[tuple[Step, list[Request]]]) -> dict[Buffer, TileMapping]:
    """For each buffer, the layout that suits the first of its consumers that cares."""
    preferred: dict[Buffer, TileMapping] = {}
    # Twice, since loops and runs repeat: optimiser state reaches its weight's matmul a step later.
    for _ in range(2):
        for step, own in reversed(steps):
            for view, wanted in reversed([*own, *_passed_back(step, preferred)]):
                if preference := _undone(view, wanted):
                    preferred[view.buffer] = preference
    return preferred


def _passed_back(step: Step, preferred: Mapping[Buffer, TileMapping]) -> Iterator[Request]:
    """What a step's inputs must be for its results to come out as preferred."""
    op = step.op
    for out in step.outputs:
        if out.buffer not in preferred or not (wanted := _through(out, preferred[out.buffer])):
            continue
        if op.joins_along is not None:
            windows = Concat(op.joins_along).windows([x.spec.shape for x in step.inputs])
            for x, window in zip(step.inputs, windows, strict=True):
                if part := window.view(wanted):
                    yield x, part
        elif op.keeps_positions:
            for x in step.inputs:
                alike = (x.spec.shape, x.spec.dtype) == (out.spec.shape, out.spec.dtype)
                if alike and x.buffer is not out.buffer:
                    yield x, wanted


def _through(view: View, whole: TileMapping) -> TileMapping | None:
    """A view's mapping, given its buffer's."""
    mapping: TileMapping | None = whole
    for op in view.path:
        mapping = mapping and op.view(mapping)
    return mapping


def _undone(view: View, wanted: TileMapping) -> TileMapping | None:
    """A mapping for the whole buffer that gives the view the wanted one."""
    specs = [view.buffer.spec]
    for op in view.path:
        spec = op.infer(specs[-1])
        assert isinstance(spec, TensorSpec)
        specs.append(spec)
    mapping: TileMapping | None = wanted
    for op, spec in zip(reversed(view.path), reversed(specs[:-1]), strict=True):
        mapping = mapping and op.input_layout(mapping, spec)
    return mapping
