"""Reading a table as people and spreadsheets save one."""

import csv
import io
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

_BLANKS = ("", "-", "n/a", "na", "nan", "null")
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_TOO_LONG = "it has more cells than the header. Is a quote missing?"


class TableError(ValueError):
    """A file or a cell that cannot be used."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    # A spreadsheet that separates cells with semicolons writes 2,5 for 2.5.
    decimal_comma: bool = False
    # Why its cells cannot be trusted.
    fault: str = ""

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def word(self, column: str) -> str:
        word = self.text(column).lower()
        return "" if word in _BLANKS else word

    def number(self, column: str) -> float | None:
        """None for an empty cell."""
        if not (text := re.sub(r"[\s']", "", self.word(column))):
            return None
        if self.decimal_comma:
            text = text.replace(",", ".")
        elif re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
            text = text.replace(",", "")
        try:
            if 0 <= (number := float(_FLAGS.get(text, text))) < math.inf:
                return number
        except ValueError:
            pass
        raise TableError(f"{column} must be a number from 0, not {self.text(column)!r}.")

    def count(self, column: str) -> int | None:
        number = self.number(column)
        # With decimal commas, 2.000 is two thousand.
        grouped = self.decimal_comma and re.fullmatch(r"\d+[.,]\d{3}", self.text(column))
        if number is not None and (grouped or not number.is_integer()):
            raise TableError(f"{column} must be a plain whole number, not {self.text(column)!r}.")
        return None if number is None else int(number)


def read(path: Path, required: Collection[str]) -> list[Row]:
    """The rows under the header, which is the line that names the most required columns."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise TableError("it is not UTF-8 text. Save it as CSV UTF-8.")
    tables = {delimiter: _records(text, delimiter) for delimiter in ",;\t|"}
    headers = (
        ([re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells], start, delimiter)
        for delimiter, records in tables.items()
        for start, cells in records.items()
    )
    names, start, delimiter = max(
        headers, key=lambda header: len({*required} & {*header[0]}), default=([], 0, ",")
    )
    if missing := [name for name in required if name not in names]:
        raise TableError(f"it has no column named {', '.join(missing)}.")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise TableError(f"it has two columns named {repeated[0]}.")
    rows = []
    for line, cells in tables[delimiter].items():
        if line > start and cells != tables[delimiter][start]:
            fault = _TOO_LONG if any(cells[len(names) :]) else ""
            rows.append(Row(line, dict(zip(names, cells, strict=False)), delimiter == ";", fault))
    return rows


def _records(text: str, delimiter: str) -> dict[int, list[str]]:
    """The records that are neither blank nor comments, by their last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise TableError(f"line {reader.line_num} is not CSV: {error}.") from None
    return {n: cells for n, cells in records if any(cells) and cells[0][:1] != "#"}
