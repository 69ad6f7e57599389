import pytest
from msgspec.structs import replace

from replicasim._cost.machine import load
from replicasim._cost.network import collective_seconds, transfer_seconds
from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Pattern

GB = 1e9
# Links of 100 and 10 GB/s that lose nothing, so that a time is bytes over a rate.
IDEAL = replace(
    load("a100-80gb"),
    intra_node_bytes_per_s=100 * GB,
    inter_node_bytes_per_s=10 * GB,
    intra_node_efficiency=1,
    inter_node_efficiency=1,
    switch_reduction_efficiency=1,
    collective_launch_seconds=0,
    network_start_seconds=0,
    intra_node_hop_seconds=0,
    inter_node_hop_seconds=0,
)


@pytest.mark.parametrize(
    ("pattern", "links", "grouping", "seconds"),
    [
        (Pattern.ALL_GATHER, "switch", (8,), 7 / 8 / 100),
        (Pattern.ALL_REDUCE, "switch", (8,), 2 * 7 / 8 / 100),
        (Pattern.ALL_REDUCE, "reducing switch", (8,), 1 / 100),
        (Pattern.ALL_GATHER, "mesh", (8,), 7 / 8 / 100),
        # A pair has one of the seven links.
        (Pattern.ALL_GATHER, "mesh", (8, 1, 2), 1 / 2 / (100 / 7)),
        # Whole nodes use all eight network cards, and a strided group only its own.
        (Pattern.REDUCE_SCATTER, "switch", (32,), 31 / 32 / 80),
        (Pattern.REDUCE_SCATTER, "switch", (32, 8), 3 / 4 / 10),
        (Pattern.ALL_TO_ALL, "switch", (32,), 3 / 4 / 10),
        # On two nodes a tree crosses the network once, so the links inside set the pace.
        (Pattern.ALL_REDUCE, "switch", (16,), 2 * 7 / 8 / 100),
        (Pattern.ALL_REDUCE, "switch", (8, 1, 1), 0),
    ],
)
def test_a_gigabyte_takes_the_time_of_its_slowest_link(pattern, links, grouping, seconds):
    machine = replace(IDEAL, node_links=links)
    found = collective_seconds(machine, pattern, GB, Grouping.strided(*grouping))
    assert found == pytest.approx(seconds)


def test_a_send_is_slow_only_if_its_own_pair_crosses_nodes():
    stages = Grouping.strided(16, 4)
    assert transfer_seconds(IDEAL, GB, stages, [(0, 1), (3, 2)]) == pytest.approx(1 / 100)
    assert transfer_seconds(IDEAL, GB, stages, [(1, 2)]) == pytest.approx(1 / 10)
    assert transfer_seconds(IDEAL, GB, stages, [(1, 1)]) == 0


def test_a_short_all_reduce_takes_a_tree_and_an_all_gather_goes_round_the_ring():
    machine, everyone = replace(IDEAL, inter_node_hop_seconds=1), Grouping.strided(8 * 64)
    assert collective_seconds(machine, Pattern.ALL_REDUCE, 0, everyone) == 2 * 6
    assert collective_seconds(machine, Pattern.ALL_GATHER, 0, everyone) == 63


@pytest.mark.parametrize("pattern", Pattern)
def test_more_bytes_never_take_less_time(pattern):
    for replicas in (2, 8, 12, 1024):
        grouping = Grouping.strided(replicas)
        times = [collective_seconds(load("h100"), pattern, 4**n, grouping) for n in range(18)]
        assert times == sorted(times) and times[0] > 0


@pytest.mark.parametrize(("members", "cards"), [(9, 1), (12, 4), (18, 2)])
def test_the_emptiest_node_has_the_fewest_network_cards(members, cards):
    for replicas in (members, 2 * members):
        grouping = Grouping.strided(replicas, 1, members)
        seconds = collective_seconds(IDEAL, Pattern.ALL_GATHER, GB, grouping)
        assert seconds == pytest.approx((1 - 1 / members) / (10 * cards))
