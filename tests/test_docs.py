"""The documentation's examples run, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace and in an empty folder. One that cannot run
is fenced as `text`, or follows the line `<!-- not run -->`. The numbers in a comment beside a
`print` are checked against what it prints.
"""

import re
from pathlib import Path

import numpy as np
import pytest

from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from support.backends import traced
from support.pages import FENCE, program, run

ROOT = Path(__file__).resolve().parents[1]
ARCHITECTURE = ROOT / "docs" / "architecture.md"

each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch):
    run(program(page), str(page), tmp_path, monkeypatch)


def test_a_false_claim_fails(tmp_path, monkeypatch):
    run(["print(2 / 3, [1, 2])  # 0.667, and about 2.1\n"], "page", tmp_path, monkeypatch)
    with pytest.raises(AssertionError, match=r"is not 0\.666"):
        run(["print(2 / 3)  # 0.666\n"], "page", tmp_path, monkeypatch)


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_gallery_has_every_example():
    listed = re.findall(r"\(\.\./examples/(\w+\.py)\)", prose(ROOT / "docs" / "gallery.md"))
    assert sorted(listed) == sorted(x.name for x in ROOT.glob("examples/*.py"))


def test_the_architecture_names_files_that_exist():
    folders = ("neuralode", "solvers", "adjoints", "tests")
    paths = [f"/{x.relative_to(ROOT)}" for name in folders for x in ROOT.glob(f"{name}/**/*")]
    paths += [f"/{name}" for name in folders]
    named = set(re.findall(r"`([\w/]+(?:\.py|\.h|/))`", prose(ARCHITECTURE))) - {"solvers.py"}
    assert len(named) > 50
    assert not [x for x in named if not any(p.endswith(f"/{x.rstrip('/')}") for p in paths)]


def test_the_architecture_shows_the_real_graph_and_c():
    blocks = {x["kind"]: x["code"] for x in FENCE.finditer(ARCHITECTURE.read_text("utf-8"))}
    exec(blocks["python"], names := {})
    graph = traced(names["f"], [np.ones(4), np.ones(4), 0.0])[1]
    assert str(graph).strip() == blocks["graph"].strip()
    source = building.generate(prepare(graph), register_bytes=32)[0][0]
    assert " ".join(blocks["c"].split()) in " ".join(source.split())
