"""A checkpoint's files. docs/reference/addons.md describes the format."""

import contextlib
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replicasim._ir.variables import Variable
from replicasim._support.arrays import Array

VERSION = 1
MODEL, STATE, DATALOADER = "model", "session_info.json", "dataloader.bin"
# It gives the version, and lists the files, so that no other file is ever deleted.
_MANIFEST = "checkpoint.json"


def write(
    folder: Path,
    values: Mapping[str, tuple[Variable, Array]],
    state: Mapping[str, Any],
    save_dataloader: Callable[[str], object] | None,
) -> None:
    """Write a checkpoint. One that is in the folder is replaced only once all has been written."""
    older = _listed_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        staged = Path(name)
        (staged / STATE).write_text(json.dumps(state, default=_plain), "utf-8")
        files = [_write_value(staged, path, *value) for path, value in values.items()]
        files = [*dict.fromkeys(files), STATE]
        own = files + [DATALOADER] * bool(save_dataloader)
        (staged / _MANIFEST).write_text(json.dumps({"version": VERSION, "files": own}), "utf-8")
        if save_dataloader:
            save_dataloader(str(folder / DATALOADER))
        for file in *files, _MANIFEST:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (staged / file).replace(folder / file)
    _remove(folder, set(older).difference(own))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"session_state is saved as JSON, which cannot hold {value!r}.")
    return value.tolist()


def _write_value(folder: Path, path: str, variable: Variable, data: Array) -> str:
    is_raw = variable._memmap_arr is not None
    name = f"{MODEL}/{variable.name}.npy" if is_raw else f"{MODEL}/{path}.npz"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if is_raw:
        data.tofile(folder / name)
        return name
    # `np.savez` takes the key as a keyword, so it would fail for a variable called "file".
    with (
        zipfile.ZipFile(folder / name, "w") as archive,
        archive.open(f"{path}.npy", "w", force_zip64=True) as member,
    ):
        np.save(member, data, allow_pickle=False)
    return name


def delete(folder: Path) -> None:
    """Delete a checkpoint's own files, and its folder if that leaves it empty."""
    _remove(folder, [*_listed_files(folder), _MANIFEST])


def _remove(folder: Path, files: Iterable[str]) -> None:
    for file in map(Path, files):
        (folder / file).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in file.parents:
                (folder / parent).rmdir()


def _manifest(folder: Path) -> dict[str, Any]:
    """Refuses a later version. `popxl_addons` writes no manifest, and its format is version 1."""
    manifest = _read_json(folder / _MANIFEST, {"version": 1})
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{folder} is a checkpoint of version {manifest.get('version')!r}, and this release "
            f"knows versions up to {VERSION}. Upgrade replicasim."
        )
    return manifest


def _listed_files(folder: Path) -> list[str]:
    files = _manifest(folder).get("files", [])
    return [f for f in files if not Path(f).is_absolute() and ".." not in Path(f).parts]


def _read_json(file: Path, default: dict[str, Any]) -> dict[str, Any]:
    if not file.exists():
        return default
    try:
        found = json.loads(file.read_bytes())
    except ValueError as cause:
        raise ValueError(f"{file} is not valid JSON: {cause}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{file} must hold a JSON object.")
    return found


class Checkpoint:
    """A folder to be read: `arrays` are its files by path, and `raw` those by variable name."""

    def __init__(self, folder: Path) -> None:
        if not ((folder / MODEL).is_dir() or (folder / STATE).is_file()):
            raise FileNotFoundError(f"There is no checkpoint in {folder}.")
        _manifest(folder)
        self.folder = folder
        self.arrays, self.raw = self._files(".npz"), self._files(".npy")

    def _files(self, suffix: str) -> dict[str, Path]:
        model = self.folder / MODEL
        found = sorted(model.rglob(f"*{suffix}"))
        return {file.relative_to(model).as_posix().removesuffix(suffix): file for file in found}

    def state(self) -> dict[str, Any]:
        return _read_json(self.folder / STATE, {"steps": 0})

    def value(self, path: str, variable: Variable) -> Array:
        dtype, shape = variable.dtype.as_numpy(), variable.shape_on_host
        wanted = f"variable '{variable.name}' is {variable.dtype.name} {shape} on the host"
        if path not in self.arrays:
            file = self.raw[variable.name]
            if (size := file.stat().st_size) != variable._host.spec.nbytes:
                raise ValueError(f"{file} holds {size} bytes, but {wanted}.")
            return np.memmap(file, dtype, "r", shape=shape)
        file = self.arrays[path]
        try:
            with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
                array: Array = archive[path]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as cause:
            raise ValueError(f"{file} does not hold a plain array '{path}': {cause}") from None
        # NumPy's format records bfloat16 only as two bytes.
        if variable.dtype.name == "bfloat16" and array.dtype == "V2":
            array = array.view(dtype)
        if (array.dtype, array.shape) != (dtype, shape):
            raise ValueError(f"{file} holds {array.dtype} {array.shape}, but {wanted}.")
        return array
