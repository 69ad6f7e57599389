"""GPT-2's weights and tokenizer: from the Hugging Face hub, from a folder, or small and random."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CONFIG, TOKENIZER, WEIGHTS = FILES = "config.json", "tokenizer.json", "model.safetensors"

# Settings that would change the network, with the only value that gpt2_model.py builds.
FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class InputError(Exception):
    """Something that the user can fix. The message says it all, so it needs no traceback."""


class Config(NamedTuple):
    """The model's sizes, named as in config.json."""

    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    vocab_size: int
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = None


class Model(NamedTuple):
    """A whole model on the host. It does not depend on the replica count."""

    config: Config
    weights: dict[str, np.ndarray]
    tokenizer: Any
    folder: Path | None = None


class ByteTokenizer:
    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")


class TrainedTokenizer:
    def __init__(self, tokenizer):
        # tokenizer.json keeps the settings of whoever saved it, which would cut or pad our text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

    def encode(self, text):
        return self._tokenizer.encode(text).ids

    def decode(self, tokens):
        return self._tokenizer.decode(tokens)


def weight_shapes(config):
    width = config.n_embd
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    parts = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()}
    shapes = {"wte.weight": (config.vocab_size, width), "wpe.weight": (config.n_positions, width)}
    for name, shape in (parts | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def tiny(seed=0):
    """A small random model whose tokens are bytes."""
    config = Config(n_layer=2, n_head=4, n_embd=64, n_positions=128, vocab_size=256)
    rng = np.random.default_rng(seed)
    weights = {}
    for name, shape in weight_shapes(config).items():
        is_norm_scale = len(shape) == 1 and name.endswith(".weight")
        weights[name] = rng.normal(1 if is_norm_scale else 0, 0.05, shape).astype(np.float32)
    return Model(config, weights, ByteTokenizer())


def load(source):
    """The model in the folder `source`, or else the one of that name on the hub."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise InputError(
            f"A pretrained model needs the package {error.name}. "
            "Run pip install '.[gpt2]' in the clone, or use --tiny."
        ) from None

    if Path(source).is_dir():
        paths = {name: Path(source, name) for name in FILES}
    else:
        try:
            paths = {name: Path(hf_hub_download(source, name)) for name in FILES}
        except (OSError, ValueError) as error:
            raise InputError(
                f"{source!r} is not a folder, and the hub did not give it: {error}"
            ) from None

    def read(name, reader):
        try:
            return reader(str(paths[name]))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"Cannot read {paths[name]}: {error}") from None

    config = read(CONFIG, read_config)
    weights = read(WEIGHTS, lambda path: checked_weights(load_file(path), config))
    tokenizer = TrainedTokenizer(read(TOKENIZER, Tokenizer.from_file))
    return Model(config, weights, tokenizer, paths[CONFIG].parent)


def read_config(path):
    settings = json.loads(Path(path).read_bytes())
    for name, value in FIXED_SETTINGS.items():
        if settings.get(name, value) != value:
            raise ValueError(f"its {name} is {settings[name]!r}, and only {value!r} is supported.")
    return Config(**{name: settings[name] for name in Config._fields if name in settings})


def checked_weights(stored, config):
    stored = {name.removeprefix("transformer."): data for name, data in stored.items()}
    shapes = weight_shapes(config)
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            raise ValueError(f"it has no {name} of shape {shape}, which {CONFIG} calls for.")
    return {name: stored[name].astype(np.float32, copy=False) for name in shapes}


def make_empty_folder(folder):
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    if any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Save to a new folder.")


def save(model, folder):
    """Write a model that came from `load` so that `load`, or transformers, can read it."""
    from safetensors.numpy import save_file

    save_file(model.weights, folder / WEIGHTS, metadata={"format": "pt"})
    for name in (CONFIG, TOKENIZER):
        shutil.copyfile(model.folder / name, folder / name)
