import pytest

from replicasim._native.processor import instruction_set


@pytest.fixture(autouse=True)
def _needs_native_kernels(monkeypatch):
    if not instruction_set():
        pytest.skip("needs Linux on x86-64 with AVX2")
    monkeypatch.delenv("REPLICASIM_NATIVE_KERNELS", raising=False)
