"""Values and gradients of the basic ops against PyTorch's."""

import numpy as np
import pytest

from replicasim import ops
from replicasim.ops import var_updates as updates
from tests.harness import evaluate, gradients
from tests.ops.basic_cases import assert_close, normal, positive

torch = pytest.importorskip("torch")
F = torch.nn.functional

SIGNED = [normal(4, 6, dtype=np.float32)]
POSITIVE = [positive(4, 6, dtype=np.float32)]
PAIR = [*POSITIVE, normal(6, dtype=np.float32)]


def same_name(names, arrays):
    return {name: (getattr(ops, name), getattr(torch, name), arrays) for name in names.split()}


def along_rows(name, theirs, arrays=SIGNED):
    return {name: (lambda t: getattr(ops, name)(t, 1), lambda t: theirs(t, 1), arrays)}


CASES = {
    **same_name("abs exp sin cos tanh relu ceil floor sign", SIGNED),
    **same_name("sqrt log log2", POSITIVE),
    **same_name("add sub mul div pow", PAIR),
    **same_name("maximum", SIGNED + POSITIVE),
    **along_rows("sum", torch.sum),
    **along_rows("mean", torch.mean),
    **along_rows("prod", torch.prod),
    **along_rows("max", torch.amax),
    **along_rows("min", torch.amin),
    **along_rows("cumsum", torch.cumsum),
    **along_rows("logsumexp", torch.logsumexp),
    **along_rows("median", lambda t, dim: t.median(dim).values),
    **along_rows("l1", lambda t, dim: t.norm(1, dim)),
    **along_rows("l2", lambda t, dim: t.norm(2, dim)),
    "negate": (ops.negate, torch.neg, SIGNED),
    "fmod": (lambda t: t % 0.75, lambda t: t.fmod(0.75), SIGNED),
    "gelu": (ops.gelu, lambda t: F.gelu(t, approximate="tanh"), SIGNED),
    "geluerf": (ops.geluerf, F.gelu, SIGNED),
    "swish": (ops.swish, F.silu, SIGNED),
    "clip": (lambda t: ops.clip(t, -0.3, 0.7), lambda t: t.clamp(-0.3, 0.7), SIGNED),
    "topk": (lambda t: ops.topk(t, 3, 1, True, True)[0], lambda t: t.topk(3).values, SIGNED),
    "where": (
        lambda a, b: ops.where(ops.greater(a, b), a, b),
        lambda a, b: a.where(a > b, b),
        PAIR,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    ours, theirs, arrays = CASES[name]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*tensors)
    assert_close(evaluate(ours, *arrays), result.detach().numpy(), np.float32)
    seed = normal(*result.shape, dtype=np.float32, seed=2)
    result.backward(torch.tensor(seed))
    for found, t in zip(gradients(ours, *arrays, seed=seed), tensors, strict=True):
        assert_close(found, t.grad.numpy(), np.float32)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_indices(name):
    expected = getattr(torch, name)(torch.tensor(*SIGNED), 0)
    assert evaluate(getattr(ops, name), *SIGNED).tolist() == expected.tolist()


def test_adam_steps_match_adamw():
    start, *grads = normal(6, 8, dtype=np.float32)

    def train(w, *grads):
        m, v, step = ops.init(**w.spec), ops.init(**w.spec), ops.init((), w.dtype)
        for g in grads:
            updates.accumulate_moving_average_(m, g, 0.9)
            updates.accumulate_moving_average_square_(v, g, 0.999)
            ops.scaled_add_(w, updates.adam_updater(m, v, w, step, 0.01, 0.9, 0.999), b=-0.1)
        return w

    weight = torch.tensor(start, requires_grad=True)
    optimiser = torch.optim.AdamW([weight], 0.1, (0.9, 0.999), 1e-7, 0.01)
    for g in grads:
        weight.grad = torch.tensor(g)
        optimiser.step()
    assert_close(evaluate(train, start, *grads), weight.detach().numpy(), np.float32, 1e-5)


def test_a_torch_tensor_indexes_like_an_array():
    x = np.float32([1, 2, 3])
    picked, masked = evaluate(
        lambda t: (t[torch.tensor([2, 0])], t[torch.tensor([True, False, True])]), x
    )
    assert picked.tolist() == [3, 1]
    assert masked.tolist() == [1, 0, 3]
