"""Running a script in this process, as Python itself would."""

import builtins
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType

from replicasim._support.source import is_installed


def run_as_main(name: str, source: bytes, args: Sequence[str]) -> None:
    """Run the script that was read from the path `name`. It stays `__main__` afterwards."""
    path, module = os.path.abspath(name), ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __builtins__=builtins, __loader__=loader, __cached__=None)
    sys.modules["__main__"] = module
    sys.argv = [name, *args]
    sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(path))]
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def flush_each_line() -> None:
    """A launcher gives the script a pipe, not a terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


@contextmanager
def afresh() -> Iterator[None]:
    """Afterwards forget the user's own modules, which may have kept the replica count."""
    before, path = set(sys.modules), list(sys.path)
    try:
        with chdir("."):
            yield
    finally:
        sys.path[:] = path
        _forget_own_modules(before)


def _forget_own_modules(before: set[str]) -> None:
    files = {name: getattr(sys.modules[name], "__file__", "") for name in set(sys.modules) - before}
    own = [n for n, f in files.items() if str(f).endswith(".py") and not is_installed(f)]
    for name in own:
        module, (package, _, member) = sys.modules.pop(name), name.rpartition(".")
        # A folder without an `__init__.py` stays imported, and would still hold the old module.
        if package not in own and vars(sys.modules.get(package, sys)).get(member) is module:
            delattr(sys.modules[package], member)
