"""`popxl_addons` and its module paths, which are imported only when a program asks for them."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_ALIAS, _PACKAGE = "popxl_addons", "replicasim.addons"


def load(alias: str = _ALIAS) -> None:
    """Import the module behind an alias, and give every module loaded so far its alias."""
    importlib.import_module(alias.replace(_ALIAS, _PACKAGE, 1))
    # An import that finds its module here binds nothing on the parent, so a function that shares
    # its module's name, such as `transforms.autodiff`, stays a function.
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_PACKAGE}."):
            sys.modules[name.replace(_PACKAGE, _ALIAS, 1)] = module


class _Finder(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _ALIAS:
            return None
        found = importlib.util.find_spec(name.replace(_ALIAS, _PACKAGE, 1))
        return found and ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        """Replace the empty module. An import returns whatever `sys.modules` then holds."""
        load(module.__name__)


FINDER = _Finder()
