"""A damaged cache, a missing compiler or GPU, threads and forks: right results or clear errors."""

import errno
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler import building, cache, running, toolchain
from neuralode.compiler.passes import prepare
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURALODE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def afresh():
    """Compile and run as a new process would."""
    running.executable.cache_clear()
    assert node.jit(lambda x: x * x + 1)(3.0) == 10


def python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def test_a_warm_cache_needs_no_compiling_and_is_private(folder, monkeypatch):
    afresh()
    monkeypatch.setattr(toolchain, "build", lambda *_: pytest.fail("compiled again"))
    afresh()
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-999], lambda b: b"", lambda b: b[:900] + b[:-900]]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    afresh()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    afresh()
    assert cache.read(entry.stem) is not None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_warns(folder, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        afresh()
    assert list(folder.iterdir()) == []


def test_a_folder_that_others_can_write_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="Other users can write"):
        afresh()
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(folder / f"{name}.entry", (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


def test_another_processor_gets_another_entry(folder, monkeypatch):
    afresh()
    other = toolchain.find()._replace(identity="another processor")
    monkeypatch.setattr(toolchain, "find", lambda: other)
    afresh()
    assert len(list(folder.iterdir())) == 2


def test_without_a_compiler_jit_warns_once_and_runs_eagerly(monkeypatch):
    monkeypatch.setenv("NEURALODE_CC", "no-such-compiler")
    f = node.jit(lambda x: np.cbrt(x) - 7)
    with pytest.warns(node.EagerWarning, match="`cc` extra") as caught:
        assert [f(8.0), f(27.0), f(np.ones(1))] == [-5, -4, -6]
    assert len(caught) == 1


def test_a_failing_compiler_is_quoted():
    with pytest.raises(node.CompileError, match="NEURALODE_CC"):
        toolchain.build(["this is not C"], toolchain.find())


def test_without_cupy_or_a_driver_the_error_says_which(tmp_path):
    code = """
        import sys, neuralode
        assert "cupy" not in sys.modules
        try: neuralode.gpu(1.0)
        except (ImportError, RuntimeError) as error: print(error)
    """
    path = os.pathsep.join([str(ROOT), str(tmp_path)])
    (tmp_path / "cupy.py").write_text("raise ImportError")
    assert "cuda12 or cuda13" in output_of(python(code, PYTHONPATH=path))
    (tmp_path / "cupy.py").write_text(
        "class cuda:\n class runtime:\n  def getDeviceCount(): raise RuntimeError('no driver')"
    )
    assert "finds no usable GPU (no driver)" in output_of(python(code, PYTHONPATH=path))


def test_many_threads_share_a_program(xp):
    f = node.jit(lambda x: np.sum(np.tanh(x) * x))
    inputs = [np.full(50_000, k / 10) for k in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: float(f(xp.asarray(x))), inputs))
    assert results == pytest.approx([np.sum(np.tanh(x) * x) for x in inputs], rel=1e-12)


def test_processes_compile_at_once_and_fork_after_threads(folder):
    code = """
        import os, hashlib, numpy as np, neuralode as node
        f, x = node.jit(np.tanh), np.linspace(-1, 1, 100_000)
        before = f(x)
        if (child := os.fork()) == 0:
            os._exit(0 if all((f(x) == before).all() for _ in range(50)) else 1)
        assert os.waitpid(child, 0)[1] == 0 and np.allclose(before, np.tanh(x), 1e-14)
        print(hashlib.sha256(f(x)).hexdigest())
    """
    processes = [
        python(code, OMP_NUM_THREADS=str(n), PYTHONWARNINGS="ignore") for n in (1, 2, 2, 8)
    ]
    assert len({output_of(process) for process in processes}) == 1


def source_of(function, argument, register_bytes):
    values, layout = pack((argument,))
    graph = trace_function(function, layout, list(map(type_of, values))).graph
    return building.generate(prepare(graph)[0], register_bytes)[0][0]


def test_the_users_names_never_reach_the_source():
    def marker_function(tree):
        return {key + "!": np.sin(value) for key, value in tree.items()}

    assert "marker" not in source_of(marker_function, {'marker"*/\n#error': np.ones(3)}, 16)


def test_the_source_builds_for_arm():
    if not shutil.which("clang"):
        pytest.skip("needs clang")
    weights = np.ones((5, 7), np.float32)
    gradient = node.grad(lambda w: np.sum(np.tanh(w @ w.T).astype(np.float64) * np.sin(w[0, 0])))
    command = ["clang", "--target=aarch64-linux-gnu", "-O1", "-w", "-c", "-x", "c", "-", "-o", "-"]
    source = source_of(gradient, weights, 16).encode()
    binary = subprocess.run(command, input=source, capture_output=True, check=True).stdout
    assert binary[18] == 183  # the ELF number of AArch64
