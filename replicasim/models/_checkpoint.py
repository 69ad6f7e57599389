"""Checkpoints: one safetensors file of whole tensors."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from replicasim._support.arrays import Array, Shape
from replicasim._support.files import replacing
from replicasim.models._config import Config
from replicasim.models._errors import ModelError, reading
from replicasim.models._weights import LazyArrays, Model, check_shapes, moment_shapes, weight_shapes

FORMAT, VERSION = "replicasim-checkpoint", "1"
_FLOATS = ("F64", "F32", "F16", "BF16")


def open_tensors(path: Path) -> tuple[Any, dict[str, Shape]]:
    """A mapped safetensors file, which outlasts its path, and the shapes of its tensors."""
    import ml_dtypes  # noqa: F401  NumPy knows bfloat16 only after this import.
    from safetensors import safe_open

    file: Any = safe_open(path, "numpy")
    return file, {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def check_floats(file: Any, name: str) -> None:
    """Quantised weights mean nothing without their scales."""
    if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
        raise ModelError(f"its {name} is {dtype}, and must be one of {', '.join(_FLOATS)}.")


def _checksum(data: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(data, np.float32).data)


def write_tensors(path: Path, tensors: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Replace `path` at once, and only when the new file is whole on the disk."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays = {name: np.ascontiguousarray(data, np.float32) for name, data in tensors.items()}
    try:
        with replacing(path) as draft:
            save_file(arrays, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
    except (OSError, SafetensorError) as cause:
        raise ModelError(f"Cannot write {path}: {getattr(cause, 'strerror', cause)}") from None


def save_checkpoint(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the config, weights and optimiser state. A crash leaves an older file as it was."""
    tensors = {**model.weights, **model.moments}
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "config": json.dumps(asdict(model.config), default=np.generic.item),
        "steps": str(model.steps),
        "checksums": json.dumps({name: _checksum(data) for name, data in tensors.items()}),
    }
    write_tensors(Path(path), tensors, metadata)


def load_checkpoint(path: str | os.PathLike[str]) -> Model:
    """The model that `save_checkpoint` wrote. It resumes under any plan."""
    with reading(Path(path)):
        if Path(path).is_dir():
            raise ModelError("it is a folder. For a hub model, use load_pretrained.")
        file, shapes = open_tensors(Path(path))
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ModelError("it is not a checkpoint. For a hub model, use load_pretrained.")
        if metadata.get("version") != VERSION:
            raise ModelError(
                f"it has version {metadata.get('version')}, and this release reads {VERSION}."
            )
        try:
            config, steps = Config(**json.loads(metadata["config"])), int(metadata["steps"])
            checksums = dict(json.loads(metadata.get("checksums", "{}")))
        except (KeyError, TypeError, ValueError) as cause:
            raise ModelError(f"its metadata is damaged: {cause}") from None
        weights, moments = weight_shapes(config), moment_shapes(config)
        if shapes.keys().isdisjoint(moments):
            moments = {}
        check_shapes(shapes, weights | moments)
        for name in shapes:
            check_floats(file, name)

    def read(name: str) -> Array:
        data: Array = file.get_tensor(name)
        if name in checksums and checksums[name] != _checksum(data):
            raise ModelError(f"Cannot read {path}: its {name} has changed since it was saved.")
        return data

    return Model(config, LazyArrays(weights, read), LazyArrays(moments, read), steps)
