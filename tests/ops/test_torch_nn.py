"""The network and indexing ops, and their gradients, against PyTorch's."""

from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate, gradients
from tests.ops.nn_checks import assert_matches, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional

LABELS = np.int32([0, 3, 1, 3, 2])
INDICES = np.int32([[2, 0, 1], [0, 1, 2]])
REPEATED = np.int32([[2, 0, 1], [2, 1, 1]])
AFFINE = normal(6, seed=1), normal(6, seed=2)

CASES = {
    "matmul": (ops.matmul, torch.matmul, [normal(2, 1, 3, 4), normal(5, 4, 2)]),
    "matmul of a weight": (ops.matmul, torch.matmul, [normal(2, 3, 4), normal(4, 2)]),
    "softmax": (partial(ops.softmax, axis=-1), partial(F.softmax, dim=-1), [normal(2, 3, 4)]),
    "layer_norm": (
        ops.layer_norm,
        lambda x, *affine: F.layer_norm(x, (6,), *affine),
        [normal(4, 6), *AFFINE],
    ),
    "group_norm": (
        partial(ops.group_norm, num_groups=3),
        lambda x, *affine: F.group_norm(x, 3, *affine),
        [normal(2, 6, 3, 2), *AFFINE],
    ),
    "gather": (ops.gather, lambda t, i: F.embedding(i, t), [normal(3, 4), REPEATED]),
    "scatter": (
        ops.scatter,
        lambda t, i, values: t.scatter(0, i, values),
        [normal(3, 3), INDICES, normal(2, 3)],
    ),
}
for reduction in ("mean", "sum", "none"):
    options = {"ignore_index": 3, "reduction": reduction}
    CASES[f"nll_loss {reduction}"] = (
        lambda x, y, options=options: ops.nll_loss(ops.softmax(x, -1), y, **options),
        partial(F.cross_entropy, **options),
        [normal(5, 4), LABELS],
    )
    CASES[f"nll_loss of logs {reduction}"] = (
        partial(ops.nll_loss, log_prob=True, **options),
        partial(F.nll_loss, **options),
        [normal(5, 4), LABELS],
    )
for ours, theirs in {"sum": "sum", "min": "amin", "max": "amax"}.items():
    CASES[f"scatter_reduce {ours}"] = (
        lambda t, i, data, how=ours: ops.scatter_reduce(data, i, how, t),
        lambda t, i, data, how=theirs: t.scatter_reduce(0, i, data, how),
        [normal(3, 3), REPEATED, normal(2, 3)],
    )


def to_torch(array):
    is_float = array.dtype.kind == "f"
    return torch.tensor(array, requires_grad=True) if is_float else torch.tensor(array).long()


@pytest.mark.parametrize(("ours", "theirs", "arrays"), CASES.values(), ids=CASES)
def test_values_and_gradients(ours, theirs, arrays):
    tensors = [to_torch(array) for array in arrays]
    result = theirs(*tensors)
    assert_matches(evaluate(ours, *arrays), result.detach().numpy())

    seed, wrt = normal(*result.shape, seed=9), [i for i, t in enumerate(tensors) if t.requires_grad]
    result.backward(torch.tensor(seed))
    for position, found in zip(wrt, gradients(ours, *arrays, seed=seed, wrt=wrt), strict=True):
        assert_matches(found, tensors[position].grad.numpy())


def test_fused_loss():
    logits = to_torch(normal(5, 4))
    expected = F.cross_entropy(logits, to_torch(LABELS), ignore_index=3)
    expected.backward()
    loss, dx = evaluate(
        lambda x, y: ops.nll_loss_with_softmax_grad(ops.softmax(x, -1), y, ignore_index=3),
        normal(5, 4),
        LABELS,
    )
    assert_matches(loss, expected.detach().numpy(), 1e-5)
    assert_matches(dx, logits.grad.numpy())


def test_batch_norm_inference():
    x, mean, var = normal(2, 6, 3), normal(6), normal(6, seed=3) ** 2 + 1
    expected = F.batch_norm(*map(torch.tensor, (x, mean, var, *AFFINE)))
    assert_matches(evaluate(ops.batch_norm_inference, x, *AFFINE, mean, var), expected.numpy())


def test_onehot():
    found = evaluate(lambda t, v: ops.onehot(t, rs.constant(4), v, -1), INDICES, np.int64([0, 1]))
    assert_matches(found, F.one_hot(to_torch(INDICES), 4).numpy())
