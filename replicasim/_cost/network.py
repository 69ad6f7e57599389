"""The time of a collective on accelerators, by a model of NCCL's algorithms and protocols.

Like NCCL's own tuner, it prices each choice as hops plus bytes over a rate, and takes the quickest.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from replicasim._cost.accelerator import Accelerator
from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Pattern


class _Algorithm(NamedTuple):
    """The hops on its longest path, and the buffers that cross a device's two kinds of link."""

    hops_inside: float
    hops_between: float
    sent_inside: float
    sent_between: float
    # The switch does the sums, which needs the bulk protocol.
    in_switch: bool = False


class _Placement(NamedTuple):
    members: int
    nodes: int
    # The members on the node that has the fewest. All that enters it takes their network cards.
    fewest: int


def collective_seconds(
    machine: Accelerator, pattern: Pattern, nbytes: float, grouping: Grouping
) -> float:
    """All the groups at once. `nbytes` is the larger of a member's input and its result."""
    if grouping.size == 1:
        return 0
    placements = _placements(grouping, machine.devices_per_node)
    return max(_quickest(machine, pattern, nbytes, placement) for placement in placements)


def transfer_seconds(
    machine: Accelerator, nbytes: float, grouping: Grouping, pairs: Sequence[tuple[int, int]]
) -> float:
    """Sends between these positions of each group, all at once."""
    pairs = tuple((source, destination) for source, destination in pairs if source != destination)
    if not pairs:
        return 0
    crosses = _crosses_nodes(grouping, pairs, machine.devices_per_node)
    placement = _Placement(2, 2, 1) if crosses else _Placement(2, 1, 2)
    return _quickest(machine, Pattern.POINT_TO_POINT, nbytes, placement)


def _quickest(
    machine: Accelerator, pattern: Pattern, nbytes: float, placement: _Placement
) -> float:
    inside = machine.intra_node_bytes_per_s
    if machine.node_links == "mesh":
        # Only the links that lead to the group's other members carry anything.
        inside *= max(1, placement.members / placement.nodes - 1) / max(
            1, machine.devices_per_node - 1
        )
    between = machine.inter_node_bytes_per_s * machine.inter_node_efficiency

    def seconds(algorithm: _Algorithm) -> float:
        hops_inside, hops_between, sent_inside, sent_between, in_switch = algorithm
        share = machine.switch_reduction_efficiency if in_switch else machine.intra_node_efficiency
        latency = hops_inside * machine.intra_node_hop_seconds
        if hops_between:
            latency += machine.network_start_seconds + hops_between * machine.inter_node_hop_seconds
        # Chunks are pipelined, so the slower kind of link sets the pace.
        sending = nbytes * max(sent_inside / (inside * share), sent_between / between)
        bulk = latency * machine.bulk_latency_factor + sending
        return bulk if in_switch else min(bulk, latency + sending / machine.low_latency_rate_share)

    algorithms = _algorithms(pattern, placement, machine.node_links == "reducing switch")
    return machine.collective_launch_seconds + min(map(seconds, algorithms))


def _algorithms(pattern: Pattern, placement: _Placement, reducing: bool) -> Iterator[_Algorithm]:
    members, nodes, fewest = placement
    local = members / nodes
    inside, between = local > 1, nodes > 1
    if pattern is Pattern.POINT_TO_POINT:
        yield _Algorithm(not between, between, not between, between)
        return
    if pattern is Pattern.ALL_TO_ALL:
        yield _Algorithm(local - 1, between, (local - 1) / members, 1 - fewest / members)
        return

    # A ring enters and leaves each node once. There is one for each member's network card.
    laps, sent = 1 + (pattern is Pattern.ALL_REDUCE), pattern.share_sent(members)
    hops = laps * (members - nodes), laps * (nodes - 1)
    yield _Algorithm(*hops, sent * inside, sent * between / fewest)
    if pattern is not Pattern.ALL_REDUCE:
        return

    # A chain in each node and two binary trees over the nodes, up and then down. Each tree takes
    # half of the data, and of two nodes neither has a parent and a child in the same tree.
    levels, crossing = 2 * math.ceil(math.log2(nodes)), min(2, nodes - 1) / fewest
    if between:
        yield _Algorithm(2 * (local - 1), levels, 2 * (1 - 1 / local), crossing)
    if reducing and local > 2:
        yield _Algorithm(2 * (local - 1), levels, 1, crossing, in_switch=True)


def nodes_spanned(grouping: Grouping, replicas_per_node: int) -> int:
    """The most nodes that one group lies on."""
    return max(placement.nodes for placement in _placements(grouping, replicas_per_node))


@lru_cache(maxsize=256)
def _placements(grouping: Grouping, per_node: int) -> frozenset[_Placement]:
    """The ways in which the groups lie. Replicas fill the nodes in order."""
    if (size := grouping.size) == grouping.replicas:
        return frozenset({_Placement(size, -(-size // per_node), size % per_node or per_node)})
    counts = (Counter(r // per_node for r in group) for group in grouping.groups)
    return frozenset(_Placement(size, len(count), min(count.values())) for count in counts)


@lru_cache(maxsize=1024)
def _crosses_nodes(grouping: Grouping, pairs: tuple[tuple[int, int], ...], per_node: int) -> bool:
    groups = grouping.groups
    return any(group[s] // per_node != group[d] // per_node for group in groups for s, d in pairs)
