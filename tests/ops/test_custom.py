import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import replicasim as rs
from replicasim import check, ops
from replicasim.errors import KernelError, ProgramError
from tests.harness import check_gradients, evaluate, gradients, store
from tests.ops.image_checks import refused_at_the_call, tensor

X = np.array([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@ops.custom_op(grad=lambda g, y, x, *, factor: g * factor, deterministic=True)
def scale(x, *, factor=2):
    """Multiply."""
    return x * factor


@ops.custom_op(
    shape_rule=lambda a, b: (a, b),
    grad=lambda gs, ys, a, b: (gs[0] * b + gs[1] * ys[1], gs[0] * a),
)
def product_and_exp(a, b):
    return a * b, np.exp(a)


def test_attributes_and_their_defaults_reach_the_kernel_and_the_gradient():
    doubled, tripled = evaluate(lambda t: [scale(t), scale(t, factor=3)], X)
    np.testing.assert_array_equal([doubled, tripled], [2 * X, 3 * X])
    check_gradients(lambda t: scale(scale(t, factor=3)), X)
    assert (scale.__name__, scale.__doc__) == ("scale", "Multiply.")


def test_attributes_are_read_at_the_call():
    def build(t):
        factor = np.ones(3)
        y = scale(t, factor=factor)
        factor[:] = 0
        return y

    np.testing.assert_array_equal(evaluate(build, X), X)


def test_several_results():
    np.testing.assert_array_equal(evaluate(product_and_exp, X, -X), [-X * X, np.exp(X)])
    check_gradients(lambda a, b: ops.add(*product_and_exp(a, b)), X, X + 1)
    check_gradients(lambda a, b: product_and_exp(a, b)[0], X, X + 1)


def test_an_elementwise_op_broadcasts_and_keeps_shards():
    hypot = ops.custom_op(np.hypot, elementwise=True)
    np.testing.assert_array_equal(evaluate(hypot, X[0], X), np.hypot(X[0], X))
    with rs.Ir().main_graph:
        assert hypot(tensor(), ops.init((2,), rs.float32, meta_shape=(2, 2))).meta_shape == (2, 2)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, rs.float8_143.as_numpy()])
def test_the_kernel_sees_contiguous_read_only_arrays_of_the_declared_dtype(dtype):
    seen = []

    @ops.custom_op
    def spy(x):
        seen.append((x.dtype, x.flags.c_contiguous, x.flags.writeable))
        return x

    evaluate(lambda t: spy(ops.transpose_(t)), np.zeros((2, 3), dtype))
    assert seen == [(dtype, True, False)]


def test_only_a_deterministic_op_may_be_dropped():
    calls = []

    def build(t):
        for n, deterministic in enumerate([False, True, False]):
            note = ops.custom_op(
                lambda x, n: calls.append(n),
                shape_rule=lambda x, n: (),
                deterministic=deterministic,
            )
            assert note(t, n=n) == ()
        return t

    evaluate(build, X)
    assert calls == [0, 2]


@pytest.mark.parametrize(("deterministic", "suspects"), [(True, []), (False, ["w"])])
def test_results_may_differ_between_replicas_unless_declared_deterministic(deterministic, suspects):
    ir = rs.Ir(2)
    with ir.main_graph:
        w = rs.variable(X, name="w")
        ops.add_(w, ops.custom_op(np.sin, deterministic=deterministic)(w))
    assert [finding.tensor for finding in check(ir)] == suspects


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x[0], r"float64 \(3,\) for result 0, which is declared as float64 \(2, 3\)"),
        (lambda x: x > 0, r"returned bool \(2, 3\)"),
        (lambda x: (x, x), "2 values, but the op has 1 result"),
        (lambda x: None, "0 values"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_fails_the_run(kernel, message):
    with pytest.raises(KernelError, match=f"mine failed on replica 0: .*{message}"):
        evaluate(ops.custom_op(kernel, name="mine"), X)


def refuse(x):
    raise ValueError("it needs a matrix.")


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: scale(2.0), TypeError, "must be a Tensor"),
        (lambda: scale(tensor(), factor=tensor()), TypeError, "tensors by position"),
        (lambda: scale(), ProgramError, "needs a shape_rule"),
        (lambda: ops.custom_op("name"), TypeError, "kernel must be a function"),
        (lambda: ops.custom_op(abs, shape_rule=refuse)(tensor(2)), ProgramError, r"\(2,\).*matrix"),
        (
            lambda: ops.custom_op(abs, shape_rule=lambda x: x.shape)(tensor(2)),
            ProgramError,
            "must return a TensorSpec",
        ),
        (
            lambda: ops.custom_op(np.add, shape_rule=lambda a, b: a, elementwise=True)(
                tensor(), tensor(2)
            ),
            ProgramError,
            "it is elementwise",
        ),
    ],
)
def test_mistakes_at_the_call(build, kind, message):
    refused_at_the_call(build, kind, message)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (None, "has no gradient"),
        (lambda g, y, x: (g, g), "2 values for 1 input"),
        (lambda g, y, x: g.T, r"float64 \(3, 2\) for input 0"),
        (lambda g, y, x: X, "ndarray for input 0"),
    ],
)
def test_mistakes_in_the_gradient(grad, message):
    op = ops.custom_op(abs, grad=grad)
    with pytest.raises(ProgramError, match=rf"test_custom.py:\d+: abs\(.*{message}"):
        gradients(lambda t: op(t), X, seed=X)


def test_a_failure_on_one_replica_leaves_the_session_usable():
    lock = threading.Lock()

    @ops.custom_op(shape_rule=lambda x: lock and x, grad=lambda g, y, x: lock and g)
    def root(x):
        if x < 0:
            raise ValueError("negative")
        return np.sqrt(x)

    ir = rs.Ir(2)
    with ir.main_graph:
        stream = rs.h2d_stream((), rs.float32)
        total = store(ops.collectives.replicated_all_reduce(root(ops.host_load(stream))))
    with rs.Session(ir) as session:
        with pytest.raises(KernelError, match="root failed on replica 1: ValueError: negative"):
            session.run({stream: np.array([4, -1], np.float32)})
        assert session.run({stream: np.array([4, 9], np.float32)})[total].tolist() == [5, 5]


SIBLING = """
from replicasim import ops

def helper(x):
    return x * 10

@ops.custom_op
def from_sibling(x):
    return helper(x)
"""
SCRIPT = """
import importlib.util, os, pathlib
import numpy as np
import replicasim as rs
from replicasim import ops
import sibling

# With the file gone, no rank can import it.
pathlib.Path(sibling.__file__).unlink()
HOST = os.getpid()

@ops.custom_op
def from_main(x):
    assert os.getpid() != HOST and importlib.util.find_spec("sibling") is None
    return sibling.helper(x)

def adder(n):
    return ops.custom_op(lambda x: x + n)

ir = rs.Ir(2)
with ir.main_graph:
    x, y = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
    ops.host_store(y, adder(3)(from_main(sibling.from_sibling(ops.host_load(x)))))
with rs.Session(ir) as session:
    print(session.run({x: np.array([1, 2], np.int32)})[y].tolist())
"""


def test_kernels_reach_ranks_that_lack_their_files(tmp_path):
    (tmp_path / "sibling.py").write_text(SIBLING)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python(tmp_path / "script.py") == "[103, 203]\n"


def test_the_example_learns_its_weights():
    example = Path(__file__).parents[2] / "examples" / "custom_op.py"
    assert python(example) == "learned: 1.00 -2.00 0.50 3.00\n"
