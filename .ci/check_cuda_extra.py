"""Install a CUDA extra in a clean environment, and check that it brings all that we load.

    python .ci/check_cuda_extra.py cuda13

It needs Linux but no GPU. It downloads over a gigabyte, so CI does not run it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ("libnvrtc", "libcublas", "libcusolver", "libcufft")


def use_the_libraries() -> None:
    import cupy
    import numpy as np

    from neuralode.compiler import building
    from neuralode.compiler.graph.passes import prepare
    from neuralode.compiler.runtime import cusolver, graphs, nvrtc
    from neuralode.tracing.branching import trace_function
    from neuralode.tracing.ir import type_of
    from neuralode.tracing.packing import pack

    cupy.cuda.runtime.getDeviceCount = lambda: 1  # nothing below touches a device
    values, layout = pack((np.ones((5, 5)),))
    graph = trace_function(lambda x: np.tanh(x @ x), layout, list(map(type_of, values))).graph
    (source,), _ = building.generate(prepare(graph), fast_bytes=2**16)
    version, supported = cupy.cuda.nvrtc.getVersion(), cupy.cuda.nvrtc.getSupportedArchs()
    for capability, mark in [(75, b"\x7fELF"), (90, b"\x7fELF"), (999, b".entry run")]:
        architecture = nvrtc.architecture(capability, supported, version)
        assert mark in nvrtc.build(source, nvrtc.Target(architecture, 1, 2**16, version))
        print(f"CuPy {cupy.__version__} and NVRTC {version} build for {architecture}")
    assert cusolver._library("cublas").cublasDtrsm_v2
    assert cusolver._library("cusolver").cusolverDnDgetrf
    assert graphs._planner()

    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for name in LIBRARIES:
        paths = sorted(path for path in mapped if Path(path).name.startswith(name))
        if not paths or not all(path.startswith(sys.prefix + os.sep) for path in paths):
            sys.exit(f"{name} did not come from the extra: {paths}")
        print(*paths, sep="\n")


def main(extra: str) -> None:
    hints = ("PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
    clean = {name: value for name, value in os.environ.items() if name not in hints}
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder).resolve() / "bin" / "python"
        pip = [sys.executable, "-m", "pip", "--python", python]
        for command in (
            [sys.executable, "-m", "venv", "--without-pip", folder],
            [*pip, "install", "--quiet", "--no-compile", f"{ROOT}[{extra}]"],
            [python, Path(__file__).resolve(), "--inside"],
        ):
            subprocess.run(command, check=True, cwd=folder, env=clean)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--inside"]:
            use_the_libraries()
        case ["cuda12" | "cuda13" as extra]:
            main(extra)
        case _:
            sys.exit(__doc__)
