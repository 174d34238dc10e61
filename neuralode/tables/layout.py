"""Telling titles, the header, units and notes from the rows that hold data."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from neuralode.errors import user_stacklevel
from neuralode.tables.cells import Cell, Row, TableError, readings

_UNIT = re.compile(
    r"[\[(].*[\])]|.*[/%°^²³].*|[-–1]?|[kMGcdmµμunp]?(?:s|m|g|l|L|mol|M|K|Pa|bar|N|J|W|V|A|Hz|S)"
    r"|(?i:h|d|y|a|C|min|sec|hr|yr|ppm|ppb|deg\w*|units?|(?:second|minute|hour|day|week|year)s?)"
)
_FAILED_READING = re.compile(r"[<>~≤≥].*\d|#.*[!?]|\?+|n\.d\.?|b\.?d\.?l\.?|<?\s*lo[dq]", re.I)
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)
_STATISTIC = re.compile(
    r"(r?sd|se|sem|cv|std?\.? ?(dev|err)?\w*\.?|min|max|median|n|count):?", re.I
)


class TableLayout(NamedTuple):
    """The header's cells (none if there is no header) and the rows of data."""

    header: list[Cell]
    body: list[Row]


def _filled(row: Row) -> list[int]:
    return [k for k, cell in enumerate(row.cells) if cell != ""]


def find_layout(
    rows: list[Row], comments: list[Row], header: bool | str, is_missing: Callable[[Cell], bool]
) -> TableLayout:
    """Split `rows` as `header` says. With "auto", the data begin where the numbers do."""
    rows = [row for row in rows if _filled(row)]
    if header is True and comments and comments[0].number == 1 and rows and _has_numbers(rows[0]):
        return TableLayout(comments[0].cells, rows)
    if not rows or header is False:
        return TableLayout([], rows)
    if header is True:
        return TableLayout(rows[0].cells, rows[1:])
    numeric = _numeric_columns(rows, is_missing)

    def has_text(row: Row) -> bool:
        cells = (cell for k, cell in enumerate(row.cells) if k in numeric)
        return any(not readings(cell) and not is_missing(cell) for cell in cells)

    start = next((i for i, r in enumerate(rows) if _has_numbers(r) and not has_text(r)), None)
    if not numeric or start is None:
        if any(map(_has_numbers, rows)):
            return TableLayout(rows[0].cells, rows[1:])
        raise TableError(
            "It has no column of numbers. If that is right, pass header=True or header=False; "
            "otherwise check delimiter=."
        )
    # Rows of missing values just under the header are data too.
    while start > 1 and not has_text(rows[start - 1]) and not _is_units(rows[start - 1]):
        if len(rows[start - 1].cells) == 1 or not any(map(has_text, rows[: start - 1])):
            break
        start -= 1
    body = rows[start:]
    columns = sorted({k for row in body if _has_numbers(row) for k in _filled(row)})
    _drop_footer(body, columns, has_text)
    for row in body:
        if len(_filled(row)) > 1 and not _has_numbers(row) and has_text(row):
            word = next(cell for cell in reversed(row.cells) if not is_missing(cell))
            raise TableError(
                f"Row {row.number} has only text, such as {word!r}, but there are numbers above "
                f"it. If the table begins there, pass skip={row.number - 1}; if the text marks a "
                f"missing value, missing=[{word!r}]; otherwise remove the row."
            )
    names = _header(rows[:start], columns, numeric) or _commented_header(comments, body[0])
    return TableLayout(names, body)


def _drop_footer(body: list[Row], columns: list[int], has_text: Callable[[Row], bool]) -> None:
    def label(row: Row) -> str:
        return str(row.cells[_filled(row)[0]])

    while len(columns) > 1 and len(body) > 1:
        last = body[-1]
        apart = len(last.cells) == 1 or last.number > body[-2].number + 1
        # Alone, "Std" or "N" may name a sample. Under a mean it does not.
        lead = next((r for r in reversed(body) if not _STATISTIC.fullmatch(label(r))), last)
        if _SUMMARY.fullmatch(label(lead)):
            warnings.warn(
                f"Row {last.number}, {label(last)!r}, is left out as a summary of the rows above. "
                "Pass header=True to keep every row.",
                stacklevel=user_stacklevel(),
            )
        elif not (_is_note(last, columns) and (apart or has_text(last))):
            return
        body.pop()


def _has_numbers(row: Row) -> bool:
    return any(map(readings, row.cells))


def _is_note(row: Row, columns: list[int]) -> bool:
    return len(filled := _filled(row)) == 1 and filled[0] <= columns[0] and not _has_numbers(row)


def _is_units(row: Row) -> bool:
    units = sum(bool(_UNIT.fullmatch(str(row.cells[k]))) for k in _filled(row))
    return 2 * units >= len(_filled(row))


def _numeric_columns(rows: list[Row], is_missing: Callable[[Cell], bool]) -> set[int]:
    """The columns that hold mostly numbers, in the rows that hold any."""
    balance: Counter[int] = Counter()
    for row in filter(_has_numbers, rows):
        for k, cell in enumerate(row.cells):
            if not is_missing(cell):
                balance[k] += 3 if readings(cell) else -2
    return {k for k, votes in balance.items() if votes > 0}


def _header(above: list[Row], columns: list[int], numeric: set[int]) -> list[Cell]:
    """The names among the rows above the data."""
    if len(columns) > 1:
        above = [row for row in above if not _is_note(row, columns)]
    if not above:
        return []
    last = above[-1]
    cells = [last.cells[k] for k in _filled(last) if k in numeric]
    words = [str(cell) for cell in cells if not readings(cell)]
    if words and (len(words) < len(cells) or any(map(_FAILED_READING.fullmatch, words))):
        word = words[0]
        raise TableError(
            f"Row {last.number} looks like data, but has {word!r} in a column of numbers. "
            f"If it is the header, pass skip={last.number - 1}, header=True; if it is a note, "
            f"skip={last.number}; if the text marks a missing value, missing=[{word!r}]."
        )
    if len(above) > 1 and _is_units(last):
        names = above[-2]
        if set(_filled(names)) >= set(_filled(last)) and not _has_numbers(names):
            return names.cells
    return last.cells


def _commented_header(comments: list[Row], first: Row) -> list[Cell]:
    """The names in a comment just above the data, where `np.savetxt` puts them."""
    for row in comments:
        fits = len(row.cells) == len(first.cells) and not _has_numbers(row)
        if row.number == first.number - 1 and fits:
            return row.cells
    return []
