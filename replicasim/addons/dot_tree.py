"""An ordered tree whose children have names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from replicasim.addons.utils import OrderedDict

__all__ = ["DotTree", "sanitise", "to_mapping"]

V = TypeVar("V")
W = TypeVar("W")
# A key, or keys joined by dots.
Path = str | int


class DotTree(Generic[V]):
    """A tree whose children, leaves or trees, are read as `tree.a.b` or `tree["a.b"]`.

    A key is an identifier or a number. It has no `__len__`, so that an empty one is true.
    """

    def __init__(self, /, **children: V | DotTree[V]) -> None:
        self._map: dict[str, Any] = {}
        for path, child in children.items():
            self._add(path, child)

    def get(self, key: Path) -> Any:
        """The leaf or subtree at a path. A negative key counts back from the largest number."""
        parent, last = self._locate(key)
        return parent._map[last]

    def insert(self, key: Path, value: V | DotTree[V], overwrite: bool = False) -> None:
        """Store `value` itself at a path, whose first key must be new unless `overwrite`."""
        *inner, last = keys = _keys(key)
        if keys[0] in self._map and not overwrite:
            raise ValueError(
                f"Cannot insert '{key}': the name '{keys[0]}' already exists. "
                "Choose another, or pass overwrite=True."
            )
        node = self
        for name in inner:
            if not isinstance(node._map.get(name), DotTree):
                node._map[name] = type(self)()
            node = node._map[name]
        node._map[last] = value

    def update(self, values: DotTree[V], overwrite: bool = False) -> None:
        """Insert each top-level child of a copy of `values`."""
        if not overwrite and (taken := [key for key in values._map if key in self._map]):
            raise ValueError(
                f"The names {taken} already exist. Pass overwrite=True to replace them."
            )
        self._map.update(values.copy()._map)

    def pop(self, key: Path) -> Any:
        """Remove the leaf or subtree at a path, and return it."""
        parent, last = self._locate(key)
        return parent._map.pop(last)

    def copy(self) -> Self:
        """A tree of new nodes with the same leaves."""
        return self.map(lambda leaf: leaf)

    def map(self, fn: Callable[[V], Any]) -> Self:
        """A tree of `fn(leaf)`."""
        tree = type(self)()
        for key, child in self._map.items():
            tree._map[key] = child.map(fn) if isinstance(child, DotTree) else fn(child)
        return tree

    def filter_keys(self, keys: Iterable[Path]) -> Self:
        """A tree of only these paths."""
        tree, source = type(self)(), self.copy()
        for path in keys:
            tree._add(path, source.get(path))
        return tree

    def keys(self) -> list[str]:
        """The keys of the top level."""
        return list(self._map)

    def values(self) -> list[Any]:
        """The children at the top level."""
        return list(self._map.values())

    def len(self) -> int:
        """The number of children at the top level."""
        return len(self._map)

    def to_dict(self) -> OrderedDict[str, V]:
        """Each leaf by its path, depth first in the order inserted."""
        return OrderedDict(self._leaves(""))

    def keys_flat(self) -> list[str]:
        """The paths of the leaves."""
        return list(self.to_dict())

    def values_flat(self) -> list[V]:
        """The leaves."""
        return list(self.to_dict().values())

    def len_flat(self) -> int:
        """The number of leaves."""
        return len(self.to_dict())

    @classmethod
    def from_dict(cls, d: Mapping[Any, Any]) -> Self:
        """A tree with these leaves or subtrees at these paths."""
        tree = cls()
        for path, child in d.items():
            tree._add(path, child)
        return tree

    @classmethod
    def pack(cls, keys: Iterable[Path], values: Iterable[Any]) -> Self:
        """As `from_dict`, from two sequences."""
        return cls.from_dict(dict(zip(keys, values, strict=False)))

    def unpack(self) -> tuple[list[str], list[V]]:
        """The paths and the leaves, sorted by path as text."""
        leaves = self.to_dict()
        paths = sorted(leaves)
        return paths, [leaves[path] for path in paths]

    def to_mapping(self, values: DotTree[W]) -> dict[V, W]:
        """From each own leaf to the leaf of `values` at its path, where there is one."""
        theirs = values.to_dict()
        return {leaf: theirs[path] for path, leaf in self._leaves("") if path in theirs}

    def _clear(self) -> None:
        """Remove the leaves, and keep the inner nodes."""
        self._map = {key: child for key, child in self._map.items() if isinstance(child, DotTree)}
        for child in self._map.values():
            child._clear()

    def _add(self, path: Path, child: Any) -> None:
        """As `insert`, but the path may run through inner nodes that exist."""
        node: Any = self
        for key in _keys(path):
            if not isinstance(node, DotTree):
                break
            if key not in node._map:
                return self.insert(path, child, overwrite=True)
            node = node._map[key]
        raise ValueError(f"The path '{path}' is given twice, or runs through a leaf.")

    def _leaves(self, prefix: str) -> Iterator[tuple[str, V]]:
        for key, child in self._map.items():
            if isinstance(child, DotTree):
                yield from child._leaves(f"{prefix}{key}.")
            else:
                yield prefix + key, child

    def _locate(self, path: Path) -> tuple[DotTree[V], str]:
        """The node that holds the end of a path, and the key that it has there."""
        node: Any = self
        for key in str(path).split("."):
            parent, names = node, node._map if isinstance(node, DotTree) else {}
            if key.startswith("-") and key[1:].isdecimal():
                numbers = (int(name) for name in names if name.isdecimal())
                key = str(max(numbers, default=-1) + 1 + int(key))
            if key not in names:
                raise KeyError(f"There is no '{path}': '{key}' is not among {list(names)}.")
            node = names[key]
        return parent, key

    def __getitem__(self, key: Path) -> Any:
        return self.get(key)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for attributes before there is a map.
        if name == "_map":
            raise AttributeError(name)
        try:
            return self.get(name)
        except KeyError as missing:
            raise AttributeError(*missing.args) from None

    def __contains__(self, key: Path) -> bool:
        try:
            self._locate(key)
        except KeyError:
            return False
        return True

    # Without this, Python would iterate by indexing.
    __iter__ = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.to_dict())})"


def _keys(path: Path) -> list[str]:
    keys = str(path).split(".")
    for key in keys:
        if not (key.isidentifier() or key.isdecimal()):
            raise ValueError(
                f"'{path}' is no path: each key must be an identifier or a number from 0 up, "
                f"and '{key}' is not."
            )
    return keys


def to_mapping(key: DotTree[V], value: DotTree[W]) -> dict[V, W]:
    """From each leaf of `key` to the leaf of `value` at its path, where there is one."""
    return key.to_mapping(value)


def sanitise(name: str) -> str:
    """`name` as an identifier, with `_` for each other character and before a leading digit."""
    kept = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
    return re.sub(r"^(?=\d)", "_", kept)
