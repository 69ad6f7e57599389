"""The kinds of value in a machine file."""

from typing import Annotated

import msgspec
from msgspec import Meta

# The outer limits are far beyond any hardware, and near enough to 1 that no estimate overflows.
Count = Annotated[int, Meta(ge=1, le=10**18, description="a whole number from 1 to 1e18")]
Tally = Annotated[int, Meta(ge=0, le=10**18, description="a whole number from 0 to 1e18")]
Amount = Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")]
Rate = Annotated[float, Meta(ge=1e-30, le=1e30, description="a number from 1e-30 to 1e30")]
Fraction = Annotated[float, Meta(ge=1e-6, le=1, description="a number from 1e-6 to 1")]
Flag = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(description="text in quotes")]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An object in the file."""
