"""`popart._internal.ir.patterns`: PopART's sets of rewrites, which have no effect here."""

from dataclasses import dataclass
from enum import Enum

PatternsLevel = Enum("PatternsLevel", "NoPatterns Minimal Default All")


@dataclass
class Patterns:
    level: PatternsLevel = PatternsLevel.Default
