"""What a cell holds, and how numbers are spelled in different countries."""

import re
from functools import lru_cache
from typing import NamedTuple

Cell = str | float  # only a workbook's cells are floats already

_WORDS = r"na n/a n.a. #n/a #nv <na> nan -nan +nan -nan(ind) null none \n"  # in lower case
_SIGNS = ". .. ... … - -- --- ---- – —"
MISSING = frozenset({"", *_WORDS.split(), *_SIGNS.split()})


class Row(NamedTuple):
    """The cells of a row, its number as an editor or a spreadsheet shows it, and its source."""

    number: int
    cells: list[Cell]
    line: str = ""  # a workbook has none

    def filled(self) -> list[int]:
        """The positions of the cells that are not empty."""
        return [k for k, cell in enumerate(self.cells) if cell != ""]

    def at(self, k: int) -> Cell:
        """The cell at a position, which is empty past the row's end."""
        return self.cells[k] if k < len(self.cells) else ""

    def label(self) -> str:
        """The first cell that is not empty."""
        return as_text(next((cell for cell in self.cells if cell != ""), ""))

    def has_numbers(self) -> bool:
        return any(map(readings, self.cells))


class TableError(ValueError):
    """A file is no table, or could be read in more than one way."""


def _spelling(decimal: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{other} '])\d{{3}}(?:(?P=mark)\d{{3}})*"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return re.compile(rf"[+-]?(?:{digits}(?:e[+-]?\d+|d[+-]\d+)?|inf|infinity)", re.ASCII)


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u00a0\u202f\u2009\u2019０１２３４５６７８９．－＋", "--   '0123456789.-+"
)
_PLAIN = re.compile(r"-?\d+\.(\d{1,2}|\d{4,})(e[+-]?\d+)?", re.ASCII)  # no thousands, so quick
_LONGEST_NUMBER = 400


@lru_cache(maxsize=2**15)
def readings(cell: Cell) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    if isinstance(cell, float):
        return dict.fromkeys(_SPELLINGS, cell)
    if len(cell) > _LONGEST_NUMBER:
        return {}
    if _PLAIN.fullmatch(cell):
        return {".": float(cell)}
    text, found = cell.lower() if cell.isascii() else cell.translate(_TYPOGRAPHY).lower(), {}
    for decimal, spelling in _SPELLINGS.items():
        if match := spelling.fullmatch(text):
            plain = text.replace(match["mark"], "") if match["mark"] else text
            found[decimal] = float(plain.replace(",", ".").replace("d", "e"))
    return found


def number(cell: Cell) -> float | None:
    """The cell's value, with a decimal point where either mark would do."""
    found = readings(cell)
    return found.get(".", found.get(","))


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:.15g}"
