"""Numbers in flags are read as they were meant, or else refused or warned of."""

import click
import pytest

from replicasim._cli.numbers import Count, Counts, Size

COUNTS = Counts(2**20)


@pytest.mark.parametrize(
    ("kind", "typed", "meant"),
    [
        (Count(), "1,024", 1024),
        (Count(), "16,384", 16384),
        (Count(), "1_024", 1024),
        (Count(), "010", 10),
        (COUNTS, "1,024", [1024]),
        (COUNTS, "10,000", [10_000]),
        (COUNTS, "1,048,576", [2**20]),
        (COUNTS, "8, 1,024, 4,096", [8, 1024, 4096]),
        (COUNTS, "8,64,512,1024", [8, 64, 512, 1024]),
        (COUNTS, "16, 384", [16, 384]),
        (COUNTS, "008,064,128", [8, 64, 128]),
        (Size(), "65,536", 65536),
        (Size(), "4096.0", 4096),
        (Size(), "1.001KB", 1001),
        (Size(), ".5 MiB", 2**19),
    ],
)
def test_a_number_with_one_reading_is_read(capsys, kind, typed, meant):
    assert kind.convert(typed, None, None) == meant
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("kind", "typed"),
    [
        *((Count(), typed) for typed in ("4,8", "1.024", "1,0240", "1 024")),
        *((COUNTS, typed) for typed in ("8,64,1,024", "1,024,2,048", "1 024", "1.024", "1,02")),
        *((Size(), typed) for typed in ("1.024", "64.000", "1.5", "0.5B", "1,5MB", "1,500MB")),
    ],
)
def test_a_number_with_two_readings_or_none_is_refused(kind, typed):
    with pytest.raises(click.BadParameter) as refusal:
        kind.convert(typed, None, None)
    assert repr(typed) in refusal.value.message


@pytest.mark.parametrize(
    ("typed", "read", "other"), [("12,288", [12, 288], 12288), ("4,8,192", [4, 8, 192], 8192)]
)
def test_a_list_that_may_hold_thousands_is_warned_of(capsys, typed, read, other):
    assert COUNTS.convert(typed, None, None) == read
    assert f"If you mean {other}," in capsys.readouterr().err
