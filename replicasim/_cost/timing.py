"""The time that a workload takes on a machine."""

import math
from typing import NamedTuple

from replicasim._cost.machine import Machine
from replicasim._cost.network import nodes_spanned
from replicasim._cost.work import Work, Workload
from replicasim._ir.grouping import Grouping
from replicasim._ir.messages import MpiCall
from replicasim._ir.traffic import Pattern


class StepTime(NamedTuple):
    """Seconds for one run. Nothing overlaps, so they add up."""

    compute: float
    communication: float
    host: float
    # What one replica sends to the others, in bytes.
    sent: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.host


def timing(load: Workload, machine: Machine) -> StepTime:
    host, local = machine.host, min(load.replicas, machine.node.replicas)
    # A lone replica runs in the host's own process.
    messages = local * host.replica_seconds if load.replicas > 1 else 0
    copying = local * load.stream_bytes / host.bytes_per_second
    feeding = host.run_seconds + load.streams * host.stream_seconds + messages + copying
    compute, communication, _, sent = _time_of(load.run, load, machine)
    core, crowd = machine.core, max(1, machine.sharing(load.replicas))
    compute += crowd * load.kinds_of_op * core.op_warm_up_seconds
    kinds_of_call = len({call.name for call, _ in load.run.exchanges})
    communication += crowd * kinds_of_call * core.mpi_warm_up_seconds
    # Replicas that take turns reach each call apart, and the early ones spin on a shared core.
    drift = min(compute, load.run.exchanges.total() * core.time_slice_seconds)
    communication += (1 - 1 / crowd) * drift
    return StepTime(compute, communication, feeding, sent)


def _time_of(work: Work, load: Workload, machine: Machine) -> StepTime:
    compute, communication, sent = _compute_seconds(work, load, machine), 0.0, 0.0
    for (call, grouping), times in work.exchanges.items():
        communication += times * collective_seconds(call, grouping, machine)
        sent += times * call.nbytes * call.pattern.share_sent(grouping.size)
    for times, sides in work.branches:
        side = max((_time_of(side, load, machine) for side in sides), key=lambda t: t.total)
        compute += times * side.compute
        communication += times * side.communication
        sent += times * side.sent
    return StepTime(compute, communication, 0, sent)


def _compute_seconds(work: Work, load: Workload, machine: Machine) -> float:
    cost, core, sharing = work.cost, machine.core, machine.sharing(load.replicas)
    cache = machine.node.cache_bytes / min(load.replicas, machine.node.replicas)
    # Temporaries are used again soon. A variable must outlast everything else in the run.
    missed = work.temporary_bytes * _miss_rate(load.temporary_bytes, cache)
    missed += work.lasting_bytes * _miss_rate(load.peak_bytes, cache)
    blas_threads = max(1, int(1 / sharing))
    return max(1, sharing) * (
        cost.calls * core.call_seconds
        + cost.rows * core.row_seconds
        + cost.streamed / core.cache_bytes_per_second
        + missed / core.memory_bytes_per_second
        + cost.elements / core.indexed_elements_per_second
        + cost.exponentials / core.exponentials_per_second
        + cost.conversions / core.float16_conversions_per_second
        + cost.operations / core.operations_per_second
        + cost.flops / core.matmul_flops_per_second / blas_threads
        + (cost.bfloat16_flops and cost.bfloat16_flops / core.bfloat16_flops_per_second)
        + cost.packed / core.matmul_bytes_per_second
    )


def _miss_rate(used: float, cache: float) -> float:
    return 1 - cache / used if used > cache else 0


def collective_seconds(call: MpiCall, grouping: Grouping, machine: Machine) -> float:
    """One MPI call, made by all the groups at once: inside each node, then between the nodes."""
    core, inside, between = machine.core, machine.inside_node, machine.between_nodes
    crowd = max(1, machine.sharing(grouping.replicas))
    nodes = nodes_spanned(grouping, machine.node.replicas)
    local, nbytes = grouping.size / nodes, call.nbytes
    waiting = (crowd - 1) * core.switch_seconds
    near_latency = crowd * inside.latency_seconds + waiting
    far_latency = between.latency_seconds + waiting
    # Seconds for each byte that a replica sends.
    near, far = crowd / inside.bytes_per_second, machine.node.replicas / between.bytes_per_second
    adding = crowd / core.reduced_bytes_per_second

    if call.pattern is Pattern.POINT_TO_POINT:
        return far_latency + nbytes * far if nodes > 1 else near_latency + nbytes * near
    if call.pattern is Pattern.ALL_TO_ALL:
        # Pairwise: a message to each other member.
        each = nbytes / grouping.size
        return (local - 1) * (near_latency + each * near) + (grouping.size - local) * (
            far_latency + each * far
        )
    near_rounds, far_rounds = math.ceil(math.log2(local)), math.ceil(math.log2(nodes))
    latency = near_rounds * near_latency + far_rounds * far_latency
    # Recursive doubling, in which a node's members each take a share across the network.
    gather = latency + nbytes * ((1 - 1 / local) * near + (1 - 1 / nodes) / local * far)
    if call.pattern is Pattern.ALL_GATHER:
        return gather
    if call.pattern is Pattern.TREE:
        # A short message goes whole. A long one is scattered and then gathered.
        return min(latency + nbytes * (near_rounds * near + far_rounds * far / local), 2 * gather)
    # Recursive halving: the same messages in reverse.
    scatter = gather + nbytes * (1 - 1 / grouping.size) * adding
    if call.pattern is Pattern.REDUCE_SCATTER:
        return scatter
    # A short all-reduce goes whole: up a tree in each node, by doubling between them, and down.
    trees = near_rounds * (2 * near_latency + nbytes * (2 * near + adding))
    whole = trees + far_rounds * (far_latency + nbytes * (far / local + adding))
    return min(scatter + gather, whole)
