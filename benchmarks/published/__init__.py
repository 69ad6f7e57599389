"""Predictions against others' measurements of accelerators. docs/accuracy.md has the method.

- `python -m benchmarks.published [--json] [FILE]` predicts training runs.
- `python -m benchmarks.published.fit` refits the constants, and prints every error.
"""

from pathlib import Path

DATA = Path(__file__).with_name("data")
