import numpy as np
import pytest

import replicasim as rs
from replicasim import addons


def test_streams_by_name_attribute_position_and_slice(ir):
    streams = addons.InputStreams(b=((2,), rs.int32), a=((), rs.float32))
    b, a = streams
    assert isinstance(b, rs.HostToDeviceStream) and (b.tensor_id, b.shape) == ("b", (2,))
    assert (streams.a, streams["a"], streams[-1], streams[:1]) == (a, a, a, [b])
    assert (list(streams.keys()), list(streams.values())) == (["b", "a"], [b, a])
    assert list(streams.items()) == list(streams.copy().items()) == [("b", b), ("a", a)]
    assert len(streams) == 2 and "a" in streams and a not in streams and "'a'" in repr(streams)
    assert dict(streams) == {"b": b, "a": a}
    with pytest.raises(AttributeError):
        _ = streams.c
    (out,) = addons.OutputStreams(out=((), rs.bool))
    assert isinstance(out, rs.DeviceToHostStream)
    assert addons.OutputStreams.from_streams(iter([out])).out is out


def test_loading_and_storing_in_one_step():
    ir = rs.Ir()
    with ir.main_graph:
        data, stream, x = addons.host_load([[1, 2]], rs.float16, "x")
        first, second = addons.host_store(x), addons.host_store(x)
    assert (data.dtype, stream.tensor_id, stream.shape, x.name) == ("f2", "x_stream", (1, 2), "x")
    with rs.Session(ir) as session:
        results = session.run({stream: data})
    assert results[first].tolist() == results[second].tolist() == [[1, 2]]


@pytest.mark.parametrize("group_size", [None, 2, 4])
def test_a_seed_lasts_from_run_to_run(group_size):
    ir, groups = rs.Ir(4), 4 // (group_size or 1)
    with ir.main_graph:
        grouping = group_size and ir.replica_grouping(group_size=group_size)
        variable, seed = addons.seed_variable(7, grouping)
        stream = addons.host_store(seed)
        seed += 1
    seeds = rs.create_seeds(7, replicas=groups)
    assert (variable.name, seed.spec) == ("random_seed", rs.TensorSpec((2,), rs.uint32))
    with rs.Session(ir) as session:
        session.run()
        assert (session.run()[stream] == seeds.reshape(-1, 2).repeat(4 // groups, 0) + 1).all()
        assert (session.get_tensor_data(variable) == seeds + 2).all()
        session.write_variable_data(variable, np.zeros_like(seeds))
        assert not session.run()[stream].any()
