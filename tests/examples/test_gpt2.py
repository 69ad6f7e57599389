import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import replicasim as rs
from replicasim import models
from tests.examples.gpt2_support import files, fine_tuned, fine_tuning, gpt2, logits_of, training_of
from tests.processes import EXAMPLES, cli

GPT2 = EXAMPLES / "gpt2.py"
TINY, _, _ = files.tiny(gpt2.EXAMPLE.tiny)
SETTINGS_JSON = {"model_type": "gpt2", "n_layer": 2, "n_head": 4, "n_embd": 64}
SETTINGS_JSON |= {"n_positions": 128, "vocab_size": 256}
BATCHES = np.random.default_rng(1).integers(32, size=(5, 6, 9))
SETTINGS = {"learning_rate": 1e-3, "clip": 0.5}


def numpy_logits(weights, tokens):
    """The tiny model in float64, a head at a time."""
    w = {name: data.astype(np.float64) for name, data in weights.items()}

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def head(q, k, v):
        scores = np.where(np.tri(len(q)), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
        return softmax(scores, axis=1) @ v

    x = w["embedding.tokens"][tokens] + w["embedding.positions"][: len(tokens)]
    for h in ("layers.0", "layers.1"):
        normed = norm(x, f"{h}.attention_norm")
        qkv = [np.hsplit(linear(normed, f"{h}.{name}"), 4) for name in ("query", "key", "value")]
        x = x + linear(np.hstack([*map(head, *qkv)]), f"{h}.output")
        y = linear(norm(x, f"{h}.mlp_norm"), f"{h}.up")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(y, f"{h}.down")
    return norm(x, "head.norm") @ w["embedding.tokens"].T


def numpy_loss(weights, batch):
    rows = [log_softmax(numpy_logits(weights, text[:-1]), axis=1) for text in batch]
    return -np.take_along_axis(np.stack(rows), batch[:, 1:, None], axis=2).mean()


@pytest.mark.parametrize("tensor_parallel", [1, 2, 4])
def test_logits_equal_numpys(tensor_parallel):
    tokens = list(b"two ways")
    found = logits_of(TINY, tokens, tensor_parallel)
    np.testing.assert_allclose(found, numpy_logits(TINY.weights, tokens), atol=1e-5)


def test_generation_is_greedy_and_stops_at_the_end_of_the_text():
    expected = list(b"go")
    for _ in range(6):
        expected.append(numpy_logits(TINY.weights, expected)[-1].argmax())
    plan = models.Plan(tp=2)
    assert fine_tuning.generate(TINY, b"go", 6, plan) == expected
    ending = replace(TINY, config=replace(TINY.config, end_tokens=[expected[-1]]))
    assert (
        fine_tuning.generate(ending, b"go", 6, plan) == expected[: expected.index(expected[-1], 2)]
    )


@pytest.mark.parametrize(("tensor_parallel", "data_parallel"), [(2, 2), (4, 1), (1, 3)])
def test_fine_tuning_equals_one_replicas(tensor_parallel, data_parallel):
    expected, alone = fine_tuned(TINY, BATCHES, 1, 1, **SETTINGS)
    assert (expected[:, 1] > SETTINGS["clip"]).all()
    found, together = fine_tuned(TINY, BATCHES, tensor_parallel, data_parallel, **SETTINGS)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    for name in alone:
        # The keys' bias has no gradient but rounding noise, which Adam magnifies.
        tolerance = 1e-3 if name.endswith("key.bias") else 5e-5
        np.testing.assert_allclose(together[name], alone[name], atol=tolerance, err_msg=name)


def test_the_gradient_is_that_of_numpys_loss_and_is_clipped():
    # Adam's first change is g / (|g| + epsilon), so a gradient clipped far below epsilon shows.
    clip, rate = models.AdamW().epsilon * 1e-4, 1e4
    [(loss, norm)], after = fine_tuned(TINY, BATCHES[:1], 2, 2, learning_rate=rate, clip=clip)
    direction = {name: np.float64(TINY.weights[name]) - after[name] for name in after}
    assert np.sqrt(sum((d * d).sum() for d in direction.values())) == pytest.approx(1, rel=1e-3)

    def loss_at(distance):
        moved = {name: TINY.weights[name] + distance * d for name, d in direction.items()}
        return numpy_loss(moved, BATCHES[0])

    assert loss == pytest.approx(loss_at(0), rel=1e-5)
    assert norm == pytest.approx((loss_at(1e-4) - loss_at(-1e-4)) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(("replicas", "tensor_parallel"), [(4, 1), (4, 2), (4, 4), (6, 2), (64, 4)])
def test_both_programs_are_clean(replicas, tensor_parallel):
    data_parallel = replicas // tensor_parallel
    training = training_of(TINY, (data_parallel, 9), tensor_parallel, data_parallel, **SETTINGS)
    assert rs.check(training.ir, options=training.options) == []
    prediction = models.Prediction(TINY, models.Plan(tp=tensor_parallel), 8)
    assert rs.check(prediction.ir, options=prediction.options) == []
    # One graph for the embedding, and one for all layers.
    assert len(prediction.ir.main_graph.called_graphs) == 2


@pytest.mark.parametrize(("flags", "replicas"), [([], 4), (["--steps", 0], 2)])
def test_the_check_command_finds_it_clean(flags, replicas):
    result = cli("check", "--json", "-n", 4, GPT2, "--tiny", *flags)
    assert json.loads(result.stdout) == {"replicas": replicas, "findings": []}


def test_a_step_makes_five_calls_a_layer_and_ten_more():
    result = cli("schedule", "--json", "-n", 4, GPT2, "--tiny")
    assert json.loads(result.stdout)["mpi_calls"] == 5 * TINY.config.layers + 10


def test_the_tiny_model_learns_its_text():
    result = cli("run", "-n", 4, GPT2, "--tiny")
    assert (result.returncode, result.stderr) == (0, "")
    assert "2 tensor x 2 data parallel" in result.stdout
    assert float(re.search(r"Last step: loss ([\d.]+)", result.stdout)[1]) < 0.5
    assert result.stdout.splitlines()[-1].startswith("Every replica ")


@pytest.fixture
def main(monkeypatch, capsys, tmp_path):
    """Runs the example in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, replicas=1):
        monkeypatch.setattr(rs, "available_replicas", lambda: replicas)
        monkeypatch.setattr(sys, "argv", ["gpt2.py", *map(str, arguments)])
        fine_tuning.main(gpt2.EXAMPLE)
        return capsys.readouterr().out

    return run


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(main, tmp_path):
    def trained_on(data):
        (tmp_path / "text").write_bytes(data)
        return main("--tiny", "--text", "text", "--length", 8, "--steps", 2, "--tokens", 2)

    plain = trained_on("a\ncafé\nb\n".encode())
    assert trained_on("a\r\ncafé\r\nb\r\n".encode("utf-8-sig")) == plain
    assert trained_on("a\ncafé\nc\n".encode()) != plain


@pytest.mark.parametrize(
    ("arguments", "replicas", "message"),
    [
        (["--tensor-parallel", 3], 3, "3 does not divide the model's 4 heads"),
        (["--tensor-parallel", 4], 6, "4 does not divide the replica count, 6"),
        (["--text", "absent"], 1, "Cannot read absent: No such file"),
        (["--text", "."], 1, "Cannot read .: Is a directory"),
        (["--text", "short", "--length", 5], 1, "it has 5 tokens, and --length 5 needs 6"),
        (["--text", "empty"], 1, "it has 0 tokens"),
        (["--text", "wide"], 1, "wide is not UTF-8"),
        (["--length", 129], 1, "--length 129 exceeds the model's 128 positions"),
        (["--prompt", "x" * 120, "--tokens", 9], 1, "120 tokens and --tokens 9 exceed"),
        (["--prompt", ""], 1, "The prompt is empty"),
    ],
)
def test_bad_input_is_named(main, tmp_path, arguments, replicas, message):
    for name, data in {"short": b"short", "empty": b"", "wide": "a".encode("utf-16")}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(models.ModelError, match=message):
        main("--tiny", *arguments, replicas=replicas)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tiny", "--batch", 0], "0 is less than 1"),
        (["--tiny", "--steps", -1], "-1 is negative"),
        (["--tiny", "--clip", "nan"], "nan is not a finite number"),
        (["--tiny", "--save", "out"], "needs a pretrained model"),
        (["--steps", 5], "give --text"),
    ],
)
def test_bad_options_are_named(main, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(*arguments)
    assert message in capsys.readouterr().err


def test_an_error_is_one_line_under_the_launcher():
    result = cli("run", GPT2, "--tiny", "--tensor-parallel", 3, ranks=3)
    message = "Error: --tensor-parallel 3 does not divide the model's 4 heads.\n"
    assert (result.returncode, result.stderr) == (1, message)


def test_only_a_pretrained_model_needs_the_extra(main, monkeypatch):
    for package in ("huggingface_hub", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    assert main("--tiny", "--steps", 0, "--tokens", 1).startswith("Every replica")
    with pytest.raises(models.ModelError, match=r"huggingface_hub.*\[models\]"):
        main()


@pytest.fixture
def folder(tmp_path):
    """The tiny model as transformers would save it, with the words "0" to "255" as its tokens."""
    pytest.importorskip("huggingface_hub")
    tokenizers = pytest.importorskip("tokenizers")
    folder = tmp_path / "model"
    folder.mkdir()
    models.save_pretrained(TINY, folder)
    (folder / "config.json").write_text(json.dumps(SETTINGS_JSON), encoding="utf-8-sig")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_model_loads_from_a_folder(main, folder):
    expected = numpy_logits(TINY.weights, [7, 8])[-1].argmax()
    printed = main("--model", folder, "--prompt", "7 8", "--tokens", 1, replicas=2)
    assert printed == f"7 8 {expected}\n"


def test_truncation_and_padding_stored_with_the_tokenizer_are_ignored(folder):
    path = str(folder / "tokenizer.json")
    stored = pytest.importorskip("tokenizers").Tokenizer.from_file(path)
    stored.enable_truncation(100)
    stored.enable_padding(length=100)
    stored.save(path)
    _, tokenizer, _ = files.load(folder)
    assert tokenizer.encode("7 8") == [7, 8]
    assert tokenizer.encode("7 8 " * 5000) == [7, 8] * 5000


def test_a_saved_model_keeps_what_it_learnt_and_is_never_overwritten(main, folder, tmp_path):
    (tmp_path / "text").write_text("1 2 3 " * 9)
    prompt = ["--prompt", "1 2", "--tokens", 4]
    tuning = ["--text", "text", "--length", 8, "--learning-rate", 0.003, "--save", "tuned"]
    assert main("--model", folder, *prompt, *tuning, replicas=4).endswith("1 2 3 1 2 3\n")
    assert main("--model", "tuned", *prompt) == "1 2 3 1 2 3\n"
    with pytest.raises(models.ModelError, match="tuned is not empty"):
        main("--model", folder, *prompt, *tuning)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_text("damaged")
    with pytest.raises(models.ModelError, match=f"Cannot read .*{name}"):
        files.load(folder)
    (folder / name).unlink()
    with pytest.raises(models.ModelError, match=f"{name}: .*No such file"):
        files.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "bert"}, "model_type is 'bert'"), ({"n_layer": 3}, "no h.2.ln_1.weight")],
)
def test_another_kind_of_model_is_refused(folder, change, message):
    (folder / "config.json").write_text(json.dumps(SETTINGS_JSON | change))
    with pytest.raises(models.ModelError, match=message):
        files.load(folder)


def test_a_mistyped_folder_is_named(folder):
    with pytest.raises(models.ModelError, match="absent' is not a folder"):
        files.load(str(folder / "absent"))
