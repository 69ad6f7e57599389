import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import check_gradients, evaluate, gradients, store
from tests.ops.basic_cases import assert_refused, assert_same, built, normal, zeros


@pytest.mark.parametrize("init_type", ["zero", "undef"])
def test_init_clears_on_every_run(init_type):
    ir = rs.Ir()
    with ir.main_graph:
        t = ops.init((2,), rs.int32, "total", init_type)
        t += 1
        result = store(t)
    assert t.name == "total"
    with rs.Session(ir) as session:
        for _ in range(2):
            assert_same(session.run()[result], np.int32([1, 1]))


def test_identity_passes_a_gradient_and_detach_does_not():
    assert ops.rename is ops.identity
    assert built(lambda: ops.rename(zeros(), "new")).name == "new"
    check_gradients(ops.identity, normal(3))
    (found,) = gradients(lambda t: t + t.detach() + t.detach_(), normal(3), seed=np.ones(3))
    assert_same(found, np.ones(3))


def test_copies_move_between_ipus_and_tile_sets():
    def program(t):
        moved = t.copy_to_ipu(2)
        io = ops.io_tile_copy(moved)
        back = ops.io_tile_copy(io)
        places = [(x.ipu, x.tile_set) for x in (t, moved, io, back)]
        assert places == [(0, "compute"), (2, "compute"), (2, "io"), (2, "compute")]
        assert (moved.name, io.name) == (f"{t.name}_c2", f"{t.name}_c2_iotilecopy")
        with pytest.raises(ValueError, match="IPUs"):
            t + moved
        assert ops.ipu_copy(unplaced := rs.variable(1.0), 0, source=3).ipu == 0
        assert unplaced.ipu == 3
        return back

    assert_same(evaluate(program, normal(3)), normal(3))


@pytest.mark.parametrize(
    ("x", "style", "text"),
    [
        (np.int32(3), {}, " 3"),
        (np.int32([[1, 2], [3, 4]]), {}, "\n[[1 2]\n [3 4]]"),
        (np.int32([1, 2]), {"separator": ",", "open_bracket": "(", "close_bracket": ")"}, " (1,2)"),
        (np.arange(9), {"summarise_threshold": 8, "edge_items": 1}, " [0 ... 8]"),
        (np.float32([0.26]), {"digits": 1}, " [0.3]"),
        (np.float32([0.5]), {"float_format": "fixed", "digits": 3}, " [0.500]"),
        (np.float16([0.5]), {"float_format": "scientific", "digits": 1}, " [5.0e-01]"),
        (np.float32([0.5, 10]), {"float_format": "none"}, " [0.5 10.0]"),
        (np.uint8([0x40]).view(rs.float8_143.as_numpy()), {}, " [1.]"),
    ],
)
def test_print_tensor_writes_even_if_its_result_is_unused(capfd, x, style, text):
    evaluate(lambda t: (ops.print_tensor(t, "seen", **style), t)[1], x)
    assert capfd.readouterr() == ("", f"seen:{text}\n")


def test_print_tensor_can_print_only_the_gradient(capfd):
    def printed(t):
        return ops.print_tensor(ops.rename(t, "x"), print_self=False, print_gradient=True)

    assert_same(gradients(printed, np.ones(1), seed=np.array([2.0]))[0], np.array([2.0]))
    assert capfd.readouterr().err == "print_x_gradient: [2.]\n"


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: ops.init((1,), rs.int32, init_type="one"), ValueError, "init_type"),
        (
            lambda: ops.ipu_copy(rs.variable(1), 1),
            ValueError,
            "Could not infer the ipu.*Please specify `source`",
        ),
        (lambda: ops.print_tensor(zeros(), separator=", "), ValueError, "single character"),
        (lambda: ops.print_tensor(zeros(), float_format="hex"), KeyError, "float_format"),
        (lambda: ops.print_tensor(zeros(), digits=-1), ValueError, "negative"),
    ],
)
def test_errors(build, error, match):
    assert_refused(build, error, match)
