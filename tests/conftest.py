"""Fixtures shared by every test."""

import functools
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from neuralode.compiler.runtime import running, toolchain


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_addoption(parser):
    parser.addoption("--kernels", action="store_true", help="make each GPU program many kernels")
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")


@pytest.fixture(autouse=True)
def schedule(request, monkeypatch):
    if request.config.getoption("--kernels"):
        monkeypatch.setattr("neuralode.compiler.runtime.running.fills_a_gpu", lambda graph: True)


@pytest.fixture(autouse=True)
def quick_builds(request, monkeypatch):
    """Most of the suite's time is the C optimiser's, and -O1 halves that. The tests of the compiler
    and of the released programs keep the real flags, as all do with --long."""
    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    if folder not in ("compiler", "released") and not request.config.getoption("--long"):
        # The second flag fuses products with sums, so that results round as they do at -O2.
        monkeypatch.setattr(
            toolchain, "FLAGS", [*toolchain.FLAGS, "-O1", "-fexpensive-optimizations"]
        )


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    """An `EagerWarning` comes once in a process, which would tie each test to those before it."""
    monkeypatch.setattr("neuralode.compiler.modes._warned", set())


@pytest.fixture(autouse=True)
def spare_gpu_memory(request):
    """Workers share one GPU, and each would keep for ever the most that any of its tests took."""
    yield
    if request.node.get_closest_marker("gpu"):
        running.executable.cache_clear()
        pytest.importorskip("cupy").get_default_memory_pool().free_all_blocks()


def pytest_collection_modifyitems(items):
    """Of a `sampled` test's cases on the CPU, a fixed random half are `long`."""
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
        if is_sampled and random.Random(item.name).random() < 0.5:
            item.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("needs --long")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CuPy and a CUDA device")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason}")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def xp(request):
    """NumPy, then CuPy: the module with which a test makes its input arrays."""
    return np if request.param == "cpu" else pytest.importorskip("cupy")
