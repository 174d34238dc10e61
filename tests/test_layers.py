"""Imports point down the layers, and `import neuralode` leaves the heavy libraries alone."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = (
    "errors arguments work tracing autodiff compiler linalg solvers adjoints parallel problems"
).split()
# Solution.plot() is a convenience, and imports its helper only when it is called.
ALLOWED = {("problems", "plotting")}


def height(layer):
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (f"{name}.".split(".")[1] for name in names if name.startswith("neuralode"))


def test_the_finder_sees_every_form_of_import():
    source = (
        "import neuralode.nn\nfrom neuralode import pde\ndef f():\n from neuralode.a.b import c"
    )
    assert list(imported_layers(source)) == ["nn", "pde", "a"]


def test_imports_point_down():
    for layer in LAYERS:
        folder = ROOT / layer if (ROOT / layer).is_dir() else ROOT / "neuralode" / layer
        for path in list(folder.rglob("*.py")) or [folder.with_suffix(".py")]:
            for other in imported_layers(path.read_text()):
                assert height(other) <= height(layer) or (layer, other) in ALLOWED, (path, other)


def test_nothing_imports_the_adapters():
    package = ROOT / "neuralode"
    for path in set(package.rglob("*.py")) - {package / "__init__.py", *package.glob("compat/*")}:
        assert "compat" not in imported_layers(path.read_text()), path


def test_importing_is_light():
    heavy = {"scipy", "matplotlib", "cupy", "tqdm", "openpyxl", "pandas", "distributed"}
    heavy |= {"torch", "jax"}
    code = f"import sys, neuralode.compat; print(*({heavy} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert result.stdout.split() == []
