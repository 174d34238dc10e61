"""Programs written for commit f2d65f2 run unchanged. record.py wrote down what is tested here."""

import ast
import importlib
import json
import pkgutil
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from released import record

from support import pages

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(__file__).with_name("f2d65f2")
CORES = ROOT.parent / "shared" / "data" / "diffusion_sorption"
INTERFACE = json.loads((FOLDER / "interface.json").read_text())
with zipfile.ZipFile(FOLDER / "programs.zip") as archive:
    PROGRAMS = {name: archive.read(name).decode() for name in archive.namelist()}


def is_current(code, path):
    """Whether `path` holds this code, so that tests/test_docs.py or tests/examples runs it."""
    if not path.exists():
        return False
    today = "".join(pages.program(path)) if path.suffix == ".md" else path.read_text("utf-8")
    return ast.dump(ast.parse(code)) == ast.dump(ast.parse(today))


def test_only_a_change_in_the_code_counts(tmp_path):
    page = tmp_path / "page.md"
    assert not is_current("x = 1\n", page)
    page.write_text("New prose.\n\n```python\nx = 1  # and a comment\n```\n")
    assert is_current("x = 1\n", page) and not is_current("x = 2\n", page)


def run_example(name, folder, monkeypatch):
    script = folder / Path(name).name
    script.write_text(PROGRAMS[name], "utf-8")
    data = [str(CORES)] if script.stem == "tce_cores" else []
    if data and not CORES.is_dir():
        pytest.skip("needs the laboratory workbooks")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [str(script), *data, "--out", "out"])
    runpy.run_path(str(script), run_name="__main__")
    results = json.loads((folder / "out" / "results.json").read_text())
    assert results and all(np.isfinite(x) for x in results.values() if isinstance(x, float))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_still_ours_or_still_runs(name, tmp_path, monkeypatch):
    if is_current(PROGRAMS[name], ROOT / name):
        return
    if name.endswith(".md"):
        pages.run(
            PROGRAMS[name].splitlines(True),
            f"f2d65f2/{name}",
            tmp_path,
            monkeypatch,
            checks_claims=False,
        )
    else:
        run_example(name, tmp_path, monkeypatch)


def test_what_the_programs_import_is_exported():
    imported = {
        (statement.module, alias.name)
        for code in PROGRAMS.values()
        for statement in ast.walk(ast.parse(code))
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("neuralode")
        for alias in statement.names
    }
    assert imported
    for module, name in imported:
        assert name in importlib.import_module(module).__all__


def is_positional(row):
    return row[1] in ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("path", INTERFACE)
def test_a_name_exists_and_takes_the_calls_that_it_took(path):
    before, now = INTERFACE[path], record.parameters(pkgutil.resolve_name(path))
    positional = [row[:2] for row in before if is_positional(row)]
    assert [row[:2] for row in now[: len(positional)]] == positional
    added = {name: (kind, default) for name, kind, default in now}
    for name, kind, default in before:
        kind_now, default_now = added.pop(name)
        assert kind_now == kind or (kind, kind_now) == ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        assert default is None or default_now == default
    assert all(default is not None or kind.startswith("VAR") for kind, default in added.values())
