"""The transformer that is written in the manner of Graphcore's applications."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replicasim as rs
from replicasim import addons
from tests.processes import EXAMPLES, cli

RATE = 0.01


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("phased_gpt")


def started(example, config, replicas):
    session = example.build_session(config, replicas)
    example.initialise(session, config)
    return session


def whole_weights(example, session):
    weights = {}
    for path, data in session.get_named_tensors_data().fwd.to_dict().items():
        is_cut = data.shape != session.state.fwd[path].shape
        weights[path] = (
            addons.unshard(data, example.CUT_AXES[path.split(".")[-2]]) if is_cut else data
        )
    return weights


def reference_loss(torch, config, w, batch):
    f, size = torch.nn.functional, config.hidden // config.heads
    angles = torch.outer(torch.arange(config.seq), 1e4 ** (-torch.arange(0, size, 2) / size))

    def turned(t):
        pairs = torch.view_as_complex(t.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    def norm(x, path):
        return f.layer_norm(x, x.shape[-1:], w[f"{path}.weight"], w[f"{path}.bias"])

    x = w["embeddings.word.weight"][batch[:, :-1]]
    for n in range(config.layers):
        attention, mlp, h = (
            f"layers.{n}.attention",
            f"layers.{n}.mlp",
            norm(x, f"layers.{n}.norm_1"),
        )
        q, k, v = (
            (h @ w[f"{attention}.{m}.weight"]).unflatten(-1, (-1, size)).transpose(1, 2)
            for m in "qkv"
        )
        mixed = f.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ w[f"{attention}.output.weight"]
        h = norm(x, f"layers.{n}.norm_2") @ w[f"{mlp}.up.weight"] + w[f"{mlp}.up.bias"]
        x = x + f.gelu(h, approximate="tanh") @ w[f"{mlp}.down.weight"] + w[f"{mlp}.bias"]
    logits = norm(x, "head.norm") @ w["head.logits.weight"]
    return f.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@pytest.mark.parametrize(("replicas", "tp"), [(4, 2), (1, 1)])
def test_three_steps_are_pytorchs(example, replicas, tp):
    torch = pytest.importorskip("torch")
    config = example.Config(tensor_parallel=tp, loss_scaling=8.0)
    session = started(example, config, replicas)
    w = {k: torch.tensor(v, requires_grad=True) for k, v in whole_weights(example, session).items()}
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in w.values()]
    optimizer = torch.optim.AdamW(groups, RATE, eps=1e-5)
    with session:
        for step in range(3):
            optimizer.zero_grad()
            loss = reference_loss(torch, config, w, torch.tensor(example.sequences(config, step)))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
            optimizer.step()
            assert norm > 1
            assert_allclose(example.train_step(session, config, RATE), [loss.item(), norm], 1e-5)
    for path, found in whole_weights(example, session).items():
        assert_allclose(found, w[path].detach(), atol=1e-4, err_msg=path)


def test_resuming_gives_the_same_bits(example, tmp_path):
    config = example.Config(dtype=rs.float16, loss_scaling=128.0)
    with started(example, config, 4) as first:
        example.train_step(first, config, RATE)
        first.save_checkpoint(tmp_path)
        wanted = [example.train_step(first, config, RATE) for _ in range(2)]
    second = example.build_session(config, 4)
    second.load_checkpoint(tmp_path, report_missing="error")
    with second:
        assert [example.train_step(second, config, RATE) for _ in range(2)] == wanted
    assert np.isfinite(wanted).all()
    np.testing.assert_equal(*(s.get_named_tensors_data().to_dict() for s in (first, second)))


def test_the_shape_of_gpt3_is_inspected_without_its_weights():
    result = cli("tiles", "-n", 256, "--serial", EXAMPLES / "phased_gpt.py", "--gpt3")
    assert (result.returncode, result.stderr) == (0, "")
    assert "KiB: fits" in result.stdout and "(phased_gpt_model.py:" in result.stdout
    assert "fwd.layers.0.mlp.up.weight" in result.stdout
