"""Files, rows and settings that are damaged, or merely not as we would write them."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from replicasim import models

CONFIG = models.Config(family="llama", layers=1, hidden=8, heads=2, vocab=11, ffn=12)
MODEL = models.Model.random(CONFIG)
SETTINGS = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "vocab_size": 11,
    "intermediate_size": 12,
}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tie_word_embeddings": "false"}, "tied must be one of False, True"),
        ({"eos_token_id": "2"}, "end_tokens must be a whole number"),
        ({"rope_theta": 0}, "rope_base must be above 0"),
        ({"rope_scaling": "linear"}, "a setting has the wrong type"),
        ({"rope_scaling": {"type": "linear", "factor": np.inf}}, "factor must be above 0"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(tmp_path, changes, message):
    write_config(tmp_path, **changes)
    with pytest.raises(models.ModelError, match=message):
        models.load_config(tmp_path)


def test_quantised_weights_are_refused(tmp_path):
    write_config(tmp_path)
    models.save_pretrained(MODEL, tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: data.astype(np.int8) for name, data in load_file(path).items()}, path)
    with pytest.raises(models.ModelError, match="weight is I8"):
        models.load_pretrained(tmp_path)


def test_a_tied_head_that_is_stored_must_equal_the_embedding(tmp_path):
    write_config(tmp_path, tie_word_embeddings=True)
    models.save_pretrained(MODEL, tmp_path)
    with pytest.raises(models.ModelError, match="differs from its embedding"):
        models.load_pretrained(tmp_path).weights["embedding.tokens"]
    table = MODEL.weights["embedding.tokens"]
    twice = replace(MODEL, weights={**MODEL.weights, "head.tokens": table})
    models.save_pretrained(twice, tmp_path)
    found = models.load_pretrained(tmp_path).weights["embedding.tokens"]
    np.testing.assert_array_equal(found, table)


def test_a_checkpoint_whose_end_was_zeroed_is_refused(tmp_path):
    models.save_checkpoint(MODEL, path := tmp_path / "saved")
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(models.ModelError, match="has changed since it was saved"):
        dict(models.load_checkpoint(path).weights)


def test_a_checkpoint_has_the_permissions_of_any_file_and_keeps_them(tmp_path):
    (tmp_path / "other").touch()
    models.save_checkpoint(MODEL, path := tmp_path / "saved")
    assert os.stat(path).st_mode == os.stat(tmp_path / "other").st_mode
    path.chmod(0o640)
    models.save_checkpoint(MODEL, path)
    assert os.stat(path).st_mode & 0o777 == 0o640


def test_a_model_takes_bfloat16_parameters_from_torch(tmp_path):
    torch = pytest.importorskip("torch")
    weights = {k: torch.tensor(v).bfloat16().requires_grad_() for k, v in MODEL.weights.items()}
    models.save_checkpoint(models.Model(CONFIG, weights), tmp_path / "saved")
    for name, found in models.load_checkpoint(tmp_path / "saved").weights.items():
        assert found.tolist() == weights[name].tolist()


def test_a_row_from_a_spreadsheet_or_a_data_frame_reads_like_a_clean_one():
    row = {"\ufeffglobal_batch": "4", " TP": 2.0, "pp": np.nan, "sequence_parallel": "TRUE"}
    assert models.Plan.from_row(row) == models.Plan(global_batch=4, tp=2, sequence_parallel=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.Plan.from_row({"tp": "2.5"}), "tp must be a whole number"),
        (lambda: models.Config.from_row({"family": "gpt"}), "The row has no layers"),
        (lambda: models.Plan(capacity_factor="1"), "capacity_factor must be above 0"),
        (lambda: models.AdamW(learning_rate="1e-3"), "learning_rate must be a number"),
        (lambda: replace(MODEL, steps=-1), "steps must be a whole number"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(make, message):
    with pytest.raises(models.ModelError, match=message):
        make()


@pytest.mark.parametrize("rate", [np.nan, np.inf, -1])
def test_a_learning_rate_that_would_ruin_the_weights_is_refused(rate):
    with pytest.raises(models.ModelError, match="learning_rate must be at least 0"):
        models.Training(MODEL, models.Plan(), seq=2).step([[1, 2, 3]], rate)
