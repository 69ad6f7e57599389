"""One replica against transformers and PyTorch's AdamW, on tiny models that transformers saved."""

import numpy as np
import pytest

from replicasim import models
from tests.models.support import BATCH, BATCHES, OPTIMIZER, SEQ, assert_same_training, trained

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

COMMON = {"vocab_size": 32, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 12}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LLAMA = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
# With heads of 8, this keeps one frequency, blends one and scales two.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
CASES = {
    "gpt2": ("gpt2", GPT2),
    "untied gpt2": ("gpt2", GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False}),
    "llama3": ("llama", LLAMA | {"head_dim": 8, "rope_parameters": LLAMA3}),
    "tied llama": ("llama", LLAMA | {"rope_parameters": LINEAR, "tie_word_embeddings": True}),
    "mistral": ("mistral", LLAMA | {"sliding_window": SEQ}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4}),
}


def reference_of(case):
    kind, settings = CASES[case]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(kind, **COMMON, **settings)
    reference = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases of 0 and norms of 1 would hide a mix-up between them.
        for weight in reference.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return reference


def pytorch_figures(reference):
    weights = list(reference.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": OPTIMIZER.weight_decay},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, OPTIMIZER.learning_rate, eps=OPTIMIZER.epsilon)
    for batch in torch.tensor(BATCHES):
        adam.zero_grad()
        logits = reference(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, OPTIMIZER.clip)
        adam.step()
        yield loss.item(), norm.item()


@pytest.mark.parametrize("case", CASES)
def test_three_steps_equal_pytorchs(case, tmp_path):
    reference = reference_of(case)
    reference.save_pretrained(tmp_path / "before", max_shard_size="10KB")
    found = trained(models.load_pretrained(tmp_path / "before"), micro_batch=BATCH)
    figures = np.array(list(pytorch_figures(reference)))
    assert (figures[:, 1] > OPTIMIZER.clip).all()
    reference.save_pretrained(tmp_path / "after")
    assert_same_training(found, (figures, models.load_pretrained(tmp_path / "after")))


@pytest.mark.parametrize("case", ["gpt2", "llama3", "mixtral"])
def test_transformers_reads_what_is_saved(case, tmp_path):
    reference = reference_of(case)
    reference.config.save_pretrained(tmp_path)
    model = models.Model.random(models.load_config(tmp_path), std=0.2)
    models.save_pretrained(model, tmp_path)
    with torch.no_grad():
        expected = reference.from_pretrained(tmp_path)(torch.tensor(BATCHES[0, :1, :6])).logits[0]
    with models.Prediction(model, models.Plan(attention="plain"), SEQ, window=SEQ) as prediction:
        np.testing.assert_allclose(prediction.logits(BATCHES[0, 0, :6]), expected, atol=1e-4)


def test_weights_in_bfloat16_are_read_exactly(tmp_path):
    reference = reference_of("tied llama").bfloat16()
    reference.save_pretrained(tmp_path)
    found = models.load_pretrained(tmp_path).weights["layers.1.key.weight"]
    expected = reference.model.layers[1].self_attn.k_proj.weight.T.float().detach()
    np.testing.assert_array_equal(found, expected)
