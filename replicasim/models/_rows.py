"""A table's row, as the csv module, a spreadsheet or a data frame gives it."""

from collections.abc import Mapping
from typing import Any

from replicasim.models._errors import ModelError


def cells_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """The cells that are not empty, as whole numbers where they are such, and else as text.

    Those who take a cell refuse one of the wrong kind.
    """
    # A byte order mark ends up in the name of the first column.
    texts = {str(name).strip("\ufeff \t").lower(): str(cell).strip() for name, cell in row.items()}
    return {name: _value(text) for name, text in texts.items() if text not in ("", "None", "nan")}


def required(cells: Mapping[str, Any], name: str) -> Any:
    if name not in cells:
        raise ModelError(f"The row has no {name}.")
    return cells[name]


def _value(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else text
