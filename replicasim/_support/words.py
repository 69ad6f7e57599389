"""Numbers as messages give them."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def number_list(numbers: Iterable[int]) -> str:
    """Such as `0-3, 6`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def replica_list(replicas: Iterable[int], noun: str = "replica") -> str:
    """Such as `replica 2` or `replicas 0-3, 6`."""
    replicas = list(replicas)
    return f"{noun}{'s' if len(replicas) > 1 else ''} {number_list(replicas)}"


def role_name(number: int, replicas: Iterable[int]) -> str:
    return f"role {number} ({replica_list(replicas)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Such as `a, b and 3 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence to append, with the space before it, or nothing if no name is close."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, list(names), 1))


def printable(text: str) -> str:
    """A user's text with control characters escaped, so that a terminal shows it as text."""
    return text if text.isprintable() else repr(text)[1:-1]


def byte_size(size: float) -> str:
    """Such as `640 B` or `1.5 MiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {units[power]}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"
