"""What the objects that stand for the parts of a program have in common."""

from typing import Self


class Handle:
    """Compared by identity, so a copy of a dict or a model that holds one still holds that one."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
