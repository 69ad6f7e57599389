"""Writing a file so that a reader sees all of it or none."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file to write, which takes the place and the mode of `path` unless the block raises."""
    with tempfile.TemporaryDirectory(prefix=".replicasim-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        # Noted now, since safetensors makes a file that only its owner can read.
        mode = (path if path.is_file() else draft).stat().st_mode
        yield draft
        draft.chmod(mode)
        draft.replace(path)
