"""Bounds on a plan's time and memory, which spare the search from compiling most plans.

They are never printed as a plan's figures. They must never exceed those figures either, or the
search would lose plans: `benchmarks.planning bounds` compares them on random plans.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.network import collective_seconds, transfer_seconds
from replicasim._cost.simulation import OVERLAPS
from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Pattern
from replicasim.models import Config, Plan
from replicasim.models._blocks import KINDS
from replicasim.models._parameters import parameters_of
from replicasim.models._plan import DTYPES, Mesh, layers_in_chunks
from replicasim.models._weights import weights_of_part
from replicasim.planning._probes import probe
from replicasim.planning._space import Family, Job, Spread

# Next to other parts, a part's first and last kernels may fuse with theirs, and its first and last
# collectives may hide behind their work. This allows for that: a share of its time, and launches.
_SHARE_SAVED, _LAUNCHES_SAVED = 0.015, 8
# A float32 master and its two moments, which an update reads and writes.
_STATE_BYTES = 12


class Outlook(NamedTuple):
    """What is known of a plan that was not compiled."""

    base: Plan
    spread: Spread
    least_seconds: float
    least_bytes: int
    # No bound: it adds waits that a plan may escape. It decides only what is compiled first.
    likely_seconds: float

    def plan(self, job: Job) -> Plan:
        return Family(self.base, ()).plan(job, self.spread)


def least_for_products(job: Job, family: Family, machine: Accelerator) -> float:
    """A bound on the time of a whole family: its weights' products at the device's best rate."""
    base = family.base
    tokens = base.micro_batch * job.seq / (base.tp * base.cp)
    rate = machine.best_flops(DTYPES[base.dtype]) * machine.matmul_efficiency
    layer = 6 * tokens * _weights_met(job.config, base.capacity_factor) / rate

    def layers(spread: Spread) -> float:
        even = job.config.layers // (spread.pp * spread.virtual_stages)
        micro_batches = job.global_batch // (spread.dp * base.micro_batch)
        return even * (spread.pp - 1 + micro_batches * spread.virtual_stages)

    return layer * min(map(layers, family.spreads))


@lru_cache(maxsize=8)
def _weights_met(config: Config, capacity_factor: float | None) -> float:
    """The elements of a layer's matrices that each token is multiplied by."""
    share = config.top_k * min(1, capacity_factor or 1) / (config.experts or 1)
    matrices = (w for w in weights_of_part(config, "layer").values() if len(w.shape) > 1)
    return sum(math.prod(w.shape) * (share if w.of_experts else 1) for w in matrices)


class _Part(NamedTuple):
    """The embedding, a layer or the head, on one device."""

    weights: int
    # The elements of its weights, and of the shards that the optimiser keeps.
    elements: int
    shards: int
    # The seconds to gather its weights once, and to sum its gradients once.
    gather: float
    reduce: float

    def sent_each_time(self, zero: int, gathers: int = 2) -> float:
        """The seconds of its data-parallel calls in each micro-batch."""
        return self.reduce * (zero > 1) + gathers * self.gather * (zero > 2)

    def sent_once(self, zero: int) -> float:
        return self.reduce * (zero < 2) + self.gather * (zero < 3)


class _Step(NamedTuple):
    """What a step of one plan is made of."""

    spread: Spread
    # The number of layers in each chunk of each stage.
    stages: Sequence[Sequence[int]]
    micro_batches: int
    # The seconds to send an activation to the next stage.
    transfer: float
    embedding: _Part
    layer: _Part
    head: _Part


class Bounds:
    """The bounds of a family's plans, from a probe of its layer and one of its head."""

    def __init__(self, job: Job, family: Family, machine: Accelerator, overlap: str) -> None:
        self._job, self._base, self._machine = job, family.base, machine
        self._part, self._transfer = cache(self._part_of), cache(self._transfer_in)
        self._hides_data = OVERLAPS[overlap][0]
        self._mesh = mesh = Mesh(job.config, family.base, job.seq)
        self._layer = probe(mesh, "layer", machine, overlap)
        self._head = probe(Mesh(job.config, family.base, job.seq), "head", machine, overlap)
        self._widths = [d.as_numpy().itemsize for d in (mesh.dtype, mesh.reduce_dtype)]
        # For each kind of part, the elements outside the experts and those inside.
        self._elements = {}
        for kind in KINDS:
            own = parameters_of(mesh, kind).values()
            self._elements[kind] = [
                sum(math.prod(p.shape) for p in own if p.weight.of_experts == inside)
                for inside in (False, True)
            ]

    def of(self, spread: Spread) -> Outlook:
        sizes = layers_in_chunks(self._job.config.layers, spread.pp * spread.virtual_stages)
        stages = [sizes[stage :: spread.pp] for stage in range(spread.pp)]
        micro_batches = self._job.global_batch // (spread.dp * self._base.micro_batch)
        parts = (self._part(kind, spread.dp, spread.zero) for kind in KINDS)
        step = _Step(spread, stages, micro_batches, self._transfer(spread.pp), *parts)
        # A later stage has fewer micro-batches in flight, so needs less if it has the same layers.
        fullest = (
            n for n in range(spread.pp) if n in (0, spread.pp - 1) or stages[n] != stages[n - 1]
        )
        nbytes = max(self._least_bytes(step, stage) for stage in fullest)
        least, likely = self._least_seconds(step), self._likely_seconds(step)
        return Outlook(self._base, spread, least, nbytes, likely)

    def _part_of(self, kind: str, dp: int, zero: int) -> _Part:
        base, (weight, gradient) = self._base, self._widths
        total = _Part(len(weights_of_part(self._job.config, kind)), 0, 0, 0, 0)
        for elements, ep in zip(self._elements[kind], (1, base.ep), strict=True):
            if not elements:
                continue
            size = base.cp * dp // ep
            group = Grouping.strided(self._job.devices, base.tp * ep, size)
            pattern = Pattern.REDUCE_SCATTER if zero else Pattern.ALL_REDUCE
            reduce = collective_seconds(self._machine, pattern, elements * gradient, group)
            gather = collective_seconds(self._machine, Pattern.ALL_GATHER, elements * weight, group)
            # The two groupings' calls may run side by side.
            total = _Part(
                total.weights,
                total.elements + elements,
                total.shards + elements // (size if zero else 1),
                max(total.gather, gather if zero else 0),
                max(total.reduce, reduce),
            )
        return total

    def _least_seconds(self, step: _Step) -> float:
        (weight, gradient), zero = self._widths, step.spread.zero

        def least(seconds: float, part: _Part) -> float:
            launches, moved = _LAUNCHES_SAVED, 0
            if zero > 1:
                # Only shards accumulate, where the probe's whole gradients did.
                launches, moved = launches + part.weights, part.elements * (2 * gradient + weight)
            saved = launches * self._machine.launch_seconds + moved / self._memory_rate
            return max(0, seconds * (1 - _SHARE_SAVED) - saved)

        layer, head = least(self._layer.seconds, step.layer), least(self._head.seconds, step.head)
        # A stage's calls run one after another, and each slows compute or finds it idle.
        calls, slowdown = step.layer.sent_each_time(zero), self._machine.overlap_slowdown
        share = slowdown / (1 + slowdown) if self._hides_data else 1
        busy = max(calls, least(self._layer.compute, step.layer) + share * calls)
        passes = step.micro_batches * max(map(sum, step.stages))
        return max(_pipeline(step, layer, head), passes * busy) + self._update(step)

    def _likely_seconds(self, step: _Step) -> float:
        zero, slowdown = step.spread.zero, self._machine.overlap_slowdown
        slowdown = slowdown if self._hides_data else 1

        def likely(seconds: float, calls: float) -> float:
            return max(seconds + slowdown * calls, calls)

        layer = likely(self._layer.seconds, step.layer.sent_each_time(zero))
        head = likely(self._head.seconds, step.head.sent_each_time(zero, gathers=1))
        passes = _pipeline(step, layer, head, exchange=2 * step.transfer)
        passes += step.micro_batches * slowdown * step.embedding.sent_each_time(zero, gathers=1)
        # The first stage starts the pipeline and ends it, so its own calls come on top.
        own, once = step.stages[0], step.layer.sent_once(zero)
        calls = max(own[0] * (once - layer), 0) + sum(own) * once * slowdown
        return passes + calls + step.embedding.sent_once(zero) + 2 * self._update(step)

    def _update(self, step: _Step) -> float:
        """It waits for the norm of all gradients, so nothing runs beside it."""
        shards = max(map(sum, step.stages)) * step.layer.shards
        return 2 * _STATE_BYTES * shards / self._memory_rate

    @property
    def _memory_rate(self) -> float:
        return self._machine.memory_bytes_per_s * self._machine.memory_efficiency

    def _transfer_in(self, pp: int) -> float:
        """The seconds to send an activation to the next stage, where that is quickest."""
        if pp == 1:
            return 0
        mesh, devices = self._mesh, self._job.devices
        nbytes = mesh.activation.nbytes // (1 if mesh.splits_sequence else mesh.plan.tp)
        stages = Grouping.strided(devices, devices // pp, pp)
        return transfer_seconds(self._machine, nbytes, stages, [(0, 1)])

    def _least_bytes(self, step: _Step, stage: int) -> int:
        """What a stage holds when its first backward pass begins."""
        spread, stages, count, _, embedding, layer, head = step
        (weight, gradient), zero, virtual = self._widths, spread.zero, spread.virtual_stages
        chunks = stages[stage]
        is_first, is_last = stage == 0, stage == spread.pp - 1

        def state(part: _Part, has_copy: bool = True) -> int:
            is_master = weight == 4 and part.shards == part.elements
            copy = weight * part.elements * (has_copy and zero < 3 and not is_master)
            sums = gradient * part.elements if zero < 2 else 4 * part.shards * (count > 1)
            return _STATE_BYTES * part.shards + copy + sums

        # The last backward pass frees each weight's working copy as it goes.
        total = (sum(chunks) - 1) * state(layer) + state(layer, has_copy=count > 1)
        total += is_last * state(head, has_copy=count > 1)
        if is_first and not (is_last and self._job.config.tied):
            # No backward pass reads the table, so its copy goes with the last forward pass.
            total += state(embedding, has_copy=count > 2 * spread.pp)

        later = spread.pp - 1 - stage
        warm_up = later if virtual == 1 else 2 * later + (virtual - 1) * spread.pp
        in_flight = min(warm_up + (not is_last), count * (virtual - is_last))
        stashed = chunks[: len(chunks) - is_last]
        total += in_flight * max(stashed, default=0) * self._layer.stashed_bytes
        working = self._layer.peak_bytes - self._layer.held_bytes - 2 * self._mesh.activation.nbytes
        if is_last:
            return total + chunks[-1] * self._layer.held_bytes + max(working, self._head.peak_bytes)
        return total + working


def _pipeline(step: _Step, layer: float, head: float, exchange: float = 0) -> float:
    """A stage takes all micro-batches, after the first comes down and before the last goes back."""
    waits = accumulate((own[0] * layer + 2 * step.transfer for own in step.stages), initial=0.0)
    work = [sum(own) * layer + len(own) * exchange for own in step.stages]
    work[-1] += head
    return max(wait + step.micro_batches * own for wait, own in zip(waits, work, strict=False))
