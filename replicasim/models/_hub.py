"""Models as transformers stores them, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replicasim._support.arrays import Array, Shape
from replicasim.models._checkpoint import check_floats, open_tensors, write_tensors
from replicasim.models._config import Config
from replicasim.models._errors import ModelError, reading
from replicasim.models._hub_config import config_from
from replicasim.models._weights import (
    OUTPUT,
    TOKENS,
    LazyArrays,
    Model,
    check_shapes,
    weight_shapes,
)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_GPT2 = {
    TOKENS: "wte.weight",
    "embedding.positions": "wpe.weight",
    "head.norm": "ln_f",
    "layers": "h",
    "attention_norm": "ln_1",
    **dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_LLAMA = {
    TOKENS: "embed_tokens.weight",
    "head.norm": "norm",
    "layers": "layers",
    "attention_norm": "input_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    "mlp_norm": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "router": "block_sparse_moe.gate",
}
_HEAD = "lm_head.weight"
_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
# What transformers puts before every name but the output matrix's, if the model has a head.
_PREFIX = {"gpt": "transformer.", "llama": "model."}
# Older files also hold masks and frequencies, which follow from the config.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class _Stored(NamedTuple):
    """Where transformers keeps one of our weights."""

    # One tensor, or one for each expert.
    names: list[str]
    transposed: bool = False
    # Which third of the last axis: GPT-2 keeps queries, keys and values side by side.
    third: int | None = None

    def shape(self, ours: Shape) -> Shape:
        shape = ours[-2:][::-1] if self.transposed else ours
        return shape if self.third is None else (*shape[:-1], 3 * shape[-1])


def _stored(config: Config, name: str) -> _Stored:
    is_gpt = config.family == "gpt"
    names = (_GPT2 if is_gpt else _LLAMA) | {OUTPUT: _HEAD}
    if name in names:
        return _Stored([names[name]])
    module, kind = name.rsplit(".", 1)
    if module in names:
        return _Stored([f"{names[module]}.{kind}"])
    _, layer, module = module.split(".")
    prefix = f"{names['layers']}.{layer}"
    if config.experts and module in _EXPERTS:
        experts = (f"{prefix}.block_sparse_moe.experts.{e}" for e in range(config.experts))
        return _Stored([f"{expert}.{_EXPERTS[module]}.weight" for expert in experts], True)
    third = {"query": 0, "key": 1, "value": 2}.get(module) if is_gpt else None
    transposed = not is_gpt and not module.endswith("norm")
    return _Stored([f"{prefix}.{names[module]}.{kind}"], transposed, third)


def _file(source: str | os.PathLike[str], name: str) -> Path:
    if Path(source).is_dir():
        return Path(source, name)
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError:
        raise ModelError(
            f"{str(source)!r} is not a folder, and a model from the hub needs the package "
            "huggingface_hub. Run pip install '.[models]' in the clone."
        ) from None
    try:
        return Path(hf_hub_download(str(source), name))
    except (OSError, ValueError) as cause:
        raise ModelError(
            f"{str(source)!r} is not a folder, and the hub did not give its {name}: {cause}"
        ) from None


def load_config(source: str | os.PathLike[str]) -> Config:
    """The config of a GPT-2, Llama, Mistral or Mixtral: from a file, a folder, or else the hub."""
    is_file = Path(source).is_file() or Path(source).suffix == ".json"
    path = Path(source) if is_file else _file(source, CONFIG)
    with reading(path):
        return config_from(json.loads(path.read_bytes()))


def _weight_files(source: str | os.PathLike[str]) -> list[Path]:
    """The one file of weights, or else those that the index lists."""
    try:
        single = _file(source, WEIGHTS)
    except ModelError:
        pass
    else:
        if single.exists() or not single.with_name(INDEX).exists():
            return [single]
    index = _file(source, INDEX)
    with reading(index):
        listing = json.loads(index.read_bytes())
        if not isinstance(listing, dict) or not isinstance(listing.get("weight_map"), dict):
            raise ModelError("it has no weight_map.")
    return [_file(source, name) for name in sorted(set(map(str, listing["weight_map"].values())))]


def load_pretrained(source: str | os.PathLike[str]) -> Model:
    """The model in a folder, or else on the hub. Each weight is read when it is needed."""
    config, paths = load_config(source), _weight_files(source)
    readers: dict[str, Callable[[], Array]] = {}
    found: dict[str, Shape] = {}
    for path in paths:
        with reading(path):
            file, stored_shapes = open_tensors(path)
            for key, shape in stored_shapes.items():
                if not (name := key.removeprefix(_PREFIX[config.family])).endswith(_DERIVED):
                    check_floats(file, key)
                    readers[name], found[name] = partial(file.get_tensor, key), shape
    # Some files hold a tied matrix under both of its names.
    twice = config.tied and found.pop(_HEAD, None) is not None

    shapes = weight_shapes(config)
    places = {name: _stored(config, name) for name in shapes}
    with reading(paths[0] if len(paths) == 1 else paths[0].parent):
        check_shapes(found, {k: p.shape(shapes[n]) for n, p in places.items() for k in p.names})

    def read(name: str) -> Array:
        place = places[name]
        data = np.stack([readers[stored]() for stored in place.names])
        if twice and name == TOKENS and not np.array_equal(data[0], readers[_HEAD](), True):
            raise ModelError(
                f"Cannot read {source}: its {_HEAD} differs from its embedding, to which the "
                f"config ties it. Set tie_word_embeddings to false in {CONFIG}."
            )
        if place.third is not None:
            data = np.split(data, 3, axis=-1)[place.third]
        data = data.swapaxes(1, 2) if place.transposed else data
        return np.ascontiguousarray(data, np.float32).reshape(shapes[name])

    return Model(config, LazyArrays(shapes, read))


def save_pretrained(model: Model, folder: str | os.PathLike[str]) -> None:
    """Write `model.safetensors` in a folder, as transformers names and shapes the weights.

    With the model's `config.json` beside it, `load_pretrained` and transformers can read it.
    """
    parts: dict[str, list[Array]] = {}
    for name, shape in weight_shapes(model.config).items():
        place, data = _stored(model.config, name), np.asarray(model.weights[name])
        prefix = "" if name == OUTPUT else _PREFIX[model.config.family]
        for key, part in zip(place.names, data if len(shape) == 3 else [data], strict=True):
            parts.setdefault(prefix + key, []).append(part.T if place.transposed else part)
    tensors = {key: np.concatenate(thirds, axis=-1) for key, thirds in parts.items()}
    write_tensors(Path(folder, WEIGHTS), tensors, {"format": "pt"})
