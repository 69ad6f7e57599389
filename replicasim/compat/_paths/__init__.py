"""The module paths that exist only because PopXL has them, such as `replicasim.tensor`.

Each is another name for a private module, which is imported when a program first asks for it.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from replicasim import ops

_HERE = (
    *("context", "graph", "ir", "random_seed", "remote_buffer", "replica_grouping"),
    *("streams", "tensor", "testing"),
)
PATHS = {f"replicasim.{name}": f"{__name__}.{name}" for name in _HERE} | {
    "replicasim.fp8_utils": "replicasim._ir.float8",
    "replicasim.module": "replicasim._ir.module",
    "replicasim.utils": "replicasim._ir.host_data",
    "replicasim.ops.call": "replicasim.ops._control.call",
    "replicasim.ops.conditional": "replicasim.ops._control.conditional",
    "replicasim.ops.conv": "replicasim.ops._nn.conv",
    "replicasim.ops.negative_log_likelihood": "replicasim.ops._nn.negative_log_likelihood",
}

if TYPE_CHECKING:
    from replicasim._ir import float8, host_data
    from replicasim._ir import module as module

    fp8_utils, utils = float8, host_data
else:

    def __getattr__(name):
        if (path := f"replicasim.{name}") not in PATHS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return load(path)


def load(path: str) -> ModuleType:
    """The module behind one of these paths."""
    sys.modules[path] = import_module(PATHS[path])
    return sys.modules[path]


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # The base class of loaders is slow to import, and adds nothing that is needed.
        return ModuleSpec(name, self) if name in PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Replace the empty module. An import returns whatever `sys.modules` then holds."""
        load(module.__name__)


class _Package(ModuleType):
    """A package with such paths under it."""

    def __setattr__(self, name: str, value: object) -> None:
        # An import binds the module on its package, where it would hide a function such as `call`.
        path = f"{self.__name__}.{name}"
        if path not in PATHS or value is not sys.modules.get(path):
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        return load(path) if path in PATHS else vars(self)["__getattr__"](name)

    def __reduce__(self) -> tuple[object, ...]:
        # A user's op may refer to the package, and cloudpickle knows only plain modules.
        return import_module, (self.__name__,)


sys.meta_path.append(_Finder())
sys.modules["replicasim"].__class__ = ops.__class__ = _Package
