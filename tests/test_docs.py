"""The documentation's examples run, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace and in an empty folder. One that cannot run
is fenced as `text`, or follows the line `<!-- not run -->`.
"""

import re
from pathlib import Path

import pytest

from support.pages import FENCE, program, run

ROOT = Path(__file__).resolve().parents[1]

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


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
