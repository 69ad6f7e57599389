import copy
import pickle
import sys

import numpy as np
import pytest

import replicasim as rs
from replicasim.testing import get_all_dtypes, get_all_int_dtypes

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = [f"u{name}" for name in SIGNED]
FLOAT8 = ["float8_143", "float8_152"]
FLOATS = [*FLOAT8, "bfloat16", "float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
NAMES = ["bool", *SIGNED, *UNSIGNED, *FLOATS, *COMPLEX]


@pytest.mark.parametrize("name", NAMES)
def test_a_dtype_describes_itself(name):
    dtype = getattr(rs, name)
    assert (dtype.name, repr(dtype)) == (name, f"popxl.dtypes.{name}")
    assert dtype.is_int is (name in SIGNED + UNSIGNED)
    assert dtype.is_floating_point is (name in FLOATS)
    assert dtype.is_complex is (name in COMPLEX)
    assert dtype.is_signed is (name in SIGNED + FLOATS + COMPLEX)
    assert dtype.as_numpy() == np.dtype([(name, "u1")] if name in FLOAT8 else name)


@pytest.mark.parametrize("name", NAMES)
def test_every_way_to_a_dtype_gives_the_one_object(name):
    dtype = getattr(rs.dtypes, name)
    for value in (name, dtype.as_numpy(), np.zeros(2, dtype.as_numpy())):
        assert rs.dtype.as_dtype(value) is dtype
    assert rs.dtype.from_name(name) is dtype
    assert copy.deepcopy(dtype) is pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize("name", NAMES)
def test_torch_dtypes(name):
    torch = pytest.importorskip("torch")
    dtype = getattr(rs, name)
    if name in FLOAT8 + UNSIGNED[1:]:
        with pytest.raises(TypeError, match=name):
            dtype.as_torch()
    else:
        assert dtype.as_torch() is getattr(torch, name)
        assert rs.dtype.as_dtype(dtype.as_torch()) is dtype
        assert rs.dtype.as_dtype(torch.zeros(1, dtype=dtype.as_torch())) is dtype


def test_as_torch_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError):
        rs.float32.as_torch()


def test_aliases_and_python_types():
    assert (rs.half, rs.float, rs.double) == (rs.float16, rs.float32, rs.float64)
    assert not hasattr(rs, "int")
    found = map(rs.dtype.as_dtype, (bool, float, int, np.float64, np.longlong, "f2", ">i4"))
    assert list(found) == [rs.bool, rs.float32, rs.int64, rs.double, rs.int64, rs.half, rs.int32]


@pytest.mark.parametrize("value", [str, object, "float33", "1,,", 3, np.array(["a"])])
def test_what_is_no_dtype_is_refused(value):
    with pytest.raises(ValueError, match="no dtype"):
        rs.dtype.as_dtype(value)


def test_only_canonical_names_and_no_construction():
    with pytest.raises(ValueError, match="half"):
        rs.dtype.from_name("half")
    with pytest.raises(TypeError):
        rs.dtype()


def test_lists_for_tests():
    assert [dtype.name for dtype in get_all_dtypes()] == [n for n in NAMES[1:] if n != "bfloat16"]
    assert [dtype.name for dtype in get_all_int_dtypes()] == SIGNED + UNSIGNED
    assert [dtype.name for dtype in get_all_int_dtypes(include_signed=False)] == UNSIGNED
    assert [dtype.name for dtype in get_all_int_dtypes(include_unsigned=False)] == SIGNED
