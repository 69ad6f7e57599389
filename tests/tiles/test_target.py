import numpy as np
import pytest

from replicasim._tiles import Target


def test_default_target():
    assert Target() == Target(tiles=1472, tile_memory=638_976)


def test_numpy_integers_become_plain_ones():
    assert type(Target(tiles=np.int64(4)).tiles) is int


@pytest.mark.parametrize("field", ["tiles", "tile_memory"])
@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_values_are_named(field, value, error):
    with pytest.raises(error, match=f"{field} must be .* not {value}"):
        Target(**{field: value})
