"""Refusing an argument that is not among its choices."""

from collections.abc import Collection


def check_choice(
    name: str, value: object, choices: Collection[object], error: type[Exception] = ValueError
) -> None:
    if value not in tuple(choices):
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
