"""The documentation's examples run, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace and in an empty folder. One that cannot run
is fenced as `text`, or follows the line `<!-- not run -->`.
"""

import contextlib
import linecache
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from neuralode.adjoints.base import Sensealg
from neuralode.tracing.ir import Primitive
from neuralode.tracing.tracer import HANDLERS

ROOT = Path(__file__).resolve().parents[1]
FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\n+)?(?P<indent> *)```(?P<kind>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)

each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def program(page):
    """The page with all but its examples blanked, so that tracebacks give the page's lines."""
    text = page.read_text(encoding="utf-8")
    lines = ["\n"] * text.count("\n")
    for block in FENCE.finditer(text):
        if block["kind"] == "python" and not block["skip"]:
            start, code = text.count("\n", 0, block.start("code")), block["code"].splitlines(True)
            lines[start : start + len(code)] = [line.removeprefix(block["indent"]) for line in code]
    return lines


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch):
    lines, module = program(page), types.ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look for their module
    monkeypatch.setitem(linecache.cache, str(page), (0, None, lines, str(page)))
    with contextlib.ExitStack() as stack:
        for table in (HANDLERS, Primitive.registry, Sensealg.by_name):  # a page may add to these
            stack.enter_context(mock.patch.dict(table))
        exec(compile("".join(lines), str(page), "exec"), vars(module))


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
