import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from replicasim import models
from tests.models.support import BATCHES, assert_same_training, on_one_replica, tiny, trained


@pytest.fixture
def path(tmp_path):
    models.save_checkpoint(tiny("llama"), tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("dropout", {"tp": 2, "pp": 2}, {"dp": 2, "zero": 3}),
        ("experts", {"dp": 2, "ep": 2, "zero": 1}, {}),
    ],
)
def test_training_resumes_under_another_plan(name, before, after, path):
    first, model = trained(tiny(name), BATCHES[:2], micro_batch=4, **before)
    models.save_checkpoint(model, path)
    last, model = trained(models.load_checkpoint(path), BATCHES[2:], micro_batch=4, **after)
    assert model.steps == 3
    assert_same_training((np.vstack([first, last]), model), on_one_replica(name))


def test_the_file_holds_whole_tensors_and_its_version(path):
    _, model = on_one_replica("gpt")
    models.save_checkpoint(model, path)
    stored = load_file(path)
    assert len(stored) == 3 * len(model.weights)
    for suffix in ("", ".first_moment", ".second_moment"):
        assert stored[f"embedding.tokens{suffix}"].shape == (29, 16)
    metadata = safe_open(path, "numpy").metadata()
    assert (metadata["format"], metadata["version"]) == ("replicasim-checkpoint", "1")
    assert metadata["steps"] == "3"
    assert os.listdir(path.parent) == [path.name]


def test_a_file_of_version_1_opens(tmp_path):
    config = '{"family": "gpt", "layers": 1, "hidden": 2, "heads": 1, "vocab": 3, "positions": 4}'
    shapes = {"embedding.tokens": (3, 2), "embedding.positions": (4, 2)}
    matrices = dict.fromkeys(["query", "key", "value", "output"], (2, 2))
    parts = matrices | {"up": (2, 8), "down": (8, 2), "attention_norm": (2,), "mlp_norm": (2,)}
    for name, shape in {
        **{f"layers.0.{k}": v for k, v in parts.items()},
        "head.norm": (2,),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    metadata = {"format": "replicasim-checkpoint", "version": "1", "config": config, "steps": "7"}
    save_file({k: np.ones(s, np.float32) for k, s in shapes.items()}, tmp_path / "old", metadata)
    model = models.load_checkpoint(tmp_path / "old")
    assert (model.steps, model.config.ffn, len(model.moments)) == (7, 8, 0)
    assert model.weights["layers.0.up.weight"].sum() == 16


def test_a_loaded_model_can_be_saved_over_its_own_file(path):
    config = replace(tiny("llama").config, rope_scaling=(8, 1, 4, 32), end_tokens=[2])
    loaded = replace(models.load_checkpoint(path), config=config)
    models.save_checkpoint(loaded, path)
    again = models.load_checkpoint(path)
    assert again.config == config
    for name, weight in tiny("llama").weights.items():
        np.testing.assert_array_equal(again.weights[name], weight)
        np.testing.assert_array_equal(loaded.weights[name], weight)


def test_a_process_that_dies_while_writing_leaves_the_old_file(path):
    before = path.read_bytes()
    script = f"""
import resource, signal
from replicasim import models
model = models.Model.random(models.load_checkpoint({str(path)!r}).config, seed=1)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
models.save_checkpoint(model, {str(path)!r})
"""
    assert subprocess.run([sys.executable, "-B", "-c", script], timeout=100).returncode < 0
    assert path.read_bytes() == before


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(models.ModelError, match=r"Cannot write .*absent/file: No such file"):
        models.save_checkpoint(tiny("llama"), tmp_path / "absent" / "file")


@pytest.mark.parametrize(
    ("change", "dropped", "message"),
    [
        ({"version": "2"}, None, "it has version 2, and this release reads 1"),
        ({"format": "pt"}, None, "it is not a checkpoint"),
        ({"config": "{}"}, None, "its metadata is damaged"),
        ({}, "head.tokens", r"it has no head.tokens of shape \(32, 16\)"),
    ],
)
def test_another_kind_of_file_is_refused(path, change, dropped, message):
    tensors = {name: data for name, data in load_file(path).items() if name != dropped}
    save_file(tensors, path.with_name("changed"), safe_open(path, "numpy").metadata() | change)
    with pytest.raises(models.ModelError, match=f"Cannot read .*changed: {message}"):
        models.load_checkpoint(path.with_name("changed"))


def test_a_file_that_was_cut_short_is_refused(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(models.ModelError, match=r"Cannot read .*saved"):
        models.load_checkpoint(path)
