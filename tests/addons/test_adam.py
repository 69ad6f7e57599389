import numpy as np
import pytest
from numpy.testing import assert_allclose

import replicasim as rs
from replicasim import ops
from replicasim.addons.optimizers import AdamOptimizerStep
from tests.harness import evaluate

WEIGHT, *GRADS = np.random.default_rng(0).normal(size=(4, 4, 6)).astype(np.float32)
USUAL = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.2}


def adam(grads, lr, beta1=0.9, beta2=0.999, eps=1e-5, weight_decay=1e-2, bias_correction=True):
    w, m, v = WEIGHT.astype(float), 0, 0
    for step, g in enumerate(grads, 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        c1, c2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
        w = w - lr * (m / c1 / (np.sqrt(v / c2) + eps) + weight_decay * w)
    return w


def stepped(grads, as_tensors=False, dtype=np.float32, **settings):
    def build(w, *grads):
        numbers = {k: v for k, v in settings.items() if as_tensors and isinstance(v, float)}
        tensors = {key: rs.constant(value) for key, value in numbers.items()}
        factories, graph = AdamOptimizerStep().create_graph(w, grads[0], **settings | tensors)
        assert [t.name for t in graph.graph.inputs[2 : 2 + len(tensors)]] == list(tensors)
        step = graph.bind(factories.init())
        assert [step.call(w, g, *tensors.values()) for g in grads] == [()] * len(grads)
        return w, grads[0]

    w, first = evaluate(build, WEIGHT.astype(dtype), *grads)
    assert (first == grads[0]).all()
    return w


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(
    ("extra", "factor"),
    [
        ({}, 1),
        ({"loss_scaling": 8.0}, 1 / 8),
        ({"global_norm": 4.0, "global_norm_max": 1.0}, 1 / 4),
        ({"loss_scaling": 8.0, "global_norm": 0.5, "global_norm_max": 1.0}, 1 / 8),
    ],
)
def test_three_steps(extra, factor, as_tensors):
    found = stepped(GRADS, as_tensors, first_order_dtype=rs.float32, **USUAL, **extra)
    assert_allclose(found, adam([g * factor for g in GRADS], **USUAL), atol=1e-6)


def test_without_correction_or_decay():
    settings = {"lr": 0.1, "bias_correction": False, "weight_decay": 0}
    assert_allclose(stepped(GRADS, **settings), adam(GRADS, **settings), atol=1e-3)


def test_half_gradients_are_unscaled_in_float32():
    grads = [g.astype(np.float16) for g in GRADS]
    settings = {"lr": 0.1, "eps": 1e-12}
    found = stepped(
        grads, dtype=np.float16, loss_scaling=2**26, first_order_dtype=rs.float32, **settings
    )
    assert_allclose(found, adam([g.astype(float) / 2**26 for g in grads], **settings), atol=3e-3)


def test_one_large_step_is_pytorchs():
    torch = pytest.importorskip("torch")
    w = torch.tensor(WEIGHT, requires_grad=True)
    w.grad = torch.tensor(GRADS[0])
    torch.optim.AdamW([w], lr=2, eps=1e-5).step()
    assert_allclose(stepped(GRADS[:1], lr=2), w.detach(), atol=1e-4)


def test_a_shard():
    def build(w, g):
        group = rs.gir().replica_grouping(2)
        w, g = (ops.collectives.replica_sharded_slice(t, group) for t in (w, g))
        factories, graph = AdamOptimizerStep().create_graph(w, g, group, **USUAL)
        described = {
            path: (f.shape, f.meta_shape, f.dtype, f.by_ref, f.replica_grouping.num_groups)
            for path, f in factories.to_dict().items()
        }
        assert list(described.items()) == [
            ("first_order", ((12,), (4, 6), rs.float16, True, 2)),
            ("second_order", ((12,), (4, 6), rs.float32, True, 2)),
            ("step", ((), None, rs.float32, True, 1)),
        ]
        graph.bind(factories.init_zero()).call(w, g)
        return ops.collectives.replicated_all_gather(w, group=group)

    found = evaluate(build, [WEIGHT] * 4, GRADS[:2] * 2, replicas=4)
    assert_allclose(found, [adam([g], **USUAL) for g in GRADS[:2] * 2], atol=1e-6)


def test_state_and_faults():
    spec = rs.TensorSpec((3,), rs.float32)
    with rs.Ir().main_graph:
        factories, _ = AdamOptimizerStep().create_graph(spec, spec, lr=1, bias_correction=False)
        assert factories.keys() == ["first_order", "second_order"]
        with pytest.raises(AssertionError, match="global_norm_max"):
            AdamOptimizerStep().create_graph(spec, spec, lr=1, global_norm=spec)
