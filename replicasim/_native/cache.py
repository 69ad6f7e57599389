"""Machine code that is kept on disk, so that each kernel is compiled once on a machine."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from replicasim._native.kernel import AnyKernel
from replicasim._native.processor import InstructionSet

# In this version, a file is the SHA-256 of its name and its code, then the code.
_FOLDER = "kernels-1"
_DIGEST_BYTES = 32


def code_for(kernels: Iterable[AnyKernel], instructions: InstructionSet) -> dict[AnyKernel, bytes]:
    return {kernel: _code(kernel, instructions) for kernel in kernels}


def _code(kernel: AnyKernel, instructions: InstructionSet) -> bytes:
    name = hashlib.sha256(f"{_generator()} {instructions.name} {kernel}".encode()).hexdigest()
    path = _folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(name, code := stored[_DIGEST_BYTES:]):
            return code

    from replicasim._native.compiler import machine_code

    code = machine_code(kernel, instructions)
    # The cache only saves time. A file that is cut short fails its checksum, and is written again.
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(_sealed(name, code))
    return code


def _sealed(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("REPLICASIM_CACHE") or os.path.join(caches, "replicasim")
    return Path(os.path.expanduser(chosen), _FOLDER)


@cache
def _generator() -> str:
    """It changes with this package's source, so that no release runs another's code."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
