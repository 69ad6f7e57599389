"""Variables' values as files of raw bytes."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from replicasim._ir.spec import TensorSpec
from replicasim._runtime.launch.start import on_first_instance
from replicasim._support.arrays import Array
from replicasim._support.files import replacing


def mapped(
    path: Path, spec: TensorSpec, fill: Callable[[], Array] | None, read_only_if_exists: bool
) -> Array:
    """A memory map of `path`. If that is missing, instance 0 makes it from `fill`, or of zeros."""
    existed, dtype = path.exists(), spec.dtype.as_numpy()
    on_first_instance(
        f"the memory map {path.name}", lambda: None if existed else _write(path, spec, fill)
    )
    if (size := path.stat().st_size) != spec.nbytes:
        raise ValueError(
            f"{path} holds {size} bytes, but its variable is {spec}, which takes {spec.nbytes}. "
            "Delete the file, or choose another memmap_dir."
        )
    return np.memmap(
        path, dtype, "r" if existed and read_only_if_exists else "r+", shape=spec.shape
    )


def _write(path: Path, spec: TensorSpec, fill: Callable[[], Array] | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        if fill:
            fill().tofile(draft)
        else:
            os.truncate(draft, spec.nbytes)
