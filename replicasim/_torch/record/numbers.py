"""Numbers that the script takes out of tensors, followed through its own Python.

`.item()` gives a number that remembers its tensors. So an op that takes the number depends on them,
even where it happened to be the same on all ranks, and a comparison of it is known as a decision.
The trail ends at a function such as `math.sqrt`, so each reading is noted too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from replicasim._support.source import is_own
from replicasim._torch import private

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_ARITHMETIC = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "pos", "abs", "round")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")
# A running total would otherwise keep a tensor for each of its terms.
_MOST_ORIGINS = 16


class Follower(Protocol):
    # What the ops that run now depend on, besides their arguments.
    origins: Sequence[Tensor]

    def decided(self, origins: Sequence[Tensor], only_reads: bool = False) -> None: ...


def follow_numbers(follower: Follower) -> None:
    class Followed:
        origins: tuple[Tensor, ...]

        def __reduce_ex__(self, protocol: object) -> Any:
            return type(plain(self)), (plain(self),)

        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            found: list[Tensor] = []
            args, kwargs = plain(args, found), plain(kwargs or {}, found)
            outer, follower.origins = follower.origins, found
            try:
                return func(*args, **kwargs)
            finally:
                follower.origins = outer

    def plain(value: Any, found: list[Tensor] | None = None) -> Any:
        if isinstance(value, Followed):
            if found is not None:
                found += value.origins
            return float.__float__(value) if isinstance(value, float) else int.__int__(value)  # type: ignore[arg-type]
        if type(value) is dict:
            return {key: plain(item, found) for key, item in value.items()}
        if type(value) is slice:
            return slice(*plain((value.start, value.stop, value.step), found))
        is_list = type(value) in (list, tuple)
        return type(value)(plain(item, found) for item in value) if is_list else value

    def followed(value: Any, origins: Sequence[Tensor]) -> Any:
        if type(value) not in kinds:
            return value
        number = kinds[type(value)](value)
        number.origins = tuple({id(x): x for x in origins}.values())[-_MOST_ORIGINS:]
        return number

    def method(name: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            found: list[Tensor] = []
            first, *others = plain(operands, found)
            if others and type(first) is int and isinstance(others[0], float):
                first = float(first)
            result = getattr(first, f"__{name}__")(*others)
            if isinstance(result, bool) and _caller_is_user():
                follower.decided(found)
            return followed(result, found)

        return apply

    methods = {f"__{name}__": method(name) for name in _ARITHMETIC + _COMPARISONS}
    kinds = {
        kind: type(kind.__name__, (Followed, kind), methods | {"__hash__": kind.__hash__})
        for kind in (int, float)
    }

    def following(name: str) -> Callable[[Tensor], Any]:
        read = getattr(Tensor, name)

        def reading(tensor: Tensor) -> Any:
            value = read(tensor)
            if not _caller_is_user():
                return value
            # A copy, since the tensor may change before the number is used.
            origins = [private.local(tensor.detach()).clone()]
            follower.decided(origins, only_reads=not isinstance(value, bool))
            return followed(value, origins) if name == "item" else value

        return reading

    for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
        setattr(torch.Tensor, name, following(name))


def _caller_is_user() -> bool:
    return is_own(sys._getframe(2).f_code.co_filename)
