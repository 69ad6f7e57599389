"""Ways to change what PyTorch's modules and classes do."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from replicasim._support.source import is_own


def is_outsider(frame: FrameType) -> bool:
    """Whether this is the script's code or a library's, and not PyTorch's or ours."""
    package = (frame.f_globals.get("__name__") or "").partition(".")[0]
    return package not in ("torch", "replicasim")


def is_users(frame: FrameType) -> bool:
    return is_own(frame.f_code.co_filename)


def answer(
    module: ModuleType, answers: Mapping[str, Any], whom: Callable[[FrameType], bool] = is_outsider
) -> None:
    """Give these in place of the module's attributes, but only to some code."""
    real, given = vars(module), dict(answers)

    def get(name: str, _: ModuleType) -> Any:
        return given[name] if whom(sys._getframe(1)) else real[name]

    def put(name: str, _: ModuleType, value: Any) -> None:
        given[name] = real[name] = value

    names = answers.keys() & real.keys()
    members = {name: property(partial(get, name), partial(put, name)) for name in names}
    module.__class__ = type(type(module).__name__, (type(module),), members)


def adapt(kind: Any, change: Callable[[dict[str, Any]], object]) -> None:
    """Have `change` edit the arguments, by name, of each new instance of the class."""
    init = kind.__init__
    signature = inspect.signature(init)

    @wraps(init)
    def adapted(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        change(bound.arguments)
        init(*bound.args, **bound.kwargs)

    kind.__init__ = adapted


def once_imported(name: str, change: Callable[[Any], object]) -> None:
    """Change a module that takes too long to import for the scripts that do not need it."""
    if name in sys.modules:
        change(sys.modules[name])
        return

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(wanted, path) if wanted == name else None
            if spec:
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (load(module), change(module))
            return spec  # type: ignore[no-any-return]

    sys.meta_path.insert(0, Finder())


def returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
