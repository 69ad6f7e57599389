"""A kernel is compiled once on a machine, and a bad cache costs only time."""

import numpy as np
import pytest

from replicasim import ops
from replicasim._native import compiler
from tests.harness import evaluate
from tests.native.both import NATIVE

X = np.linspace(-2, 2, 50, dtype=np.float32)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The kernels that have been compiled, with an empty cache in `tmp_path`."""
    monkeypatch.setenv("REPLICASIM_CACHE", str(tmp_path))
    kernels, real = [], compiler.machine_code

    def counting(kernel, instructions):
        kernels.append(kernel)
        return real(kernel, instructions)

    monkeypatch.setattr(compiler, "machine_code", counting)
    return kernels


def run(x=X, factor=3.0):
    found = evaluate(lambda x: ops.relu(x * factor), x, options=NATIVE)
    np.testing.assert_array_equal(found, np.maximum(x * np.float32(factor), 0))


def test_other_sizes_and_numbers_share_a_kernel(compiled, tmp_path):
    run()
    run(np.tile(X, 9), 0.25)
    assert len(compiled) == len(list(tmp_path.glob("kernels-1/*"))) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + b[41:]])
def test_a_damaged_file_is_never_run_and_is_replaced(compiled, tmp_path, damage):
    run()
    (path,) = tmp_path.glob("kernels-1/*")
    path.write_bytes(damage(whole := path.read_bytes()))
    run()
    assert len(compiled) == 2 and path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_stops_nothing(compiled, tmp_path):
    (tmp_path / "kernels-1").write_text("a file in the way")
    run()
    assert len(compiled) == 1
