"""The modules that `import popxl`, `popxl_addons`, `popart` and `popdist` find."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import replicasim
from replicasim import ops, transforms
from replicasim.compat import _addons, _missing, _paths, _patterns, _popart, _popdist

_PACKAGES = {"popxl": replicasim, "popart": _popart, "popdist": _popdist}
# These have no alias, so that a PopXL program does not pay for importing them.
_NOT_IN_POPXL = ("addons", "compat", "models", "planning")
# Programs often import these without using them, so only a name taken from one is an error.
_EMPTY_MODULES = ("popart._internal", "popart._internal.ir")
_LOCATION_TYPES = (
    *("ExecutionContext", "ReplicatedTensorSharding"),
    *("TensorLocation", "TensorStorage", "TileSet"),
)
# Modules that install these packages as they are imported.
_STUBS = str(Path(__file__).with_name("_stubs"))


def register() -> None:
    sys.modules.update(_PACKAGES)
    for name, module in public_modules().items():
        sys.modules[_alias(name)] = module
    # PopXL has a module for each op, which often holds its relatives too.
    for package in (ops, ops.collectives, transforms):
        for name in package.__all__:
            # Looking at an export would import it. Those in lower case are functions or modules.
            if name.islower():
                _add_module(f"{_alias(package.__name__)}.{name}", package, package.__all__)
    locations = _add_module("popxl.tensorlocation", replicasim, _LOCATION_TYPES)
    vars(replicasim)["tensorlocation"] = locations
    for name in _EMPTY_MODULES:
        if name not in sys.modules:
            parent, _, child = name.rpartition(".")
            sys.modules[name] = _empty_package(name)
            setattr(sys.modules[parent], child, sys.modules[name])
    sys.modules["popart._internal.ir.patterns"] = _patterns
    vars(sys.modules["popart._internal.ir"])["patterns"] = _patterns
    if _REFUSER not in sys.meta_path:
        sys.meta_path[:0] = _REFUSER, _addons.FINDER
    # A child that multiprocessing spawns gets our path, but not our modules. The first entry is
    # the script's.
    if _STUBS not in sys.path:
        sys.path.insert(1, _STUBS)


def public_modules() -> dict[str, ModuleType]:
    own = {module.__name__: module for module in _public_modules(replicasim)}
    return own | {path: _paths.load(path) for path in _paths.PATHS}


def _alias(name: str) -> str:
    return "popxl" + name.removeprefix("replicasim")


def _add_module(name: str, source: ModuleType, names: Sequence[str]) -> ModuleType:
    """Return the module of this name. If there is none, make it from these names in `source`."""
    if name not in sys.modules:

        def look_up(key: str) -> object:
            if key not in names:
                raise AttributeError(f"module {name!r} has no attribute {key!r}")
            return getattr(source, key)

        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name]).update(__getattr__=look_up, __all__=names, __dir__=lambda: names)
    return sys.modules[name]


def _public_modules(package: ModuleType) -> Iterator[ModuleType]:
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_") and found.name not in _NOT_IN_POPXL:
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            yield module
            if found.ispkg:
                yield from _public_modules(module)


def _empty_package(name: str) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module)["__getattr__"] = _missing.refusing(name)
    return module


class _Refuser:
    """Explains the import of any other module under those packages."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # `from popart import X` asks for X under the module's own name.
        for alias in ("popart", "popdist"):
            name = name.replace(f"{_PACKAGES[alias].__name__}.", f"{alias}.")
        package, _, rest = name.partition(".")
        if rest and package in _PACKAGES:
            raise ModuleNotFoundError(_missing.explanation(name))


_REFUSER = _Refuser()
