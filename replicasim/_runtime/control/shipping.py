"""A program as bytes, for ranks that do not have the user's files."""

import pickle
import sys
from collections.abc import Callable
from functools import cache
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from replicasim._program.program import Program, walk
from replicasim._runtime.execute.report import describe
from replicasim._support.garbage import collector_paused
from replicasim._support.source import is_installed
from replicasim.errors import ProgramError


class _Outside(NamedTuple):
    """What this process has imported from outside Python's own folders."""

    # The user's modules are pickled and sent to the ranks.
    users_modules: list[ModuleType]
    # The ranks import libraries themselves, from these folders.
    library_folders: list[str]


class _Call:
    """Unpickles as the result of a call. The arguments are unpickled first, in order."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def pack(program: Program) -> bytes:
    """Pickle a program, with the code of any op that the script or a file beside it defines."""
    # The ranks import this module to unpickle, and most programs need no more than `pickle`.
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    outside = _outside_imports()
    modules = [module for module in outside.users_modules if module.__name__ not in registered]
    shipment = _Call(_last, _Call(_extend_path, outside.library_folders), program)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with collector_paused():
            packed: bytes = cloudpickle.dumps(shipment)
        return packed
    except (pickle.PicklingError, TypeError) as cause:
        culprits = (describe(step) for step in walk(program.steps) if not _can_pickle(step.op))
        culprit = next(culprits, "The program")
        raise ProgramError(f"{culprit} cannot be sent to the replicas: {cause}.") from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _extend_path(folders: list[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]


def _last(*values: object) -> object:
    return values[-1]


def _can_pickle(value: object) -> bool:
    import cloudpickle

    try:
        cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError):
        return False
    return True


def library_folders() -> list[str]:
    """Where this process found libraries through PYTHONPATH, a .pth file or `sys.path`."""
    return _outside_imports().library_folders


def _outside_imports() -> _Outside:
    files = {
        name: (module, file)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and (file := vars(module).get("__file__") or "")
        and not is_installed(file)
        and module.__name__ == name
    }
    # Compiled code cannot be sent, so its package is a library even if no installer recorded it.
    suffixes = tuple(machinery.EXTENSION_SUFFIXES)
    compiled = {name.split(".")[0] for name, (_, file) in files.items() if file.endswith(suffixes)}
    users_modules, folders = [], set()
    for name, (module, file) in files.items():
        path, depth = Path(file).absolute(), name.count(".") + ("__path__" in vars(module))
        folder = path.parents[min(depth, len(path.parents) - 1)]
        recorded = str(path.relative_to(folder)) in _installed_files(folder)
        if recorded or name.split(".")[0] in compiled:
            folders.add(folder)
        elif file.endswith(".py"):
            users_modules.append(module)
    searched = (Path(entry).absolute() for entry in sys.path)
    return _Outside(users_modules, [str(folder) for folder in searched if folder in folders])


@cache
def _installed_files(folder: Path) -> frozenset[str]:
    """What an installer put in the folder. A project's own egg-info has no such record."""
    # Slow to import, and only the host asks.
    from importlib import metadata

    records = (found.read_text("RECORD") for found in metadata.distributions(path=[str(folder)]))
    return frozenset(line.split(",")[0] for text in records for line in (text or "").splitlines())
