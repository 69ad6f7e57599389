"""A model and its tokenizer: from the Hugging Face hub, from a folder, or small and random."""

import shutil
from pathlib import Path

from replicasim import models
from replicasim.models import ModelError

CONFIG, TOKENIZER = "config.json", "tokenizer.json"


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


def tiny(config, seed=0):
    """As `load`, for a random model whose tokens are bytes."""
    return models.Model.random(config, seed, std=0.05), ByteTokenizer(), None


def load(source):
    """The model in the folder `source`, or else on the hub, with its tokenizer and its folder."""
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise ModelError(
            f"A pretrained model needs the package {error.name}. "
            "Run pip install '.[models]' in the clone, or use --tiny."
        ) from None

    model, path = models.load_pretrained(source), Path(source, TOKENIZER)
    try:
        if not Path(source).is_dir():
            path = Path(hf_hub_download(source, TOKENIZER))
        return model, TrainedTokenizer(Tokenizer.from_file(str(path))), path.parent
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"Cannot read {path}: {error}") from None


def make_empty_folder(folder):
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    if any(folder.iterdir()):
        raise ModelError(f"{folder} is not empty. Save to a new folder.")


def save(model, source, folder):
    """Write a model that came from the folder `source`, for `load` or transformers to read."""
    models.save_pretrained(model, folder)
    for name in (CONFIG, TOKENIZER):
        shutil.copyfile(source / name, folder / name)
