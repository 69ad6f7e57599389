"""The errors for the parts of PopXL and PopART that have no counterpart here."""

from collections.abc import Callable
from typing import Any, NoReturn


def explanation(name: str) -> str:
    return (
        f"replicasim does not have {name}. It provides PopXL's public interface, but not the "
        "internals of PopXL and PopART. See docs/differences.md."
    )


def refuse(name: str) -> NoReturn:
    # An AttributeError, so that hasattr, pickle and pytest can look without harm.
    raise AttributeError(explanation(name))


def refusing(owner: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""
    return lambda name: refuse(f"{owner}.{name}")


class MissingAttribute:
    """A class attribute that cannot be read, though a subclass or an instance may replace it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> NoReturn:
        refuse(self._name)


class _Unusable(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(explanation(f"popart.{cls.__name__}"))

    def __getattr__(cls, name: str) -> NoReturn:
        refuse(f"popart.{cls.__name__}.{name}")


def unusable_class(name: str, *methods: str) -> type:
    """A class of `popart` that can be imported, subclassed and patched, but has no instances."""

    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(explanation(f"popart.{name}"))

    return _Unusable(name, (), dict.fromkeys(methods, method) | {"__module__": "popart"})
