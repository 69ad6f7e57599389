"""The ops that follow NumPy and PyTorch, against both and against finite differences."""

from functools import partial

import numpy as np
import pytest
from scipy import special

import replicasim as rs
from replicasim import ops
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.nn_checks import (
    assert_gradients_survive,
    assert_matches,
    assert_refused,
    assert_rounds_once,
    normal,
    zeros,
)

X = normal(2, 3, 4)
WIDTHS = [(0, 0), (4, 1), (0, 2)]


def rotated(x, cos, sin, interleaved=False):
    n, out = cos.shape[-1], x * 1
    a, b = np.s_[: 2 * n : 2, 1 : 2 * n : 2] if interleaved else np.s_[:n, n : 2 * n]
    out[..., a] = x[..., a] * cos - x[..., b] * sin
    out[..., b] = x[..., b] * cos + x[..., a] * sin
    return out


def indexed(key):
    return (lambda x: x[key], lambda x: x[key], lambda torch, x: x[key], [X])


def padded(mode, **values):
    options = {"pad_width": WIDTHS, "mode": mode, **values}
    return partial(ops.pad, **options), partial(np.pad, **options), None, [X]


# Ours, NumPy's, PyTorch's, and the inputs.
CASES = {
    "rsqrt": (ops.rsqrt, lambda x: x**-0.5, lambda torch, x: x.rsqrt(), [abs(X) + 0.1]),
    "sigmoid": (ops.sigmoid, special.expit, lambda torch, x: x.sigmoid(), [X]),
    "erf": (ops.erf, special.erf, lambda torch, x: x.erf(), [X]),
    "minimum": (ops.minimum, np.minimum, lambda torch, a, b: a.minimum(b), [normal(3, 1), X]),
    "minimum of ties": (ops.minimum, np.minimum, lambda torch, a, b: a.minimum(b), [X, X]),
    "stack": (
        lambda *ts: ops.stack(ts, -2),
        lambda *xs: np.stack(xs, -2),
        lambda torch, *xs: torch.stack(xs, -2),
        [X, -X],
    ),
    "stack of scalars": (lambda *ts: ops.stack(ts), lambda *xs: np.stack(xs), None, [*normal(2)]),
    "broadcast_to": (
        partial(ops.broadcast_to, shape=[2, 3, 4]),
        partial(np.broadcast_to, shape=[2, 3, 4]),
        lambda torch, x: x.broadcast_to(2, 3, 4),
        [normal(3, 1)],
    ),
    "pad": (
        partial(ops.pad, pad_width=1),
        partial(np.pad, pad_width=1),
        lambda torch, x: torch.nn.functional.pad(x, [1] * 6),
        [X],
    ),
    "pad with values": padded("constant", constant_values=(-1.5, 2)),
    **{f"pad by {mode}": padded(mode) for mode in ("edge", "reflect", "symmetric", "wrap")},
    "x[:, None]": indexed(np.s_[:, None]),
    "x[..., 0]": indexed(np.s_[..., 0]),
    "x[None, 1, ..., None, 1:]": indexed(np.s_[None, 1, ..., None, 1:]),
    "x[0, 0, ..., 0, None]": indexed(np.s_[0, 0, ..., 0, None]),
    "rms_norm": (
        partial(ops.rms_norm, eps=0.5),
        lambda x, w: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.5) * w,
        lambda torch, x, w: torch.nn.functional.rms_norm(x, (4,), w, 0.5),
        [X, normal(4)],
    ),
    "rotary": (
        ops.rotary_embedding,
        rotated,
        lambda torch, *xs: rotated(*xs),
        [X, normal(3, 2), normal(3, 2, seed=1)],
    ),
    "rotary of some neighbours": (
        partial(ops.rotary_embedding, interleaved=True),
        partial(rotated, interleaved=True),
        None,
        [normal(2, 3, 7), normal(2, 1, 2), normal(2, 1, 2, seed=1)],
    ),
    "einsum": (
        partial(ops.einsum, "...qd,...kd->...kq"),
        partial(np.einsum, "...qd,...kd->...kq"),
        lambda torch, *xs: torch.einsum("...qd,...kd->...kq", *xs),
        [X, normal(2, 1, 5, 4)],
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_numpy_and_finite_differences(name):
    ours, expected, _, arrays = CASES[name]
    assert_matches(evaluate(ours, *arrays), expected(*arrays))
    check_gradients(ours, *arrays)


@every_case
@pytest.mark.parametrize("dtype", [rs.float16, rs.bfloat16])
def test_16_bit_floats(name, dtype):
    ours, _, _, arrays = CASES[name]
    assert_rounds_once(ours, *arrays, dtype=dtype)
    assert_gradients_survive(dtype, ours, *arrays)


def assert_as_pytorch(ours, theirs, arrays):
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(torch, *leaves)
    seed = normal(*expected.shape, seed=9)
    expected.backward(torch.tensor(seed))
    assert_matches(evaluate(ours, *arrays), expected.detach().numpy())
    for found, leaf in zip(gradients(ours, *arrays, seed=seed), leaves, strict=True):
        assert_matches(found, leaf.grad.numpy())


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][2]])
def test_pytorch(name):
    ours, _, theirs, arrays = CASES[name]
    assert_as_pytorch(ours, theirs, arrays)


def test_attention_over_several_tiles_is_pytorchs():
    def theirs(torch, *xs):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*xs, is_causal=True, enable_gqa=True)

    arrays = [normal(1, 4, 600, 8), normal(1, 2, 600, 8), normal(1, 2, 600, 4)]
    assert_as_pytorch(partial(ops.attention, causal=True), theirs, arrays)


def test_rotary_tables_give_hugging_faces_rotation():
    positions, x = np.int32([[0, 1, 2], [7, 500, 3]]), normal(2, 4, 3, 8).astype(np.float32)

    def rotate(x, positions):
        cos, sin = ops.rotary_tables(positions, 8, base=100)
        return ops.rotary_embedding(x, cos[:, None], sin[:, None])

    angles = np.tile(positions[:, None, :, None] / 100 ** (np.arange(4) / 4), 2)
    expected = x * np.cos(angles) + np.concatenate([-x[..., 4:], x[..., :4]], -1) * np.sin(angles)
    np.testing.assert_allclose(evaluate(rotate, x, positions), expected, atol=1e-4)
    assert evaluate(rotate, x.astype(np.float16), positions).dtype == np.float16


def test_sigmoid_saturates():
    x = np.float32([-np.inf, -200, 200, np.inf])
    assert evaluate(ops.sigmoid, x).tolist() == [0, 0, 1, 1]
    assert not gradients(ops.sigmoid, x, seed=np.ones_like(x))[0].any()


def test_less():
    a, b = np.float32([[1], [2], [np.nan]]), np.float32([1, 2, 3])
    np.testing.assert_array_equal(evaluate(ops.less, a, b), a < b, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
@pytest.mark.parametrize("axis", [0, -1])
def test_argsort_is_stable_both_ways(dtype, axis):
    x = np.random.default_rng(0).integers(0, 3, (20, 30))
    for sign in (1, -1):
        found = evaluate(partial(ops.argsort, axis=axis, descending=sign < 0), x.astype(dtype))
        expected = np.argsort(sign * x, axis, stable=True).astype(np.int32)
        np.testing.assert_array_equal(found, expected, strict=True)


def generated_equation(rng):
    """An equation and its operands, with repeats, ellipses and axes that broadcast."""
    extents = dict(zip("abcDe", rng.integers(1, 4, 5), strict=True))
    terms, arrays = [], []
    for _ in range(rng.integers(1, 5)):
        letters = [*rng.choice([*extents], rng.integers(0, 4))]
        shape = [
            1 if letters.count(c) == 1 and rng.random() < 0.15 else extents[c] for c in letters
        ]
        if rng.random() < 0.3:
            at = rng.integers(len(letters) + 1)
            letters.insert(at, "...")
            shape[at:at] = [(), (3,), (2, 1), (2, 3)][rng.integers(4)]
        terms.append("".join(letters))
        arrays.append(rng.integers(-3, 4, shape))
    equation = ", ".join(terms)
    if rng.random() < 0.7:
        kept = [c for c in extents if c in equation and rng.random() < 0.5]
        equation += " -> " + "".join(rng.permutation([*kept, "..."]))
    return equation, arrays


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_generated_einsums_are_numpys(dtype):
    rng = np.random.default_rng(0)
    for _ in range(100):
        equation, arrays = generated_equation(rng)
        arrays = [x.astype(dtype) for x in arrays]
        found = evaluate(partial(ops.einsum, equation), *arrays)
        np.testing.assert_array_equal(found, np.einsum(equation, *arrays), equation, strict=True)


def test_einsum_differentiates_diagonals_and_chains():
    check_gradients(partial(ops.einsum, "iij,jk,kl->il"), normal(2, 2, 3), normal(3, 4), X[0].T)


def test_einsum_takes_the_small_product_first():
    with rs.Ir().main_graph as graph:
        ops.einsum("ij,jk,k", zeros(50, 2), zeros(2, 60), zeros(60))
    assert max(t.nelms for t in graph.tensors) == 120


def test_dropout_with_a_seed_for_each_row_gives_each_its_own_mask():
    x, seeds = np.ones((3, 2, 50), np.float32), np.arange(6, dtype=np.uint32).reshape(3, 2)
    drop = partial(ops.dropout, p=0.5)
    assert_matches(evaluate(drop, x, seeds), np.stack([evaluate(drop, x[0], s) for s in seeds]))


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: ops.rms_norm(zeros(2, 3), zeros(2)), "along the last axis"),
        (lambda: ops.rotary_embedding(zeros(3, 4), *[zeros(3, 4)] * 2), "the first half"),
        (lambda: ops.rotary_embedding(zeros(3, 4), *[zeros(2, 2)] * 2), "do not broadcast"),
        (lambda: ops.broadcast_to(zeros(2, 3), (3,)), "does not broadcast"),
        (lambda: ops.stack([zeros(2), zeros(3)]), "must be equal"),
        (lambda: ops.stack([zeros(2)], 2), "no axis 2"),
        (lambda: ops.einsum("ij,jk", zeros(2, 3), zeros(2, 3)), "'j' has the extents 3 and 2"),
        (lambda: ops.einsum("ii", zeros(1, 3)), "'i' has the extents"),
        (lambda: ops.einsum("i,j", zeros(2)), "2 operands, but 1"),
        (lambda: ops.einsum("ijk...", zeros(2, 3)), "does not fit"),
        (lambda: ops.einsum("i->j", zeros(2)), "'j' must stand once"),
        (lambda: ops.einsum("i..", zeros(2)), "must be letters"),
    ],
)
def test_refusals(build, phrase):
    assert_refused(build, phrase)


@pytest.mark.parametrize(
    ("build", "error", "phrase"),
    [
        (lambda: ops.pad(zeros(2), -1), ValueError, "0 or more"),
        (lambda: ops.pad(zeros(2, 2), (1, 1, 1, 1)), ValueError, "each of the 2 axes"),
        (lambda: ops.pad(zeros(2), 1, "mean"), ValueError, "mode must be"),
        (lambda: ops.rotary_tables(zeros(2), 3), ValueError, "even"),
        (lambda: zeros(2)[..., ...], IndexError, "one ellipsis"),
        (lambda: zeros(2)[0, None, 0], IndexError, "2 indices"),
    ],
)
def test_bad_arguments(build, error, phrase):
    with rs.Ir().main_graph, pytest.raises(error, match=phrase):
        build()
