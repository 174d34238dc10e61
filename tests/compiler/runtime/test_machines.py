"""Other systems, processors and GPUs than these, and machines that are set up oddly."""

import ctypes
import errno
import functools
import gc
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.runtime import cpu, cuda, driver, graphs, nvrtc, running, system, toolchain
from neuralode.errors import NoCompiler
from neuralode.tracing import devices
from support.backends import compile_with_nvrtc, cuda_source, traced
from support.emulating import everything_large
from support.marks import long
from support.processes import ROOT, output_of, python

SEVEN = "int run(void) { return 7; }"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a shell")

# zig's flags for a target, and bytes near the start of its objects that name the processor.
TARGETS = {
    "Windows": ("-target x86_64-windows-gnu -march=haswell", b"\x64\x86"),
    "macOS": ("-target aarch64-macos -mcpu=apple_m1", b"\xcf\xfa\xed\xfe\x0c"),
    "Arm Linux": ("-target aarch64-linux-gnu -mcpu=baseline", b"\xb7\x00\x01"),
    "Arm Windows": ("-target aarch64-windows-gnu -mcpu=baseline", b"\x64\xaa"),
    "Intel macOS": ("-target x86_64-macos -march=haswell", b"\xcf\xfa\xed\xfe\x07"),
}


def a_bit_of_everything(w):
    """A solve, threads, LAPACK, a transform, a product and both precisions."""
    decay = node.ODEProblem(lambda u, p, t: -p * np.tanh(u), w[0], (0, 1), w[1])
    end = node.solve(decay, node.RK4(), dt=0.1, adaptive=False, saveat=[1.0]).u_final
    factor = np.linalg.cholesky(w @ w.T + np.eye(len(w)))
    wave = np.sin(np.multiply.outer(factor, factor[:8]).astype(np.float32))
    return (
        np.sum(end)
        + np.sum(np.abs(np.fft.rfft(w)))
        + np.sum(np.exp(wave @ w.astype(np.float32)) ** 1.5)
    )


@functools.cache
def sources(register_bytes):
    graph = traced(a_bit_of_everything, [np.ones((48, 48))])[1]
    with everything_large():
        return building.generate(prepare(graph), register_bytes)[0]


def zig_for(target, *flags):
    pytest.importorskip("ziglang")
    return toolchain.describe(
        [sys.executable, "-m", "ziglang", "cc", *TARGETS[target][0].split(), *flags]
    )


@pytest.mark.parametrize(
    "target", ["Windows", "macOS", "Arm Linux", *long("Arm Windows", "Intel macOS")]
)
def test_generated_code_and_the_pool_compile_for(target, tmp_path):
    tools = zig_for(target)
    texts = sources(tools.register_bytes)
    assert all(word in "".join(texts) for word in ("lapack_routines", "meter->share"))
    for text in (*texts, cpu.pool_source()):
        (tmp_path / "part.c").write_bytes(text.encode())
        flags = [*toolchain.FLAGS, "-O0", "-g0", "-fno-sanitize=undefined"]
        subprocess.run(
            [*tools.command, *flags, "-c", "part.c", "-opart.o"], cwd=tmp_path, check=True
        )
        assert TARGETS[target][1] in (tmp_path / "part.o").read_bytes()[:24]


@pytest.mark.long  # zig first builds its libraries for each target, which takes minutes
@pytest.mark.parametrize("target", ["Windows", "macOS", "Arm Linux"])
def test_generated_code_and_the_pool_link_for(target):
    tools = zig_for(target)
    assert b"lapack_routines" in toolchain.build(sources(tools.register_bytes), tools)
    assert b"configure" in toolchain.build([cpu.pool_source()], tools)


@pytest.fixture
def searching(monkeypatch):
    monkeypatch.delenv("NEURALODE_CC", raising=False)
    monkeypatch.setattr(toolchain, "_find", toolchain._find.__wrapped__)


@posix
def test_a_compiler_that_cannot_link_is_passed_over(searching, tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    real = shlex.join(toolchain.find().command)
    (tmp_path / "cc").write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) exit 1;; esac\nPATH={shlex.quote(os.environ["PATH"])}'
        f' exec {real} "$@"'
    )
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.describe(["cc"]) is not None
    assert "ziglang" in toolchain.find().command
    with mock.patch("importlib.util.find_spec", return_value=None), pytest.raises(NoCompiler):
        toolchain.find()


@posix
def test_flags_in_the_variable_win(monkeypatch):
    code = """
        #if defined __OPTIMIZE__ || defined __NO_MATH_ERRNO__ || __STDC_VERSION__ != 201710
        #error ours won
        #endif
    """
    ours = toolchain.find()
    with pytest.raises(node.CompileError, match="ours won"):
        toolchain.build([code + SEVEN], ours)
    monkeypatch.setenv("NEURALODE_CC", shlex.join(ours.command) + " -O0 -fmath-errno -std=gnu17")
    assert toolchain.load(toolchain.build([code + SEVEN], toolchain.find())).run() == 7


@posix
def test_flags_that_lose_nans_are_refused(monkeypatch):
    monkeypatch.setenv("NEURALODE_CC", shlex.join(toolchain.find().command) + " -Ofast")
    with pytest.raises(node.CompileError, match="Leave out -Ofast"):
        node.jit(lambda x: x * 1.25)(1.0)


def test_a_windows_command_keeps_its_backslashes():
    with mock.patch.object(sys, "platform", "win32"):
        words = system.words(r'"C:\Program Files\LLVM\clang.exe" -IC:\new')
    assert words == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\new"]


def test_without_a_temporary_folder_the_caches_serves_and_else_the_error_says(
    tmp_path, monkeypatch
):
    tools = toolchain.find()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    monkeypatch.setenv("NEURALODE_CACHE_DIR", str(tmp_path / "cache"))
    binary = toolchain.build([SEVEN], tools)
    assert toolchain.load(binary).run() == 7
    gc.collect()
    (tmp_path / "cache").rmdir()  # nothing was left there
    with pytest.raises(node.CompileError, match="Set TMPDIR"):
        toolchain.build([SEVEN], tools)
    with pytest.raises(node.CompileError, match="Set TMPDIR"):
        toolchain.load(binary)


def test_a_library_that_cannot_be_deleted_loads_and_old_ones_are_cleared(tmp_path):
    old, young = (tmp_path / f"{system.PREFIX}{k}{system.LIBRARY_SUFFIX}" for k in range(2))
    for path in (old, young, other := tmp_path / f"other{system.LIBRARY_SUFFIX}"):
        path.touch()
        os.utime(path, None if path == young else (0, 0))
    binary, unlink = toolchain.build([SEVEN], toolchain.find()), os.unlink

    def unless_loaded(path):
        if os.path.getsize(path):
            raise OSError(errno.EBUSY, "in use")
        unlink(path)

    with mock.patch.object(os, "unlink", unless_loaded):
        assert system.load(binary, tmp_path).run() == 7
    assert [old.exists(), young.exists(), other.exists()] == [False, True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_library_lasts_as_long_as_its_functions(tmp_path):
    run = system.load(toolchain.build([SEVEN], toolchain.find()), tmp_path).run
    gc.collect()
    assert run() == 7 and str(tmp_path) in Path("/proc/self/maps").read_text()
    del run
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_another_c_library_gets_another_key(monkeypatch):
    assert system.c_library().strip() and system.memory_bytes() > 2**28
    before = toolchain.cache_key(toolchain.find(), "program")
    monkeypatch.setattr(system, "c_library", lambda: "glibc 2.17")
    assert toolchain.cache_key(toolchain.find(), "program") != before


def test_without_links_our_solvers_are_not_the_users_code(tmp_path):
    for name in ("neuralode", "solvers", "adjoints"):
        links = shutil.ignore_patterns("solvers", "adjoints")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=links)
    (tmp_path / "neuralode" / "solvers").write_text("../solvers")  # as git leaves a link
    code = f"""
        import sys
        sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in str(x).lower()]
        sys.path.insert(0, {str(tmp_path)!r})
        import inspect, neuralode as node
        from neuralode.errors import is_users_file
        ours = [inspect.getfile(kind) for kind in (node.Tsit5, node.GaussAdjoint)]
        assert all(path.startswith(sys.path[0]) for path in ours)
        print(*map(is_users_file, [*ours, {str(tmp_path / "mine.py")!r}]))
    """
    assert output_of(python(code)) == "False False True"


def test_cobyqa_names_the_scipy_that_it_needs(monkeypatch):
    monkeypatch.setattr("scipy.__version__", "1.13.1")
    with pytest.raises(ValueError, match=r"SciPy 1\.14"):
        node.SciPy("COBYQA")
    monkeypatch.setattr("scipy.__version__", "1.14.0")
    assert node.SciPy("COBYQA").method == "cobyqa"


NVRTC_12_4, NVRTC_13 = ([50, 60, 70, 75, 80, 86, 89, 90], (12, 4)), ([75, 80, 90, 120], (13, 0))


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_a_remedy():
    chosen = [nvrtc.architecture(capability, *NVRTC_12_4) for capability in (70, 90, 120)]
    assert chosen == ["sm_70", "sm_90a", "compute_90"]
    assert [nvrtc.Target(name, 1, 1, (12, 4)).generation for name in chosen] == [70, 90, 90]
    with pytest.raises(node.CompileError, match=r"capability 7\.0.*extra cuda12"):
        nvrtc.architecture(70, *NVRTC_13)
    built, log = compile_with_nvrtc(cuda_source(traced(np.tanh, [np.ones(9)])[1]), "compute_90")
    assert built, log


def test_without_nvrtc_the_error_says_what_to_install(monkeypatch):
    cupy = mock.Mock()
    cupy.cuda.nvrtc.getVersion.side_effect = RuntimeError("no libnvrtc.so.13")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(ImportError, match=r"nvidia-cuda-nvrtc-cu12.*no libnvrtc"):
        devices.cupy.__wrapped__()


def test_a_dropped_module_is_unloaded_at_the_next_load_in_its_own_context(monkeypatch):
    calls, handles = [], iter(range(1, 9))

    class Driver:
        def __getattr__(self, name):
            def function(first, *_):
                if name in ("cuModuleLoadData", "cuCtxGetCurrent"):
                    first._obj.value = next(handles)
                elif isinstance(first, ctypes.c_void_p):
                    calls.append((name, first.value))

            return function

    monkeypatch.setattr(driver, "_library", Driver)
    monkeypatch.setattr(driver, "_dropped", [])
    monkeypatch.setattr(devices, "cupy", mock.Mock())
    modules = [driver.LoadedModule(b""), driver.LoadedModule(b"")]
    del modules[0]
    assert calls == []
    modules.append(driver.LoadedModule(b""))
    assert calls == [("cuCtxPushCurrent_v2", 2), ("cuModuleUnload", 1)]


def gpu_program(kind, scale):
    graph = traced(lambda x: np.sum(np.tanh(scale * x)), [np.ones(200_000)])[1]
    return kind(prepare(graph), devices.cupy().cuda.runtime.getDevice())


def total_of(program):
    return float(program([devices.cupy().ones(200_000)])[0]) / 200_000


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [cuda.CudaExecutable, graphs.GraphExecutable])
def test_modules_go_with_their_program_and_spare_one_of_the_same_kernels(kind, monkeypatch):
    running.executable.cache_clear()
    gc.collect()
    library = driver._library()
    kept, unloaded, unload = gpu_program(kind, 0.5), [], library.cuModuleUnload
    monkeypatch.setattr(library, "cuModuleUnload", lambda x: unloaded.append(unload(x)))
    twin = gpu_program(kind, 0.5)
    count = len(getattr(twin, "modules", [None]))
    assert total_of(kept) == total_of(twin) == pytest.approx(np.tanh(0.5))
    del twin
    gc.collect()
    assert total_of(gpu_program(kind, 0.25)) == pytest.approx(np.tanh(0.25))
    assert unloaded == [0] * count  # the driver's status for success
    assert total_of(kept) == pytest.approx(np.tanh(0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [cuda.CudaExecutable, graphs.GraphExecutable])
def test_ptx_runs(kind, monkeypatch):
    if nvrtc.target(0).version > divmod(driver.version() // 10, 100):
        pytest.skip("the driver is older than NVRTC, and cannot read its PTX")
    older = nvrtc.target(0)._replace(architecture="compute_75")
    monkeypatch.setattr(nvrtc, "target", lambda device: older)
    assert total_of(gpu_program(kind, 0.5)) == pytest.approx(np.tanh(0.5))


@pytest.mark.gpu
def test_a_child_may_drop_gpu_programs_and_a_process_may_end_with_them():
    code = """
        import gc, os, cupy, numpy as np, neuralode as node
        from neuralode.compiler.runtime import running
        f, x = node.jit(lambda x: np.sum(np.tanh(x))), cupy.ones(1000)
        before = float(f(x))
        if (child := os.fork()) == 0:
            del f
            running.executable.cache_clear()
            gc.collect()
            os._exit(0)
        print(os.waitpid(child, 0)[1], float(f(x)) == before)
    """
    assert output_of(python(code, PYTHONWARNINGS="ignore")) == "0 True"
