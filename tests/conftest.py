"""Fixtures shared by every test."""

import functools

import numpy as np
import pytest


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CuPy and a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def xp(request):
    """NumPy, then CuPy: the module with which a test makes its input arrays."""
    return np if request.param == "cpu" else pytest.importorskip("cupy")
