"""SmolLM2 against transformers. It downloads the model; `-s` shows the figures."""

import numpy as np
import pytest

from replicasim import models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.hub, pytest.mark.timeout(1200)]

NAME, PROMPT, COUNT = "HuggingFaceTB/SmolLM2-135M", "The history of computing began with", 12


@pytest.fixture(scope="module")
def expected():
    """The tokens of a greedy text, and the logits after each."""
    torch.set_num_threads(1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    tokens = reference.generate(**prompt, max_new_tokens=COUNT, do_sample=False)
    with torch.no_grad():
        return tokens[0].tolist(), reference(tokens).logits[0].numpy()


@pytest.mark.parametrize("plan", [{}, {"tp": 3}, {"pp": 2}], ids=str)
def test_logits_and_greedy_text_equal_transformers(expected, plan):
    tokens, logits = expected
    model, length = models.load_pretrained(NAME), len(tokens)
    with models.Prediction(model, models.Plan(**plan), length, window=length) as prediction:
        assert list(prediction.generate(tokens[:-COUNT], COUNT)) == tokens[-COUNT:]
        difference = np.abs(prediction.logits(tokens) - logits).max()
    print(f"\n{plan}: over {length} positions, logits differ by at most {difference:.1e}")
    assert difference < 1e-3
