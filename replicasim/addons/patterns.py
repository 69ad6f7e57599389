"""PopART's patterns, which have no counterpart here."""

from replicasim._ir.ir import Ir

__all__ = ["apply_pre_alias_patterns"]

_LEVELS = ("no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: Ir, level: str = "default") -> None:
    """Does nothing: every op runs as it is written."""
    if level not in _LEVELS:
        raise KeyError(f"level must be one of {_LEVELS}, not {level!r}.")
