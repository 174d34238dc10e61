"""Finding and running the `python` blocks of a page of documentation."""

import contextlib
import linecache
import re
import sys
import types
from decimal import Decimal
from unittest import mock

from neuralode.adjoints.base import Sensealg
from neuralode.tracing.ir import Primitive
from neuralode.tracing.tracer import HANDLERS

FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\n+)?(?P<indent> *)```(?P<kind>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
CLAIM = re.compile(r"^print\((?P<values>.*)\)  # (?P<claim>.*)")
NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")


def claimed(claim, *values):
    """The numbers in the comment beside a `print` must be printed, in order and to their last
    digit; after "about" or "near", to a tenth."""
    text = " ".join(map(str, values))
    printed, wanted = map(float, NUMBER.findall(text)), NUMBER.findall(claim)
    for number in wanted:
        slack = 0.51 * 10.0 ** Decimal(number).as_tuple().exponent
        if re.search(r"\b(about|near)\b", claim):
            slack = 0.1 * max(abs(float(number)), 0.3)
        assert any(abs(x - float(number)) <= slack for x in printed), f"{text} is not {claim}"


def program(page):
    """The page with all but its examples blanked, so that tracebacks give the page's lines."""
    text = page.read_text(encoding="utf-8")
    lines = ["\n"] * text.count("\n")
    for block in FENCE.finditer(text):
        if block["kind"] == "python" and not block["skip"]:
            start, code = text.count("\n", 0, block.start("code")), block["code"].splitlines(True)
            lines[start : start + len(code)] = [line.removeprefix(block["indent"]) for line in code]
    return lines


def run(lines, name, folder, monkeypatch, checks_claims=True):
    """Run a `program` in `folder`. Tracebacks call it `name`."""
    module = types.ModuleType("example")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look for their module
    monkeypatch.setitem(linecache.cache, name, (0, None, lines, name))
    vars(module)["claimed"] = claimed if checks_claims else lambda _, *values: print(*values)
    code = [CLAIM.sub(lambda x: f"claimed({x['claim']!r}, {x['values']})", line) for line in lines]
    with contextlib.ExitStack() as stack:
        for table in (HANDLERS, Primitive.registry, Sensealg.by_name):  # a page may add to these
            stack.enter_context(mock.patch.dict(table))
        exec(compile("".join(code), name, "exec"), vars(module))
