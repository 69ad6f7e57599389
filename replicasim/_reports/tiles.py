"""What a program asks of the tiles: memory, exchange, and the reorders of its shards."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray

from replicasim._analysis.layouts import Layouts, itemsize
from replicasim._analysis.lifetimes import Timeline
from replicasim._analysis.shard_tracer import whole_and_shard
from replicasim._ir.tensor import Tensor
from replicasim._passes.pipeline import Compiled
from replicasim._passes.sharding import mapping_of
from replicasim._program.bundle import ShardingGroup
from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._reports.schedule import Json
from replicasim._tiles import Reorder, TileMapping, elements_moved

Counts = NDArray[np.int64]

NOT_COUNTED = "Code and kernel scratch space are not counted."


@dataclass
class IpuMemory:
    """The bytes in use on one IPU of a replica."""

    ipu: int
    # The most that each tile ever holds.
    peak: Counts
    # For each of the report's `steps`: the bytes on the tile that is then fullest, and on all.
    fullest_by_step: list[int] = field(default_factory=list)
    total_by_step: list[int] = field(default_factory=list)
    fullest_tile: int = 0
    # The first step at which the fullest tile is at its peak, and what it holds then.
    peak_step: Step | None = None
    live: list[tuple[Buffer, int]] = field(default_factory=list)


class TileReport:
    """The figures for one replica, over the final schedule."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self.target = compiled, compiled.program.options.target
        self._layouts = Layouts(compiled.written.program, compiled.bundle.shard_mappings())
        # Weight transfers included; a loop or branch comes before the steps inside it.
        self.steps = list(walk(compiled.program.steps))
        self._parts = compiled.program.by_role()

    @cached_property
    def memory(self) -> list[IpuMemory]:
        """With roles, each tile's peak is the highest in any of them."""
        if len(self._parts) == 1:
            return self._memory_by_role[0]
        by_ipu = defaultdict(list)
        for part, ipus in zip(self._parts, self._memory_by_role, strict=True):
            for memory in ipus:
                by_ipu[memory.ipu].append((part, memory))
        return [self._highest(by_ipu[ipu]) for ipu in sorted(by_ipu)]

    @cached_property
    def exchanges(self) -> list[tuple[Step, int]]:
        """The bytes that change tile in one run, for each step that moves any, most first."""
        return sorted(max(self._exchanges_by_role, key=_bytes_of), key=lambda pair: -pair[1])

    @cached_property
    def _exchanges_by_role(self) -> list[list[tuple[Step, int]]]:
        return [list(self._exchanges(part.run)) for part in self._parts]

    @cached_property
    def _memory_by_role(self) -> list[list[IpuMemory]]:
        return list(map(self._memory_of, self._parts))

    def _memory_of(self, part: Program) -> list[IpuMemory]:
        timeline = Timeline(part.steps)
        variables = [slot.view.buffer for slot in part.variables]
        by_ipu = defaultdict(list)
        for buffer in dict.fromkeys([*variables, *timeline.first]):
            if buffer.lifetime is not Lifetime.REMOTE:
                by_ipu[buffer.placement.ipu].append(buffer)
        return [self._ipu_memory(ipu, by_ipu[ipu], timeline) for ipu in sorted(by_ipu) or [0]]

    def _highest(self, roles: list[tuple[Program, IpuMemory]]) -> IpuMemory:
        fullest, total = dict[Step, int](), dict[Step, int]()
        for part, memory in roles:
            fullest.update(zip(walk(part.steps), memory.fullest_by_step, strict=False))
            total.update(zip(walk(part.steps), memory.total_by_step, strict=False))
        return replace(
            max((memory for _, memory in roles), key=lambda memory: int(memory.peak.max())),
            peak=np.max([memory.peak for _, memory in roles], axis=0),
            fullest_by_step=[fullest.get(step, 0) for step in self.steps] or [0],
            total_by_step=[total.get(step, 0) for step in self.steps] or [0],
        )

    def mapping(self, t: Tensor) -> TileMapping:
        return mapping_of(t, self._compiled.written, self._compiled.bundle, self._layouts)

    def summary(self) -> Json:
        """The JSON of `replicasim tiles`."""
        ipus = [self._describe_ipu(memory) for memory in self.memory]
        return {
            "replicas": self._compiled.program.replicas,
            "target": asdict(self.target),
            "fits": all(ipu["fits"] for ipu in ipus),
            "note": NOT_COUNTED,
            "ipus": ipus,
            "exchange_bytes": _bytes_of(self.exchanges),
            "exchanges": [_describe_step(step) | {"bytes": n} for step, n in self.exchanges],
            "reorders": [_describe_group(group) for group in self._compiled.bundle.groups],
            "roles": [
                {
                    "replicas": list(part.members),
                    "peak_bytes": max(int(memory.peak.max()) for memory in memories),
                    "exchange_bytes": _bytes_of(exchanges),
                }
                for part, memories, exchanges in zip(
                    self._parts, self._memory_by_role, self._exchanges_by_role, strict=True
                )
                if part.role
            ],
        }

    def describe_tensor(self, t: Tensor) -> Json:
        mapping, group = self.mapping(t), self._compiled.bundle.get(t)
        counts = mapping.elements_per_tile()
        return {
            "name": t.id,
            "shape": list(t.shape),
            "dtype": t.dtype.name,
            "bytes": t.spec.nbytes,
            "tiles_used": mapping.tiles_used,
            "most_bytes_on_a_tile": int(counts.max()) * itemsize(t.spec),
            "elements_per_tile": counts.tolist(),
            "reorder": group and _describe_group(group),
        }

    def _bytes_per_tile(self, buffer: Buffer) -> Counts:
        return self._layouts.of_buffer(buffer).elements_per_tile() * itemsize(buffer.spec)

    def _ipu_memory(self, ipu: int, buffers: list[Buffer], timeline: Timeline) -> IpuMemory:
        always = range(max(timeline.position.values(), default=0) + 1)
        spans = {
            buffer: range(timeline.first[buffer], timeline.last[buffer] + 1)
            if buffer.lifetime is Lifetime.TEMPORARY
            else always
            for buffer in buffers
        }
        changes = [(span.start, 1, buffer) for buffer, span in spans.items()]
        changes += [(span.stop, -1, buffer) for buffer, span in spans.items()]
        changes.sort(key=lambda change: -change[0])
        used = np.zeros(self.target.tiles, np.int64)
        memory = IpuMemory(ipu, used.copy())
        most, peak_position = -1, 0
        for step, position in timeline.position.items() or [(None, 0)]:
            while changes and changes[-1][0] <= position:
                _, sign, buffer = changes.pop()
                used += sign * self._bytes_per_tile(buffer)
            np.maximum(memory.peak, used, out=memory.peak)
            tile = int(used.argmax())
            memory.fullest_by_step.append(int(used[tile]))
            memory.total_by_step.append(int(used.sum()))
            if used[tile] > most:
                most, peak_position = int(used[tile]), position
                memory.fullest_tile, memory.peak_step = tile, step
        live = (
            (buffer, int(self._bytes_per_tile(buffer)[memory.fullest_tile]))
            for buffer, span in spans.items()
            if peak_position in span
        )
        memory.live = sorted((pair for pair in live if pair[1]), key=lambda pair: -pair[1])
        return memory

    def _exchanges(self, block: Block) -> Iterator[tuple[Step, int]]:
        for step in block:
            if step.blocks:
                # A branch counts as the costlier of its two sides.
                sides = [list(self._exchanges(inner)) for inner in step.blocks]
                costliest = max(sides, key=_bytes_of)
                times = 1 if step.op.repeats is None else step.op.repeats
                yield from ((inner, nbytes * times) for inner, nbytes in costliest if times)
            for member in step.merged or (step,):
                if nbytes := sum(
                    elements_moved(self._layouts.of(view), needed) * itemsize(view.spec)
                    for view, needed in self._needs(member)
                ):
                    yield member, nbytes

    def _needs(self, step: Step) -> Iterator[tuple[View, TileMapping]]:
        """The operands that a step needs laid out in some way, and that way."""
        op = step.op
        if sides := whole_and_shard(step):
            reorder: Reorder = op.reorder  # type: ignore[attr-defined]
            yield sides[0], reorder.mapping.reshape(sides[0].spec.shape)
            return
        for index, x in enumerate(step.inputs):
            if x.buffer.lifetime is Lifetime.REMOTE:
                continue
            if preferred := op.layout(index, x.spec, self.target, self._layouts.of(x)._first_tile):
                yield x, preferred
            elif op.keeps_positions and x.spec.shape == step.outputs[0].spec.shape:
                yield x, self._layouts.of(step.outputs[0])

    def _describe_ipu(self, memory: IpuMemory) -> Json:
        overfull = int(np.count_nonzero(memory.peak > self.target.tile_memory))
        return {
            "ipu": memory.ipu,
            "fits": not overfull,
            "overfull_tiles": overfull,
            "fullest_tile": memory.fullest_tile,
            "peak_bytes": int(memory.peak.max()),
            "peak_step": memory.peak_step and _describe_step(memory.peak_step),
            "live_tensors": [{"name": buffer.name, "bytes": n} for buffer, n in memory.live],
            "peak_bytes_per_tile": memory.peak.tolist(),
        }


def _bytes_of(exchanges: list[tuple[Step, int]]) -> int:
    return sum(nbytes for _, nbytes in exchanges)


def _describe_step(step: Step) -> Json:
    return {"op": step.op.label, "file": step.source.file, "line": step.source.line}


def _describe_group(group: ShardingGroup) -> Json:
    reorder = group.reorder
    return {
        "id": group.id,
        "shape": list(reorder.mapping.shape),
        "elements": prod(reorder.mapping.shape),
        "shards": reorder.shards,
        "elements_per_replica": reorder.shard_size,
        "padding": reorder.padding,
        "tensors": group.tensors,
    }
