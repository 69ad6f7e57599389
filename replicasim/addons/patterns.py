"""PopART's patterns, which have no counterpart here."""

from replicasim._ir.ir import Ir
from replicasim._support.choices import check_choice

__all__ = ["apply_pre_alias_patterns"]

_LEVELS = ("no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: Ir, level: str = "default") -> None:
    """Does nothing: every op runs as it is written."""
    check_choice("level", level, _LEVELS, KeyError)
