"""Quick pickles for the small objects of which a program has millions."""

from typing import Self


class PickledAsCall:
    """For a class whose arguments are its slots. Setting those one by one takes twice as long."""

    __slots__: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), tuple(map(self.__getattribute__, self.__slots__))
