import json
import re

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim.ops import collectives, var_updates
from tests.harness import store
from tests.processes import EXAMPLES, cli

OPTIONS = rs.Options(target=rs.Target(tiles=10), verify=True)


def network(x, w, b, v):
    # `v` is only used transposed, and `w` both ways.
    return ops.tanh(ops.tanh(x @ w + b) @ v.T) @ w.T


class Training:
    """Adam in float64, with state that is `"whole"`, `"sharded"`, or sharded and `"remote"`."""

    def __init__(self, replicas, storage, *, stride=1, shard_over=None, width=(23, 37)):
        self.ir, self.storage, self.shard_over = rs.Ir(replicas), storage, shard_over
        self.group = self.ir.replica_grouping(stride)
        self.holders = self.ir.replica_grouping(stride, shard_over)
        self.write_backs = []
        rng, groups = np.random.default_rng(0), (stride,) * (stride > 1)
        shapes = [width, width[1:], width[1:] * 2]
        self.initial = [rng.normal(size=groups + shape) / 5 for shape in shapes]
        self.batches = rng.normal(size=(4, replicas, 5, width[0]))
        with self.ir.main_graph:
            self.stream = rs.h2d_stream((5, width[0]), rs.float64)
            self.variables, kept = zip(*map(self.state, self.initial), strict=True)
            weights = [self.whole(t) for t in kept]
            x = ops.host_load(self.stream)
            forward = self.ir.create_graph(network, x, *weights)
            backward = rs.transforms.autodiff(forward, grads_required=forward.inputs[1:])
            call = ops.call_with_info(forward, x, *weights)
            error = call.outputs[0] - x
            gradients = ops.call(backward.graph, error, inputs_dict=backward.inputs_dict(call))
            for data, t, gradient in zip(self.initial, kept, gradients, strict=True):
                self.update(t, self.mean(gradient), np.zeros_like(data))
            for buffer, t in self.write_backs:
                ops.remote_store(buffer, 0, t)

    def state(self, data):
        how = {"dtype": rs.float64, "replica_grouping": self.group}
        if self.storage == "whole":
            return (rs.variable(data, **how),) * 2
        if self.storage == "sharded":
            return rs.replica_sharded_variable(data, shard_over=self.shard_over, **how)
        buffer = rs.replica_sharded_buffer(data.shape, shard_over=self.shard_over, **how)
        variable = rs.remote_replica_sharded_variable(data, buffer, **how)
        self.write_backs.append((buffer, shard := ops.remote_load(buffer, 0)))
        return variable, shard

    def whole(self, t):
        return collectives.replicated_all_gather(t, group=self.holders) if t.meta_shape else t

    def mean(self, gradient):
        if self.storage != "whole" and not self.shard_over:
            return collectives.replicated_reduce_scatter(gradient, "mean", self.group, True)
        mean = collectives.replicated_all_reduce(gradient, "mean", self.group)
        return collectives.replica_sharded_slice(mean, self.holders) if self.shard_over else mean

    def update(self, t, gradient, zeros):
        first = var_updates.accumulate_moving_average_(self.state(zeros)[1], gradient, 0.9)
        second = var_updates.accumulate_moving_average_square_(self.state(zeros)[1], gradient, 0.99)
        step = rs.variable(0.0)
        change = var_updates.adam_updater(first, second, time_step=step, beta1=0.9, beta2=0.99)
        ops.scaled_add_(t, change, b=-0.01)

    def trained(self, options=OPTIONS):
        with rs.Session(self.ir, options=options) as session:
            for batch in self.batches:
                session.run({self.stream: batch}, downcast_inputs=False)
        weights = [session.get_tensor_data(variable) for variable in self.variables]
        assert all(
            np.abs(w - w0).mean() > 0.005 for w, w0 in zip(weights, self.initial, strict=True)
        )
        return weights


@pytest.mark.parametrize(
    ("replicas", "storage", "stride", "shard_over"),
    [
        (8, "sharded", 1, None),
        (8, "sharded", 2, 2),
        (2, "sharded", 1, None),
        (3, "sharded", 1, None),
        (4, "sharded", 1, None),
        (4, "sharded", 1, 2),
        (4, "sharded", 2, None),
        (3, "remote", 1, None),
        (4, "remote", 1, 2),
        (4, "remote", 2, None),
    ],
)
def test_sharded_adam_ends_at_unsharded_adams_weights(replicas, storage, stride, shard_over):
    expected = Training(replicas, "whole", stride=stride).trained()
    found = Training(replicas, storage, stride=stride, shard_over=shard_over).trained()
    for weight, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(weight, whole, rtol=0, atol=1e-10)


def test_weights_and_their_gradients_do_differ_in_layout():
    training = Training(2, "sharded")
    scattered = [
        node.inputs[0]
        for node in training.ir.main_graph._nodes
        if node.op.name == "replicated_reduce_scatter"
    ]
    for index in (0, 2):
        weight, gradient = (
            rs.tile_mapping(t, OPTIONS.target)
            for t in (training.variables[index], scattered[index])
        )
        assert weight._cover != gradient._cover


def test_results_do_not_depend_on_the_target():
    results = [
        Training(3, "sharded").trained(rs.Options(target=rs.Target(tiles), reproducible=True))
        for tiles in (1, 7, 1472)
    ]
    assert len({b"".join(weight.tobytes() for weight in result) for result in results}) == 1


def test_eight_replicas_each_keep_an_eighth():
    whole, sharded = (
        compile_ir(Training(8, storage, width=(200, 300)).ir, rs.Options()).program.memory
        for storage in ("whole", "sharded")
    )
    assert sharded.persistent_bytes / whole.persistent_bytes == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64])
@pytest.mark.parametrize("shape", [(), (0,), (2,), (31, 17), (301, 299)])
def test_values_read_back_bit_for_bit_and_carry_over(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    original = data = np.frombuffer(np.random.default_rng(1).bytes(size), dtype).reshape(shape)
    for replicas in (4, 3):
        ir = rs.Ir(replicas)
        with ir.main_graph:
            variable, shard = rs.replica_sharded_variable(np.zeros_like(data), downcast=False)
            copy, copy_shard = rs.replica_sharded_variable(np.zeros_like(data), downcast=False)
            var_updates.copy_var_update_(copy_shard, shard)
            gathered = store(collectives.replicated_all_gather(shard))
        with rs.Session(ir) as session:
            session.write_variable_data(variable, data)
            assert session.run()[gathered].tobytes() == original.tobytes() * replicas
        data = session.get_tensor_data(copy)
        assert (data.shape, data.tobytes()) == (shape, original.tobytes())


def test_each_replicas_row_comes_from_its_own_set_of_shards():
    ir, data = rs.Ir(4), np.arange(70, dtype=np.float32).reshape(7, 10)
    with ir.main_graph:
        variable, shard = rs.replica_sharded_variable(
            data, shard_over=2, retrieval_mode="all_replicas"
        )
        shard += rs.variable([100.0, 200.0], replica_grouping=ir.replica_grouping(group_size=2))
    with rs.Session(ir) as session:
        session.run()
    expected = [data + offset for offset in (100, 100, 200, 200)]
    np.testing.assert_array_equal(session.get_tensor_data(variable), expected)


def test_a_grouping_without_a_stride_shards_within_its_strided_part():
    ir, data = rs.Ir(8), np.arange(2 * 99, dtype=np.float32).reshape(2, 9, 11)
    grouping = ir.replica_grouping(2, 2).transpose()
    with ir.main_graph:
        variable, shard = rs.replica_sharded_variable(data, replica_grouping=grouping)
        gathered = store(collectives.replicated_all_gather(shard, group=grouping.const_rg))
        shard += 1
    assert shard.shape == (50,)
    with rs.Session(ir) as session:
        np.testing.assert_array_equal(session.run()[gathered], data[grouping.assignment])
    np.testing.assert_array_equal(session.get_tensor_data(variable), data + 1)


def test_the_example_makes_two_calls_a_step():
    result = cli("schedule", "-n", 4096, "--collectives", "--json", EXAMPLES / "digits_sharded.py")
    steps = json.loads(result.stdout)["steps"]
    assert [(step["op"], step["mpi_calls"]) for step in steps] == [
        ("MultiReplicatedAllGather", 1),
        ("MultiReplicatedReduceScatter", 1),
    ]
    assert [member["reordered"] for step in steps for member in step["members"]] == [True] * 12


def test_the_example_learns():
    result = cli("run", EXAMPLES / "digits_sharded.py", "--epochs", 8, ranks=3)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Accuracy .*: ([\d.]+)%", result.stdout)[1]) > 94
