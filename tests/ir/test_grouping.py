import itertools

import pytest

import replicasim as rs


def every_assignment(replicas):
    for labels in itertools.product(range(replicas), repeat=replicas):
        order = list(dict.fromkeys(labels))
        if order == list(range(len(order))) and len({labels.count(n) for n in order}) == 1:
            yield list(labels)


def every_strided(ir):
    n = ir.replication_factor
    pairs = itertools.product(range(1, n + 1), repeat=2)
    return [ir.replica_grouping(stride, size) for stride, size in pairs if n % (stride * size) == 0]


@pytest.mark.parametrize(
    "arguments, assignment, stride",
    [
        ({}, [0] * 8, 1),
        ({"group_size": 4}, [0, 0, 0, 0, 1, 1, 1, 1], 1),
        ({"stride": 2}, [0, 1] * 4, 2),
        ({"stride": 2, "group_size": 2}, [0, 1, 0, 1, 2, 3, 2, 3], 2),
        ({"stride": 4, "group_size": 1}, list(range(8)), 1),
    ],
)
def test_strided_groupings(arguments, assignment, stride):
    grouping = rs.Ir(8).replica_grouping(**arguments)
    assert (grouping.assignment, grouping.stride, grouping.is_const) == (assignment, stride, True)
    assert (grouping.group_size, grouping.num_groups) == (assignment.count(0), max(assignment) + 1)
    assert grouping.const_rg == grouping
    assert grouping.to_device_map is grouping.to_host_map is None


def test_a_grouping_without_a_stride():
    grouping = rs.Ir(8).replica_grouping(2, 2).transpose()
    assert (grouping.assignment, grouping.is_const) == ([0, 0, 1, 1, 0, 0, 1, 1], False)
    assert grouping.const_rg.assignment == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (grouping.to_device_map, grouping.to_host_map) == ([0, 1, 0, 1], [0, 1])
    assert repr(grouping) == "ReplicaGrouping(assignment=[0, 0, 1, 1, 0, 0, 1, 1])"
    with pytest.raises(NotImplementedError, match="No one stride"):
        _ = grouping.stride


@pytest.mark.parametrize("replicas", [1, 2, 4, 6])
def test_every_assignment(replicas):
    ir = rs.Ir(replicas)
    strided = every_strided(ir)
    for assignment in every_assignment(replicas):
        grouping = ir.replica_grouping_from_assignments(assignment)
        assert grouping.assignment == assignment
        assert grouping.is_const == any(other.assignment == assignment for other in strided)
        assert grouping.is_const == (grouping in strided)
        positions = [assignment[:replica].count(group) for replica, group in enumerate(assignment)]
        assert grouping.transpose().assignment == positions
        if not grouping.is_const:
            inner = grouping.const_rg.assignment
            assert [grouping.to_device_map[group] for group in inner] == assignment
            hosts = [grouping.to_device_map[group] for group in grouping.to_host_map]
            assert hosts == list(range(grouping.num_groups))


def test_equality_needs_the_same_ir():
    ir = rs.Ir(8)
    grouping = ir.replica_grouping(2)
    assert len({grouping, ir.replica_grouping_from_assignments([0, 1] * 4)}) == 1
    assert grouping not in (rs.Ir(8).replica_grouping(2), ir.replica_grouping(), None)
    assert repr(grouping) == "ReplicaGrouping(num_replicas=8, stride=2, group_size=4, num_groups=2)"


@pytest.mark.parametrize(
    "stride, size, message",
    [
        (0, None, "at least 1, not 0"),
        (1, 0, "at least 1, not 0"),
        (3, None, "stride of 3 does not divide the 8"),
        (1, 3, "3, which does not divide the 8"),
        (4, 4, "16, which does not divide the 8"),
    ],
)
def test_bad_strides_and_sizes(stride, size, message):
    with pytest.raises(ValueError, match=message):
        rs.Ir(8).replica_grouping(stride, size)


@pytest.mark.parametrize(
    "assignment, message",
    [
        ([0, 1], "2 entries for 4"),
        ([1, 1, 0, 0], "first appearance"),
        ([0, 0, 2, 2], "first appearance"),
        ([0, 0, 0, 1], "equal in size"),
    ],
)
def test_bad_assignments(assignment, message):
    with pytest.raises(ValueError, match=message):
        rs.Ir(4).replica_grouping_from_assignments(assignment)


def test_only_an_ir_makes_one():
    with pytest.raises(RuntimeError, match="replica_grouping"):
        rs.ReplicaGrouping()
