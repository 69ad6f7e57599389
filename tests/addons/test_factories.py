import itertools
from functools import partial

import numpy as np
import pytest
from scipy.stats import truncnorm

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import NamedVariableFactories, VariableFactory
from replicasim.addons._initial_values import _foreseen
from tests.addons.modules import names
from tests.harness import evaluate


def counting(shape=(4,)):
    """A function whose values are filled with 0, 1, 2 and so on."""
    numbers = itertools.count()
    return lambda: np.full(shape, next(numbers), np.float32)


def value(variable):
    return variable._data.tolist()


@pytest.mark.parametrize("data", [1, None, "ab", [1.0], [], lambda: "x"])
def test_other_data_is_refused(ir, data):
    with pytest.raises(ValueError, match="data_iter"):
        VariableFactory(data)


def test_a_failing_trial_is_a_value_error_even_without_a_graph():
    with pytest.raises(ValueError, match="no arguments"):
        VariableFactory(lambda shape: np.zeros(shape))


def test_the_trial_is_dropped_the_first_value_kept_and_the_rest_drawn_late(ir):
    draw = counting(())
    factory = VariableFactory(draw)
    assert draw() == 2
    assert [value(factory.create_tensor()) for _ in range(2)] == [1, 3]


def test_an_iterable_has_no_trial_and_may_run_out_or_change_shape(ir):
    factory = VariableFactory([np.int32(5), np.int32(6), np.zeros(2)])
    assert [factory.next_data().item() for _ in range(2)] == [5, 6]
    for fault in "shape", "run out":
        with pytest.raises(ValueError, match=fault):
            factory.next_data()


def test_torch_tensors_are_values(ir):
    torch = pytest.importorskip("torch")
    assert value(VariableFactory([torch.ones(2, requires_grad=True)]).create_tensor()) == [1, 1]


def test_attributes_and_inputs(ir):
    plain = VariableFactory(partial(np.zeros, (2, 4), np.float16), name="w")
    assert (plain.name, plain.by_ref, plain.dtype) == ("w", False, rs.float16)
    assert (plain.shape, plain.meta_shape, plain.replica_sharded) == ((2, 4), None, False)
    assert plain.replica_grouping == ir.replica_grouping()
    sharded = VariableFactory(counting((2, 4)), rs.int32, "s", True, shard_over=np.int64(2))
    assert (sharded.shape, sharded.meta_shape, sharded.replica_sharded) == ((4,), (2, 4), True)
    with ir.create_empty_graph() as graph:
        w, s = plain.create_input(), sharded.create_input("p")
    assert (names(graph.inputs), graph._by_ref_inputs) == (["w", "p.s"], {s})
    assert (w.shape, s.spec) == ((2, 4), rs.TensorSpec((4,), rs.int32, (2, 4)))
    assert sharded.create_tensor().spec == rs.TensorSpec((2, 4), rs.int32)
    with pytest.raises(AssertionError):
        VariableFactory(counting(), replica_grouping=ir.replica_grouping(2), shard_over=4)


def test_each_group_draws_its_own_value():
    def build():
        factory = VariableFactory(counting((1,)), replica_grouping=rs.gir().replica_grouping(2))
        assert factory.next_data(empty=True).tolist() == [[0], [0]]
        return factory.create_tensor(empty=True), factory.create_tensor()

    empty, drawn = evaluate(build, replicas=4)
    assert (empty.ravel().tolist(), drawn.ravel().tolist()) == ([0] * 4, [1, 2, 1, 2])


def test_the_two_functions_make_a_factory_and_its_input(ir):
    with ir.create_empty_graph() as graph:
        t, factory = addons.add_variable_input("w", counting(), rs.float16, by_ref=True)
        shard, _ = addons.add_replica_sharded_variable_input("s", counting((8,)))
        half, _ = addons.add_replica_sharded_variable_input("h", counting((8,)), shard_over=2)
    assert graph.inputs == (t, shard, half) and (t.dtype, factory.by_ref) == (rs.float16, True)
    assert (shard.shape, shard.meta_shape, half.shape) == ((2,), (8,), (4,))


def test_init_goes_in_sorted_order_and_makes_new_variables(ir):
    factory = VariableFactory(counting(()))
    tree = NamedVariableFactories.from_dict({"b": factory, "a.2": factory, "a.10": factory})
    first, second = tree.init(), tree.init("p")
    assert first.keys_flat() == names(first.values_flat()) == ["a.10", "a.2", "b"]
    assert names(second.values_flat()) == ["p.a.10", "p.a.2", "p.b"]
    assert [*map(value, first.values_flat() + second.values_flat())] == [1, 2, 3, 4, 5, 6]
    assert tree.replica_groupings.a[2] == ir.replica_grouping()


def test_remote_variables_are_sharded_if_their_buffers_are():
    def build():
        tree = NamedVariableFactories(a=VariableFactory(counting()), b=VariableFactory(counting()))
        buffers = addons.named_variable_buffers(tree, 2, {"a": 1})
        buffers.insert("extra", rs.remote_buffer((), rs.int32))
        tree.init_remote(buffers)
        variables = tree.init_remote(buffers, 1, "second")
        assert names(variables.tensors) == ["second.a", "second.b"]
        with pytest.raises(KeyError):
            tree.init_remote(buffers.filter_keys(["a"]))
        shard = ops.remote_load(buffers.b, 0)
        assert shard.shape == (1,)
        return ops.remote_load(buffers.a, 1), ops.collectives.replicated_all_gather(shard)

    whole, gathered = evaluate(build, replicas=4)
    assert (whole == 2).all() and (gathered == 1).all()


def test_init_zero_starts_afresh_in_any_graph():
    def build():
        tree = NamedVariableFactories(a=VariableFactory(counting()))

        def body(total):
            fresh, other = tree.init_zero(), tree.init_undef()
            assert (fresh.a.name, other.a.spec) == ("a", fresh.a.spec)
            return total + ops.add_(fresh.a, rs.constant(1.0))

        return ops.repeat(rs.gir().create_graph(body, t := rs.constant(np.zeros(4))), 3, t)

    assert evaluate(build)[0].tolist() == [3] * 4


def test_a_memory_map_is_a_raw_file_that_later_programs_use_as_it_is(tmp_path):
    def program(draw, **how):
        ir = rs.Ir()
        with ir.main_graph:
            w = NamedVariableFactories(w=VariableFactory(draw)).init("m", **how).w
            w += 10
        return ir, w

    folder = tmp_path / "new"
    ir, w = program(counting(), memmap_dir=folder)
    assert isinstance(w._memmap_arr, np.memmap)
    with rs.Session(ir) as session:
        session.run()
    assert [path.name for path in folder.iterdir()] == ["m.w.npy"]
    assert np.fromfile(folder / "m.w.npy", np.float32).tolist() == [11] * 4

    _, w = program(draw := counting(), memmap_dir=str(folder), read_only_if_exists=True)
    assert (value(w), w._memmap_arr.flags.writeable, draw()[0]) == ([11] * 4, False, 2)
    _, w = program(counting(()), memmap_dir=tmp_path, empty=True, read_only_if_exists=True)
    assert (value(w), w._memmap_arr.flags.writeable) == (0, True)
    with pytest.raises(ValueError, match="holds 16 bytes"):
        program(counting((5,)), memmap_dir=folder)


@pytest.mark.mpi
def test_instance_0_fills_the_file_while_the_others_wait(ir, tmp_path):
    from mpi4py import MPI

    folder, draw = MPI.COMM_WORLD.bcast(tmp_path), counting()
    factory = VariableFactory(draw)
    for name, first in ("a", 1), ("b", 2):
        variable = factory.create_tensor(name, memmap_dir=folder, read_only_if_exists=True)
        assert value(variable) == [first] * 4 and variable._memmap_arr.flags.writeable
    assert draw()[0] == (2 if MPI.COMM_WORLD.rank else 3)


@pytest.mark.parametrize(
    "function",
    [
        partial(np.zeros, 3),
        partial(np.ones, shape=(2, 3), dtype="float16"),
        partial(np.empty, (), np.int32),
        partial(np.full, (2,), np.float32(7)),
        partial(np.random.normal, 0, 0.02, (3, 2)),
        partial(np.random.randn, 2, 5),
        partial(np.random.default_rng(0).uniform, size=4),
        partial(np.random.default_rng(0).standard_normal, (4, 1), np.float32),
        partial(truncnorm.rvs, -2, 2, loc=0, scale=0.02, size=(2, 3)),
    ],
)
def test_the_usual_initialisers_tell_their_result_without_a_call(function):
    result = function()
    assert _foreseen(function, None) == rs.TensorSpec(result.shape, rs.dtype.as_dtype(result))


def test_inspecting_draws_nothing_and_writes_no_file(ir, tmp_path):
    ir._keeps_weights = False
    rng, opaque = np.random.default_rng(0), counting()
    tree = NamedVariableFactories(
        huge=VariableFactory(partial(rng.normal, size=(2**20, 2**20)), rs.float16),
        stated=VariableFactory(lambda: 1 / 0, shape=(3,)),
        opaque=VariableFactory(opaque),
    )
    addons.host_store(tree.init(memmap_dir=tmp_path).stated)
    tree.init_remote(addons.named_variable_buffers(tree, shard_over_dict=False))
    rs.compile(ir)
    assert rng.random() == np.random.default_rng(0).random() and not list(tmp_path.iterdir())
    # Only a call could tell this one's shape.
    assert opaque()[0] == 1
