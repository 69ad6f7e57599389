"""distilgpt2 against transformers. It downloads the model; `-s` shows the figures."""

from importlib.util import find_spec

import numpy as np
import pytest

from replicasim import models
from tests.examples.gpt2_support import files, fine_tuned, fine_tuning, logits_of

pytestmark = [
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers and PyTorch"),
    pytest.mark.hub,
    pytest.mark.timeout(1200),
]

NAME = "distilbert/distilgpt2"
PROMPT = "The history of computing began with"
TEXT = (
    "A large model does not fit on one device, so its layers are cut into parts. Each part is "
    "kept by a replica, which multiplies its own columns and then adds its result to those of its "
    "neighbours. Other groups of replicas read other pages of the same book. At the end of a step "
    "they average what they have learnt, and every one of them moves a little way downhill. If "
    "all of this is done with care, nobody can tell that there was more than one machine."
)


@pytest.fixture(scope="module")
def model():
    return models.load_pretrained(NAME)


@pytest.fixture(scope="module")
def encode():
    _, tokenizer, _ = files.load(NAME)
    return tokenizer.encode


@pytest.fixture
def reference():
    import torch
    from transformers import GPT2LMHeadModel

    torch.set_num_threads(1)  # Threads that wait for each other crawl on a busy machine.
    return GPT2LMHeadModel.from_pretrained(NAME).eval()  # without dropout


@pytest.mark.parametrize("tensor_parallel", [1, 2, 4])
def test_logits_and_greedy_text_equal_transformers(model, encode, reference, tensor_parallel):
    import torch
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=12, do_sample=False)
    tokens = fine_tuning.generate(model, encode(PROMPT), 12, models.Plan(tp=tensor_parallel))
    assert tokens == expected[0].tolist()
    with torch.no_grad():
        logits = reference(expected).logits[0].numpy()
    difference = np.abs(logits_of(model, tokens, tensor_parallel) - logits).max()
    print(f"\nTensor parallel {tensor_parallel}: logits differ by at most {difference:.1e}")
    assert difference < 1e-3


def pytorch_figures(reference, batches, learning_rate, clip):
    import torch

    adam = torch.optim.Adam(reference.parameters(), learning_rate)
    for batch in torch.tensor(batches):
        adam.zero_grad()
        logits = reference(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip)
        adam.step()
        yield loss.item(), norm.item()


def test_fine_tuning_equals_one_replicas_and_pytorchs(model, encode, reference):
    batches = np.reshape(encode(TEXT)[:90], (5, 2, 9))
    settings = {"learning_rate": 5e-5, "clip": 1.0}
    found, _ = fine_tuned(model, batches, 2, 2, **settings)
    print(f"\nLoss and gradient norm at 2 x 2:\n{found}")
    assert (found[:, 1] > settings["clip"]).all()
    others = {
        "one replica": fine_tuned(model, batches, 1, 1, **settings)[0],
        "PyTorch": list(pytorch_figures(reference.double(), batches, **settings)),
    }
    for name, expected in others.items():
        loss, norm = np.abs(found - expected).max(axis=0)
        print(f"Against {name}: losses differ by at most {loss:.1e}, norms by {norm:.1e}")
    for expected in others.values():
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
