"""Telling a script for `torchrun` from a PopXL script, without running it or importing torch."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from replicasim._support.source import is_installed

_POPXL = ("replicasim", "popxl", "popxl_addons", "popart", "popdist")
# What distributes a PyTorch script, or ties it to GPUs.
_DISTRIBUTED = (
    *("torch.distributed.", "torch.nn.parallel.", "torch.cuda.", "torch.accelerator."),
    *("accelerate.", "transformers.Trainer.", "transformers.Seq2SeqTrainer.", "trl."),
    *("lightning.", "pytorch_lightning."),
)


def is_torch_script(path: str, source: bytes) -> bool:
    """Whether the script, with the user's modules that it imports, is for several GPUs.

    One that imports PopXL or replicasim anywhere is a PopXL script, whatever else it uses.
    `replicasim.torch` is the exception.
    """
    script = Path(os.path.realpath(path))
    own = [Path(folder) for folder in sys.path if not is_installed(os.path.join(folder, ""))]
    pending, seen, distributed = [(script, source)], {script}, False
    while pending:
        file, text = pending.pop()
        for level, name in _names_in(text):
            if not level and f"{name}.".startswith("replicasim.torch."):
                distributed = True
                continue
            if not level and name.partition(".")[0] in _POPXL:
                return False
            distributed |= not level and f"{name}.".startswith(_DISTRIBUTED)
            folders = file.parents[level - 1 : level] if level else [script.parent, *own]
            for module in set(_files_of(name, folders)) - seen:
                seen.add(module)
                pending.append((module, module.read_bytes()))
    return distributed


def _names_in(source: bytes) -> Iterator[tuple[int, str]]:
    """What the code imports, or takes from `torch`, each with its number of leading dots."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        # Python reports it, if the file is ever run.
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{alias.name}".lstrip(".")) for alias in names)
            case ast.Attribute(value=ast.Name(id="torch" | "transformers" as package), attr=name):
                yield 0, f"{package}.{name}"


def _files_of(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The files that importing this dotted name from these folders could run."""
    for folder in folders:
        for part in name.split("."):
            candidates = folder / f"{part}.py", folder / part / "__init__.py"
            yield from (f for f in candidates if os.path.isfile(f) and os.access(f, os.R_OK))
            folder = folder / part
