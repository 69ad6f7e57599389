"""A program as bytes, for ranks that do not have the user's files."""

import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType

import cloudpickle

from replicasim._compiler.pipeline import collector_paused
from replicasim._compiler.program import Program, walk
from replicasim._runtime.report import describe
from replicasim._source import is_internal
from replicasim.errors import ProgramError

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def pack(program: Program) -> bytes:
    """Pickle a program, with the code of any op that the script or a file beside it defines."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _users_modules() if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with collector_paused():
            packed: bytes = cloudpickle.dumps(program)
        return packed
    except (pickle.PicklingError, TypeError) as cause:
        step = next(step for step in walk(program.steps) if not _can_pickle(step.op))
        raise ProgramError(f"{describe(step)} cannot be sent to the replicas: {cause}.") from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError):
        return False
    return True


def _users_modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module.__name__ == name:
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and not file.startswith(_INSTALLED) and not is_internal(file):
                yield module
