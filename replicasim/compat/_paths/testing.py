"""Lists of dtypes, for parametrised tests."""

from replicasim import dtypes

__all__ = ["get_all_dtypes", "get_all_int_dtypes"]


def get_all_dtypes() -> list[dtypes.dtype]:
    """PopXL's dtypes but `bool`, so not `bfloat16`."""
    return [d for d in dtypes._BY_NAME.values() if d not in (dtypes.bool, dtypes.bfloat16)]


def get_all_int_dtypes(
    include_signed: bool = True, include_unsigned: bool = True
) -> list[dtypes.dtype]:
    """The integer dtypes."""
    return [
        dtype
        for dtype in get_all_dtypes()
        if dtype.is_int and (include_signed if dtype.is_signed else include_unsigned)
    ]
