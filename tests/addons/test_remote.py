"""Remote buffers, replicated tensor sharding, and restricted groupings."""

from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim._support import script_context
from replicasim.addons import NamedTensors, NamedVariableFactories, VariableFactory, remote, rts
from replicasim.addons import named_replica_grouping as groupings
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from tests.addons.modules import close
from tests.harness import evaluate

WHOLE = rs.TensorSpec((2, 4), rs.float32)
DATA = np.random.default_rng(0).normal(size=(4, 2, 4)).astype(np.float32)


def shapes(buffer):
    return buffer.tensor_shape, buffer.meta_shape


def test_buffers_are_sharded_by_default(ir):
    make, pairs = addons.create_remote_buffer, ir.replica_grouping(2)
    assert shapes(make(WHOLE)) == shapes(make(rs.variable(DATA[0]))) == ((2,), (2, 4))
    assert shapes(make(WHOLE, 1, pairs)) == shapes(make(WHOLE, shard_over=2)) == ((4,), (2, 4))
    assert shapes(make(WHOLE, shard_over=1)) == ((2, 4), ()) and make(WHOLE, 5).entries == 5
    assert shapes(make(rs.TensorSpec((2, 4), rs.float32, (2, 4)))) == ((2, 4), (2, 4))
    with pytest.raises(ValueError, match="do not divide"):
        make(rs.TensorSpec((6,), rs.float32))


def test_buffers_for_factories_and_tensors(ir):
    factory = partial(VariableFactory, partial(np.zeros, 8))
    factories = NamedVariableFactories(
        a=factory(), b=factory(replica_grouping=ir.replica_grouping(2)), c=factory(shard_over=2)
    )

    def sizes(*how):
        buffers = addons.named_variable_buffers(factories, 3, *how)
        assert isinstance(buffers, remote.NamedRemoteBuffers) and buffers.a.entries == 3
        return [buffer.tensor_shape[0] for buffer in buffers.values()]

    assert [sizes(), sizes(False), sizes(2), sizes({"b": 1})] == [
        *([2, 4, 4], [8, 8, 4], [4, 4, 4], [2, 8, 4])
    ]
    for bad in 0, 4, "all", None:
        with pytest.raises(ValueError):
            sizes(bad)
    buffers = addons.named_buffers(factories.init_zero(), 2)
    assert [*map(shapes, buffers.values())] == [((8,), ()), ((8,), ()), ((4,), (8,))]
    assert (buffers.c.entries, buffers.c.tensor_dtype) == (2, rs.float64)


@pytest.mark.parametrize("use_io_tiles", [False, True])
def test_storing_and_loading(use_io_tiles):
    def build(x):
        tensors = NamedTensors.from_dict({"z": x, "a.2": x + 1, "a.10": x + 2})
        buffers = addons.named_buffers(tensors)
        store = addons.store_remote_graph(buffers, 3, use_io_tiles)
        load, paths = addons.load_remote_graph(buffers, 2, use_io_tiles)
        assert (paths, buffers.z.entries) == (["a.10", "a.2", "z"], 3)
        assert [t.spec for t in load.graph.inputs] == [rs.TensorSpec((), rs.int32)]
        store.bind(tensors).call(2)
        remote.store_remote(buffers, NamedTensors(z=-x, other=x), 1, use_io_tiles)
        loaded = *load.call(2), remote.load_remote(buffers, 1, use_io_tiles).z
        assert {t.tile_set for t in loaded} == {"io" if use_io_tiles else "compute"}
        return loaded

    close(evaluate(build, DATA), [DATA + 2, DATA + 1, DATA, -DATA])


def test_the_spec_of_a_shard(ir):
    t, shard = rs.variable(DATA[0]), rs.replica_sharded_variable(DATA[0])[1]
    everyone, odd = ir.replica_grouping(), rs.variable(np.zeros(6))
    assert rts.replica_sharded_spec(t, everyone) == rs.TensorSpec((2,), rs.float32, (2, 4))
    for same, group in (shard, everyone), (odd, everyone), (t, ir.replica_grouping(group_size=1)):
        assert rts.replica_sharded_spec(same, group) == same.spec


@pytest.mark.parametrize("use_io_tiles", [False, True])
def test_reducing_to_shards_and_gathering_them(use_io_tiles):
    def build(x):
        ir = rs.gir()
        tensors = NamedTensors(whole=x[0, :3], scattered=x + 0, sliced=x + 1)
        groups = NamedReplicaGrouping(sliced=ir.replica_grouping(2), extra=ir.replica_grouping())
        reduce, paths = rts.reduce_replica_sharded_graph(tensors, "mean", use_io_tiles, groups)
        assert paths == reduce.args.keys_flat() == ["scattered", "sliced", "whole"]
        labels = [node.op.label for node in reduce.graph._nodes if "tile" not in node.op.label]
        assert [label.split("_", 1)[1] for label in labels] == [
            *("reduce_scatter", "all_reduce", "sharded_slice", "all_reduce")
        ]
        shards = NamedTensors.pack(paths, reduce.bind(tensors).call())
        assert [t.shape for t in shards.values()] == [(2,), (4,), (3,)]
        assert {t.tile_set for t in shards.values()} == {"io" if use_io_tiles else "compute"}

        with pytest.raises(KeyError):
            rts.all_gather_replica_sharded_graph(shards, replica_groups=groups)
        groups.update(NamedReplicaGrouping.build_groups(["scattered", "whole"], groups.extra))
        gather, _ = rts.all_gather_replica_sharded_graph(shards, use_io_tiles, groups)
        wholes = gather.bind(shards).call()
        assert {t.tile_set for t in wholes} == {"compute"}
        summed = rts.reduce_replica_sharded_tensor(x, replica_group=groups.sliced)
        return *wholes, rts.gather_replica_sharded_tensor(summed, replica_group=groups.sliced)

    mean = np.broadcast_to(DATA.mean(0), DATA.shape)
    expected = mean, mean + 1, mean[:, 0, :3], np.tile(DATA[:2] + DATA[2:], (2, 1, 1))
    for found, wanted in zip(evaluate(build, DATA, replicas=4), expected, strict=True):
        close(found, wanted)


def test_a_gather_uses_the_strided_part_of_a_grouping():
    with (ir := rs.Ir(8)).main_graph:
        uneven = ir.replica_grouping_from_assignments([0, 0, 1, 1, 1, 1, 0, 0])
        shards = NamedTensors(w=ops.init((4,), rs.float32, meta_shape=(8,)))
        graph, _ = rts.all_gather_replica_sharded_graph(
            shards, False, NamedReplicaGrouping(w=uneven)
        )
    assert graph.graph._nodes[0].op.grouping == uneven.const_rg._grouping


def test_groupings_within_a_link_domain(monkeypatch):
    monkeypatch.delenv("POPLAR_TARGET_OPTIONS", raising=False)
    with rs.Ir(4).main_graph:
        assert groupings.get_ild_size_from_popdist() == 4
    with (ir := rs.Ir(256)).main_graph:
        group = ir.replica_grouping
        assert groupings.get_ild_replica_grouping() == group(1, 64)
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"ipuLinkDomainSize": "16"}')
        assert groupings.get_ild_replica_grouping(group(4)) == group(4, 4)
        assert groupings.get_ild_replica_grouping(group(2, 8)) == group(2, 8)
        assert groupings.is_cross_ild(group(4, 8)) and not groupings.is_cross_ild(group(2, 8))
        with pytest.raises(ValueError):
            groupings.get_ild_replica_grouping(group(32))
        assert [groupings.fill_none_group(g, 1) for g in (None, group())] == [1, group()]


def test_groupings_within_an_instance(ir):
    assert groupings.get_instance_replica_grouping() == ir.replica_grouping()
    assert not groupings.is_cross_instance(ir.replica_grouping())
    with script_context.entered(instance=script_context.Launched(0, 4)):
        everyone = rs.Ir("popdist").replica_grouping()
    assert groupings.is_cross_instance(everyone)
    assert groupings.get_instance_replica_grouping(everyone).group_size == 1
