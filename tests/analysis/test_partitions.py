from replicasim._analysis.partitions import Partitions
from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Share


def test_one_object_stands_for_each_partition():
    family = Partitions(4)
    assert family.by("aabb") is family.by([7, 7, 2, 2]) is family.of(Grouping.strided(4, 1, 2))
    assert family.by("abcd") is family.nowhere


def test_a_meet_keeps_together_what_both_do():
    family = Partitions(6)
    halves, alternate = family.by("aaabbb"), family.by("ababab")
    assert (halves & alternate).sets == [[0, 2], [1], [3, 5], [4]]
    assert family.everywhere >= halves >= halves & alternate >= family.nowhere
    assert not halves >= alternate
    assert halves.first_split(family.by("aaabbc")) == [3, 4, 5]


def test_groups_pool_only_with_those_that_match_member_by_member():
    family = Partitions(6)
    pairs = family.by("aabbcc")
    assert family.by("xyxyyx").exchanged(pairs, [Share(range(2))] * 2).sets == [
        [0, 1, 2, 3],
        [4, 5],
    ]
    assert family.nowhere.exchanged(pairs, [Share(range(2))] * 2) is pairs
    assert family.by("abbacc").positions.sets == [[0, 1, 4], [2, 3, 5]]
