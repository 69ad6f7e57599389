"""Numbers as people type them. An ambiguous one gets an error or a warning."""

import re
from itertools import pairwise
from typing import Any

import click

from replicasim._runtime.launch import environment

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def _ungrouped(value: object) -> str:
    """`1,024` as `1024`, and anything else as it is."""
    text = str(value).strip()
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text


class Count(click.ParamType):  # type: ignore[type-arg]
    """A whole number from 1. Click's own ranges put notes such as `[x>=1]` into the help."""

    name = "count"

    def __init__(self, most: int | None = None) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        value = _ungrouped(value)
        count: int = click.INT.convert(value, param, ctx)
        if count < 1:
            self.fail(f"it must be at least 1, not {count}.", param, ctx)
        if self._most and count > self._most:
            self.fail(f"it must be at most {self._most:,}, not {count:,}.", param, ctx)
        return count


class Counts(click.ParamType):  # type: ignore[type-arg]
    """A list of counts, separated by commas or spaces. A comma may also mark thousands."""

    name = "counts"

    def __init__(self, most: int) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        words = [word for part in value.split() for word in self._divide(part)] or [value]
        # If the first has a leading zero too, they are only padded to one width.
        if not words[0].startswith("0"):
            for word in filter(re.compile(r"0\d+").fullmatch, words):
                self.fail(
                    f"{word!r} in {value!r} is either a count or the end of one. "
                    "Write counts without separators or leading zeros, such as 8,64,1024.",
                    param,
                    ctx,
                )
        counts = [Count(self._most).convert(word, param, ctx) for word in words]
        if (meant := self._other_reading(value)) and environment.speaks():
            click.echo(
                f"warning: {value} is read as the counts {' and '.join(map(str, counts))}. "
                f"If you mean {meant}, write it without a comma.",
                err=True,
            )
        return list(dict.fromkeys(counts))

    @staticmethod
    def _divide(part: str) -> list[str]:
        part = part.strip(",")
        is_one = _THOUSANDS.fullmatch(part) and ",0" in part
        return [part] if is_one else part.replace(",", " ").split()

    def _other_reading(self, value: str) -> int | None:
        """A likely count that was taken for two, as in `12,288` or `4,16,384`."""
        for part in value.split():
            words = self._divide(part)
            for pair in filter(_THOUSANDS.fullmatch, map(",".join, pairwise(words))):
                joined = int(_ungrouped(pair))
                if joined <= self._most and (len(words) == 2 or joined.bit_count() == 1):
                    return joined
        return None


class Size(click.ParamType):  # type: ignore[type-arg]
    """Bytes, with an optional unit: KB, MB and GB are powers of 1000; K, KiB and so on of 1024."""

    name = "size"
    _PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b)?", re.IGNORECASE)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        # A comma before a unit stays an error, since `1,500MB` is 1.5 MB in much of the world.
        match = self._PATTERN.fullmatch(_ungrouped(value).replace("_", ""))
        if not match:
            self.fail(f"{value!r} is not a size such as 4096, 64KiB or 25MB.", param, ctx)
        number, prefix, rest = match.groups("")
        decimals = number.partition(".")[2]
        if not prefix and (len(decimals) == 3 or decimals.strip("0")):
            self.fail(f"{value!r} needs a unit, or else no point: bytes are whole.", param, ctx)
        base = 1000 if rest.lower() == "b" else 1024
        unit: int = base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
        return int(number.replace(".", "")) * unit // int(10 ** len(decimals))
