"""A collective that says only what the manual asks for is merged and checked rightly."""

import pytest

import replicasim as rs
from replicasim._ir.grouping import grouping_of
from replicasim._ir.node import apply
from replicasim._ir.traffic import Pattern, Share
from replicasim.ops.collectives._reduce import Reducing
from replicasim.ops.collectives._reduction import Reduction
from tests.harness import store
from tests.passes.programs import compiled, exchanges, load, weight


class SumOn(Reducing):
    """Only compiled, never run."""

    root: int
    pattern = Pattern.TREE

    def exchange(self, lowering, received, sent, members):
        self.message("Reduce", self.pattern, self.encode(lowering, sent)).send(
            lowering, received, sent
        )

    def made_from(self, position):
        return Share(range(self.grouping.size) if position == self.root else ())


# Set afterwards, so that the other tests see no new kind.
SumOn.kind = "broadcast"


def sum_on(root, t):
    return apply(SumOn(grouping_of(None), Reduction.ADD, root), t=t)


def test_only_those_with_equal_attributes_merge():
    def build():
        for name, root in ("a", 0), ("b", 1), ("c", 0):
            store(sum_on(root, load(name)))

    assert sorted(exchanges(compiled(build))) == [["a", "c"], ["b"]]


@pytest.mark.parametrize("root", range(3))
def test_a_reduction_that_leaves_members_different_is_not_called_redundant(root):
    ir = rs.Ir(3)
    with ir.main_graph:
        store(sum_on(root, weight()))
    assert not rs.compile(ir).findings()
