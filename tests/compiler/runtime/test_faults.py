"""A damaged cache, a missing compiler or GPU, threads and forks: right results or clear errors."""

import errno
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.runtime import cache, executable, running, toolchain
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack
from support.processes import ROOT, output_of, python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURALODE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def afresh():
    """Compile and run as a new process would."""
    running.executable.cache_clear()
    assert node.jit(lambda x: x * x + 1)(3.0) == 10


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


def test_an_upgrade_of_the_compiler_or_a_layer_below_gets_another_entry(folder, tmp_path):
    package = shutil.copytree(ROOT / "neuralode", tmp_path / "neuralode")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import neuralode as node
        print(node.jit(lambda x: x * x + 1)(3.0))
    """

    def entries_after_a_run():
        assert float(output_of(python(code))) == 10
        return len(list(folder.iterdir()))

    assert [entries_after_a_run(), entries_after_a_run()] == [1, 1]
    upgraded = [
        "compiler/codegen/prelude.h",
        "tracing/numpy_api/elementary.py",
        "autodiff/rules.py",
    ]
    for count, name in enumerate(upgraded, start=2):
        with (package / name).open("a") as file:
            file.write("\n")
        assert entries_after_a_run() == count, name


def test_without_a_compiler_jit_warns_once_and_runs_eagerly(monkeypatch):
    monkeypatch.setenv("NEURALODE_CC", "no-such-compiler")
    f = node.jit(lambda x: np.ceil(x / 10) - 7)
    with pytest.warns(node.EagerWarning, match="`cc` extra") as caught:
        assert [f(8.0), f(27.0), f(np.ones(1))] == [-6, -4, -6]
    assert len(caught) == 1


def test_the_cc_extra_stands_in_for_a_compiler(tmp_path):
    pytest.importorskip("ziglang")
    code = """
        import numpy as np, neuralode as node
        from neuralode.compiler.runtime import toolchain
        def total(rate):
            decay = node.ODEProblem(lambda u, p, t: -p * u, np.ones(20_000), (0, 1), rate)
            return np.mean(node.solve(decay, saveat=[1.0], compile=True).u)
        print(toolchain.find().command[2], node.grad(total)(0.5))
    """
    compiler, slope = output_of(python(code, PATH=str(tmp_path))).split()
    assert compiler == "ziglang"
    assert float(slope) == pytest.approx(-np.exp(-0.5), rel=1e-5)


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
    path = os.pathsep.join([str(ROOT), str(tmp_path), os.environ.get("PYTHONPATH", "")])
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


@pytest.mark.parametrize("during", ["running", "compiling"])
def test_ctrl_c_raises_and_the_next_call_is_right(folder, during, xp):
    code = f"""
        import os, signal, threading, numpy as np, neuralode as node, {xp.__name__} as xp
        from neuralode.compiler import building

        @node.jit
        def angle(speed):
            spin = node.ODEProblem(lambda u, p, t: [-p * u[1], p * u[0]], [1.0, 0], (0, 1), speed)
            return node.solve(spin, node.RK4(), dt=1e-5, adaptive=False).u_final[0]

        def interrupt_soon():
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {during == "running"}:
            angle(xp.asarray(1.0))
            interrupt_soon()
        else:
            generate = building.generate
            def once(*args, **options):
                building.generate, made = generate, generate(*args, **options)
                interrupt_soon()
                return made
            building.generate = once
        try:
            while True:
                angle(xp.asarray(2.0))
        except KeyboardInterrupt:
            print(angle(xp.asarray(3.0)))
    """
    assert float(output_of(python(code))) == pytest.approx(np.cos(3.0))


def test_more_steps_than_a_stack_may_hold(monkeypatch):
    monkeypatch.setattr(executable, "MAX_ROWS", 1000)
    decay = node.ODEProblem(lambda u, p, t: -np.cbrt(u), 9.0, (0, 1))
    with pytest.raises(MemoryError, match="the limit is 1,000"):
        node.solve(decay, dtmax=1e-4)


@pytest.mark.gpu
def test_short_of_device_memory_a_gradient_takes_fewer_members_at_a_time():
    import cupy

    start, steps = cupy.ones((4000, 40)), 500

    def total(rate):
        decay = node.ODEProblem(lambda u, p, t: -p * u * u, start[0], (0, 1), rate)
        members = node.EnsembleProblem(decay, u0=start)
        return np.mean(node.solve(members, node.RK4(), dt=1 / steps, adaptive=False).u_final)

    def within(limit, function, argument):
        pool = cupy.cuda.MemoryPool()
        pool.set_limit(limit)
        with cupy.cuda.using_allocator(pool.malloc):
            return node.jit(function)(argument)

    tenth = start.nbytes * steps // 10  # of the states at every step
    with pytest.raises(MemoryError, match="fewer members"):
        within(tenth, lambda x: np.multiply.outer(x, x), cupy.ones(8000))
    assert float(within(tenth, node.grad(total), cupy.asarray(1.0))) == pytest.approx(-1 / 4)


@pytest.mark.gpu
def test_a_compiled_function_outlives_the_memory_pool_of_its_first_call():
    import cupy

    weights = np.linspace(0, 1, 300_000)
    total = node.jit(lambda x: np.sum(np.sin(weights * x)))
    x = cupy.asarray(2.0)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        total(x)
    gc.collect()
    others = [cupy.full(size, 7.0) for size in (1, 100, weights.size) * 4]
    assert float(total(x)) == pytest.approx(np.sin(2 * weights).sum())
    assert all((other == 7).all() for other in others)


def source_of(function, argument, register_bytes):
    values, layout = pack((argument,))
    graph = trace_function(function, layout, list(map(type_of, values))).graph
    return building.generate(prepare(graph), register_bytes)[0][0]


def test_the_users_names_never_reach_the_source():
    def marker_function(tree):
        return {key + "!": np.sin(value) for key, value in tree.items()}

    assert "marker" not in source_of(marker_function, {'marker"*/\n#error': np.ones(3)}, 16)
