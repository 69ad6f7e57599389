"""PopART's switches for contiguating and merging."""

import importlib

import numpy as np
import pytest

import replicasim as rs
from replicasim._support import script_context
from replicasim.ops import collectives
from replicasim.session import _compile
from tests.harness import store

SWITCHES = [
    "mergeAllReduceCollectives",
    "mergeReduceScatterCollectives",
    "mergeAllGatherCollectives",
]
COLLECTIVES = {
    "all-reduce": collectives.replicated_all_reduce,
    "reduce-scatter": collectives.replicated_reduce_scatter,
    "all-gather": collectives.replicated_all_gather,
}


@pytest.fixture
def popart():
    rs.compat.install()
    return importlib.import_module("popart")


@pytest.fixture
def ir(popart):
    """Two collectives of each kind, none of them neighbours."""
    ir = rs.Ir(2)
    with ir.main_graph:
        for collective in [*COLLECTIVES.values()] * 2:
            store(collective(rs.variable(np.ones(4, np.float32))) * 2)
    return ir


@pytest.fixture
def options(ir):
    return ir._pb_ir.getSessionOptions()


def calls(ir, **own):
    """How many calls each kind of collective takes."""
    kinds = [s.op.traffic.kind for s in _compile(ir, own).program.run if s.grouping]
    return [kinds.count(kind) for kind in COLLECTIVES]


def test_reading_changes_nothing(ir, options):
    assert all(getattr(options.replicatedCollectivesSettings, name) for name in SWITCHES)
    assert options.accumulateOuterFragmentSettings.schedule.name == "Scheduler"
    assert (calls(ir), calls(ir, merge=False)) == ([1, 1, 1], [2, 2, 2])


@pytest.mark.parametrize("name", SWITCHES)
def test_each_kind_has_its_switch(ir, options, name):
    setattr(options.replicatedCollectivesSettings, name, False)
    assert calls(ir) == [2 if switch == name else 1 for switch in SWITCHES]
    setattr(options.replicatedCollectivesSettings, name, True)
    assert calls(ir, merge=False) == [1 if switch == name else 2 for switch in SWITCHES]


def test_the_switch_for_contiguating(ir, options):
    options.replicatedCollectivesSettings.prepareScheduleForMergingCollectives = False
    assert calls(ir) == [2, 2, 2]
    options.replicatedCollectivesSettings.prepareScheduleForMergingCollectives = True
    assert calls(ir, contiguate=False) == [1, 1, 1]


def test_a_serial_schedule(ir, options, popart):
    options.accumulateOuterFragmentSettings.schedule = popart.AccumulateOuterFragmentSchedule.Serial
    assert _compile(ir, None).program.options == rs.Options(schedule="serial")
    assert calls(ir) == [2, 2, 2]
    options.replicatedCollectivesSettings.prepareScheduleForMergingCollectives = True
    with pytest.raises(ValueError, match=r"prepareScheduleForMergingCollectives.*Serial"):
        rs.Session(ir)


def test_flags_win(ir, options):
    options.replicatedCollectivesSettings.mergeAllReduceCollectives = True
    with script_context.entered(overrides={"merge": False}):
        assert calls(ir) == [2, 2, 2]


def test_whole_groups_can_be_assigned(ir, options, popart):
    options.replicatedCollectivesSettings.mergeAllReduceCollectives = False
    options.replicatedCollectivesSettings = popart.ReplicatedCollectivesSettings(
        mergeAllGatherCollectives=False
    )
    assert calls(ir) == [1, 1, 2]
    serial = popart.AccumulateOuterFragmentSchedule.Serial
    options.accumulateOuterFragmentSettings = popart.AccumulateOuterFragmentSettings(serial, [0])
    assert calls(ir) == [2, 2, 2]


def test_other_nested_options_are_kept(options, popart):
    options.autodiffSettings.stitchStrategy = 1
    options.accumulateOuterFragmentSettings.excludedVirtualGraphs = [0]
    options.weightTensorLocationSettings.location.storage = popart.TensorStorage.OffChip
    assert options.autodiffSettings.stitchStrategy == 1
    assert options.weightTensorLocationSettings.location.storage is rs.TensorStorage.OffChip
    assert not hasattr(rs.Ir()._pb_ir.getSessionOptions().autodiffSettings, "stitchStrategy")


def test_mistakes_are_refused(options):
    with pytest.raises(AttributeError, match="mergeAllReduceCollectives"):
        options.replicatedCollectivesSettings.mergeAllReduce = False
    with pytest.raises(TypeError, match="True or False"):
        options.replicatedCollectivesSettings.mergeAllReduceCollectives = "false"
    with pytest.raises(TypeError, match="AccumulateOuterFragmentSchedule"):
        options.accumulateOuterFragmentSettings.schedule = "serial"
    with pytest.raises(TypeError, match="ReplicatedCollectivesSettings"):
        options.replicatedCollectivesSettings = {"mergeAllReduceCollectives": False}
