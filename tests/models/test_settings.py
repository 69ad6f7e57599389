"""Configs, plans and batches: what is read, and how the rest is refused."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from replicasim import models
from replicasim.models._plan import Mesh
from tests.models.support import BATCHES, CONFIGS, SEQ, tiny, training

LLAMA_3 = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "eos_token_id": [128001, 128008],
    "tie_word_embeddings": True,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def read(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    return models.load_config(tmp_path / "config.json")


def test_a_config_in_the_form_of_transformers_4_is_read(tmp_path):
    config = read(tmp_path, LLAMA_3)
    assert (config.kv_heads, config.head_size, config.tied) == (8, 64, True)
    assert (config.rope_base, config.rope_scaling) == (500000, (32, 1, 4, 8192))
    assert config.end_tokens == (128001, 128008)


def test_a_sliding_window_limits_the_sequence(tmp_path):
    config = read(tmp_path, LLAMA_3 | {"model_type": "mistral", "sliding_window": 4096})
    with pytest.raises(models.PlanError, match=r"seq \(4097\) exceeds the model's 4096 positions"):
        models.Plan().check(config, 4097)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2"}, "model_type is 'qwen2', which is not supported"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "it has no factor"),
        ({"model_type": "mixtral", "output_router_logits": True}, "output_router_logits is True"),
        ({"hidden_size": "2048"}, "hidden must be a whole number of at least 1, not '2048'"),
        ({"num_key_value_heads": 5}, "kv_heads (5) does not divide heads (32)"),
    ],
)
def test_a_config_that_would_differ_is_refused(tmp_path, change, message):
    with pytest.raises(models.ModelError, match=f"config.json: .*{re.escape(message)}"):
        read(tmp_path, LLAMA_3 | change)


def test_weights_that_the_config_has_no_place_for_are_refused(tmp_path):
    config = replace(read(tmp_path, LLAMA_3), hidden=32, vocab=4, ffn=4, head_size=2, layers=2)
    models.save_pretrained(models.Model.random(config), tmp_path)
    sizes = {"hidden_size": 32, "vocab_size": 4, "intermediate_size": 4, "head_dim": 2}
    read(tmp_path, LLAMA_3 | sizes | {"num_hidden_layers": 1})
    with pytest.raises(models.ModelError, match=r"it has layers\.1\..*no place"):
        models.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "plan", "message"),
    [
        ("gpt", {"tp": 3}, "tp (3) does not divide heads (4)."),
        ("gpt", {"tp": 2, "cp": 4}, "tp x cp (2 x 4 = 8) does not divide heads (4)."),
        ("llama", {"tp": 4}, "tp (4) does not divide kv_heads (2)."),
        ("gpt", {"dp": 3}, "dp (3) does not divide global_batch (8)."),
        ("gpt", {"dp": 4, "micro_batch": 4}, "dp x micro_batch (4 x 4 = 16) does not divide"),
        ("gpt", {"pp": 5}, "pp (5) is more than layers (4)."),
        ("gpt", {"pp": 3, "virtual_stages": 2}, "pp (3) does not divide the number of micro-b"),
        ("gpt", {"virtual_stages": 2}, "virtual_stages (2) needs pp of 2 or more."),
        ("experts", {"ep": 2}, "ep (2) does not divide cp x dp (1)."),
        ("experts", {"ep": 8, "dp": 8}, "ep (8) does not divide experts (4)."),
        ("llama", {"ep": 2, "dp": 2}, "ep (2) needs a model with experts."),
        ("gpt", {"tp": 0}, "tp must be a whole number of at least 1, not 0."),
        ("gpt", {"zero": 4}, "zero must be one of 0, 1, 2, 3, not 4."),
        ("gpt", {"dtype": "fp8"}, "dtype must be one of 'fp32', 'bf16', 'fp16', not 'fp8'."),
    ],
)
def test_a_plan_that_does_not_fit_says_why(name, plan, message):
    with pytest.raises(models.PlanError, match=re.escape(message)):
        training(tiny(name), **plan)


def test_the_sequence_must_divide_only_where_it_is_cut():
    models.Plan(tp=2, cp=2).check(CONFIGS["gpt"], 6)
    with pytest.raises(models.PlanError, match=r"\(2 x 2 = 4\) does not divide seq \(6\)"):
        models.Plan(tp=2, cp=2, sequence_parallel=True).check(CONFIGS["gpt"], 6)


def test_spare_layers_go_to_the_middle_stages():
    mesh = Mesh(replace(CONFIGS["llama"], layers=126), models.Plan(pp=16), SEQ)
    parts = [part for stage in range(16) for part in mesh.chunks(stage)[0]]
    assert parts == ["embedding", *(f"layers.{i}" for i in range(126)), "head"]
    assert {len(mesh.chunks(stage)[0]) for stage in range(16)} == {8}


def test_a_row_of_text_gives_a_config_and_a_plan():
    columns = "family,layers,hidden,heads,kv_heads,ffn,vocab,seq,global_batch,micro_batch,tp,pp,"
    columns += "virtual_stages,cp,dp,zero,sequence_parallel,recompute,attention,dtype,kernels,notes"
    cells = "llama,126,16384,128,8,53248,128256,8192,32,2,8,1,1,1,16,3,1, full,flash,bf16,,words"
    row = dict(zip(columns.split(","), cells.split(","), strict=True))
    config, plan = models.Config.from_row(row), models.Plan.from_row(row)
    assert (config.ffn, config.positions, config.tied) == (53248, 8192, False)
    assert (plan.replicas, plan.micro_batches) == (128, 1)
    assert (plan.recompute, plan.kernels, plan.sequence_parallel) == ("full", "eager", True)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (BATCHES[0, :, 1:], "but these have the shape (8, 8)"),
        (np.full((8, 9), 29), "Token 29 is outside the vocabulary of 29"),
        (BATCHES[0] / 2, "must be integers, not float64"),
    ],
)
def test_a_bad_batch_is_refused(tokens, message):
    with pytest.raises(models.ModelError, match=re.escape(message)):
        training(tiny("gpt")).step(tokens)


def test_weights_of_the_wrong_shape_are_refused():
    weights = dict(tiny("gpt").weights) | {"head.norm.bias": np.zeros(3)}
    with pytest.raises(models.ModelError, match=r"no head\.norm\.bias of shape \(16,\)"):
        models.Model(CONFIGS["gpt"], weights)


def test_the_package_does_not_import_the_models():
    script = "import sys, replicasim; replicasim.compat.install(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100).split()
    assert "replicasim.session" in loaded
    assert not {"replicasim.models", "safetensors"} & set(loaded)
