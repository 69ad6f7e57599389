from collections.abc import Iterable

import numpy as np
import pytest

import replicasim as rs
from replicasim.utils import host_pow2scale_cast_to_fp8, table_to_string, to_numpy


@pytest.mark.parametrize(
    ("data", "downcast", "kept"),
    [
        (1, "int32", "int64"),
        (1.0, "float32", "float64"),
        (True, "bool", "bool"),
        ([[1, 2.5]], "float32", "float64"),
        (range(3), "int32", "int64"),
        (np.uint64(1), "uint32", "uint64"),
        (np.ones(2, ">f8"), "float32", "float64"),
        (np.ones((2, 3), "float16").T, "float16", "float16"),
    ],
)
def test_inferred_dtypes(data, downcast, kept):
    assert to_numpy(data, downcast=False).dtype == kept
    array = to_numpy(data)
    assert type(array) is np.ndarray and array.flags.c_contiguous
    assert (array.dtype, array.shape) == (downcast, np.shape(data))
    assert array.tolist() == np.asarray(data).tolist()


def test_a_dtype_casts_and_overrides_downcast():
    assert to_numpy([1.9, -1.9], rs.int32).tolist() == [1, -1]
    assert to_numpy(-1, rs.uint32) == 2**32 - 1
    assert to_numpy(2**70, rs.float64) == 2.0**70
    assert to_numpy(0.1, rs.float64, downcast=True).item() == 0.1


def test_memory_is_shared_only_on_request():
    data = np.ones(3, "float32")
    assert not np.shares_memory(to_numpy(data), data)
    assert np.shares_memory(to_numpy(data, copy=False), data)
    assert to_numpy(data[::2], copy=False).flags.c_contiguous


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    data = torch.arange(6.0, dtype=torch.float64, requires_grad=True).reshape(2, 3).T
    np.testing.assert_array_equal(to_numpy(data), np.float32([[0, 3], [1, 4], [2, 5]]), strict=True)
    assert rs.tensor.host_tensor_types == (np.ndarray, Iterable, torch.Tensor)


@pytest.mark.parametrize("data", [None, "1.5", [1, None], {"a": 1}, iter([1])])
@pytest.mark.parametrize("dtype", [None, rs.float32])
def test_what_is_not_numbers_is_refused(data, dtype):
    with pytest.raises(TypeError, match="Expected numbers"):
        to_numpy(data, dtype)


def test_a_numpy_dtype_is_refused():
    with pytest.raises(TypeError, match="Expected a dtype"):
        to_numpy(1, np.float32)


def test_float8():
    data = np.float32([1.5, 1e6])
    encoded = to_numpy(data, rs.float8_143)
    assert encoded.tobytes() == bytes([0x44, 0x80])
    assert to_numpy(encoded, rs.float8_143).tobytes() == encoded.tobytes()
    scaled = to_numpy(data, rs.float8_152, log2_scale=2, nan_on_overflow=False)
    assert scaled.tobytes() == host_pow2scale_cast_to_fp8(data, rs.float8_152, 2, False).tobytes()
    assert to_numpy(1.5, rs.float8_143).shape == ()
    for other in ([1], encoded):
        with pytest.raises(TypeError):
            to_numpy(other, rs.float8_152)


@pytest.mark.parametrize("argument", [{"log2_scale": 0}, {"nan_on_overflow": False}])
def test_float8_arguments_need_float8(argument):
    with pytest.raises(RuntimeError):
        to_numpy(1.0, rs.float32, **argument)


def test_memory_maps_are_never_converted(tmp_path):
    narrow = np.memmap(tmp_path / "narrow", "float32", "w+", shape=(2, 3))
    wide = np.memmap(tmp_path / "wide", "float64", "w+", shape=(2, 3))
    assert to_numpy(narrow, rs.float32, copy=False) is narrow
    assert not np.shares_memory(to_numpy(narrow), narrow)
    with pytest.raises(ValueError, match="`dtype` parameter"):
        to_numpy(wide.T, rs.float32)
    with pytest.raises(ValueError, match="C-ordered"):
        to_numpy(wide.T)
    with pytest.raises(ValueError, match="requires downcasting"):
        to_numpy(wide, rs.float64, downcast=False)


def test_table():
    rows = [["name", "n"], ["w", 100]]
    assert table_to_string(rows) == "name | n  \n----------\nw    | 100"
    assert table_to_string(rows, ",", header=False) == "name,n  \nw   ,100"
