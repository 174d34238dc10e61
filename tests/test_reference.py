import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_reference_is_current():
    written = runpy.run_path(str(DOCS / "make_reference.py"))["reference"]()
    assert (DOCS / "api.md").read_text() == written, "Run: python docs/make_reference.py"
