"""From rows of cells to named arrays."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from neuralode.tables.cells import Cell, Row, TableError, as_text, readings
from neuralode.tables.layout import TableLayout, find_layout
from neuralode.tables.options import TableOptions
from neuralode.tables.table import Table
from neuralode.tables.text_files import WHITESPACE, Sheet
from neuralode.tables.vocabulary import is_failed_reading
from neuralode.tables.workbooks import MAX_CELLS


class Columns:
    """The columns of a sheet. A column's own cells tell its decimal mark, or else the file's."""

    def __init__(self, sheet: Sheet, options: TableOptions) -> None:
        self.delimiter, self._options = sheet.delimiter, options
        layout = find_layout(sheet, options)
        header, self.body, self.notes = layout
        if not self.body:
            raise TableError("It has no rows of data.")
        if self.delimiter == "," and options.delimiter is None:
            _refuse_split_decimals(sheet.rows, layout)
        width = max(len(header), *(len(row.cells) for row in self.body))
        check_size(width * len(self.body))
        if self.delimiter is not None:
            self._check_widths(header)
        names = [as_text(cell) for cell in header] + [""] * (width - len(header))
        cells = list(zip(*(row.cells + [""] * (width - len(row.cells)) for row in self.body)))
        used = [k for k in range(width) if names[k] or any(cell != "" for cell in cells[k])]
        if not header and self.delimiter is not None:  # an empty column counts for positions
            used = list(range(used[0], used[-1] + 1))
        self.places = used
        self.names = [names[k] or f"column{i}" for i, k in enumerate(used)]
        self._cells = [cells[k] for k in used]
        positions = Table(self.names, list(np.arange(len(used))))
        self.kept_as_text = {int(positions[key]) for key in options.text}
        for row in filter(options.keeps, self.body):  # "#2" or "Total", among numbers
            if not readings(row.label()) and not options.is_missing(row.label()):
                self.kept_as_text.add(used.index(row.filled()[0]))
        self.arrays = [self._convert(i) for i in range(len(used))]

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks without which some cell would be no number."""
        found = (readings(cell) for column in self._cells for cell in column)
        return {mark for marks in found if len(marks) == 1 for mark in marks}

    def _check_widths(self, header: list[Cell]) -> None:
        expected, spaced = len(header or self.body[0].cells), self.delimiter == WHITESPACE
        wrong = [
            row
            for row in self.body
            if any(row.cells[expected:]) or (spaced and len(row.cells) < expected)
        ]
        if not wrong:
            return
        row, every = wrong[0], len(wrong) == len(self.body)
        if len(row.cells) > expected:
            remedy = "Put quotes around a cell that holds the delimiter, or name every column"
        elif every:
            remedy = "Put quotes around a name that holds a space, or write NaN for a missing value"
        else:
            remedy = "Spaces do not show which is missing: write NaN there"
        if every:
            remedy += f"; to do without the names, pass skip={row.number - 1}"
        else:
            remedy += (
                f"; to leave such rows out, pass {self._options.adding('drop', _numbers(wrong))}"
            )
        raise TableError(f"Row {row.number} has {len(row.cells)} cells, not {expected}. {remedy}.")

    def _convert(self, k: int) -> np.ndarray:
        column = self._cells[k]
        if k in self.kept_as_text:
            return strings(column)
        present = [(i, cell) for i, cell in enumerate(column) if not self._options.is_missing(cell)]
        parsed = [readings(cell) for _, cell in present]
        if 2 * sum(map(bool, parsed)) < len(present):
            words = dict.fromkeys(
                str(cell) for (_, cell), found in zip(present, parsed) if not found
            )
            if any(parsed) and all(map(is_failed_reading, words)):
                self.notes.append(
                    f"Column {self.names[k]!r} is read as strings, since it is mostly text such as "
                    f"{next(iter(words))!r}. Pass {self._options.adding('missing', words)} for "
                    f"numbers with NaN there, or {self._as_text(k)} for strings."
                )
            return strings(column)
        if strays := [i for (i, _), found in zip(present, parsed) if not found]:
            raise self._stray_text(k, strays)
        first_proof = next((mark for found in parsed if len(found) == 1 for mark in found), None)
        decimal = self._options.decimal or first_proof
        values = np.full(len(column), np.nan)
        for (i, _), found in zip(present, parsed):
            if decimal and decimal not in found:
                whose = "that was passed" if self._options.decimal else "of the other numbers"
                raise TableError(
                    f"{self._place(k, i)} does not fit the decimal mark {decimal!r} {whose}. "
                    "Correct it."
                )
            if decimal is None and found["."] != found[","]:
                decimal = self._mark_from_context(k, i)
            values[i] = found[decimal or "."]
        return values

    def _mark_from_context(self, k: int, i: int) -> str:
        cell = str(self._cells[k][i])
        if len(self.marks) == 1:
            return next(iter(self.marks))
        if "." in cell and self.delimiter != ";" and not self.marks:
            return "."
        doubt = f"{self._place(k, i)} may be {readings(cell)['.']:g} or {readings(cell)[',']:g}"
        if self.marks:  # either option would fail on another column
            raise TableError(f"{doubt}, since the file has both decimal marks. Write it with one.")
        raise TableError(f'{doubt}. Pass decimal="." or decimal=",".')

    def _stray_text(self, k: int, strays: list[int]) -> TableError:
        adding = self._options.adding
        words = [str(self._cells[k][i]) for i in strays]
        return TableError(
            f"{self._place(k, strays[0])} stands among numbers. Correct it; or pass "
            f"{adding('missing', words)} to read it as NaN, "
            f"{self._as_text(k)} for strings, or "
            f"{adding('drop', _numbers(self.body[i] for i in strays))} to leave such rows out."
        )

    def _as_text(self, k: int) -> str:
        name = self.names[k]
        return self._options.adding("text", [name if self.names.count(name) == 1 else k])

    def _place(self, k: int, i: int) -> str:
        return f"In row {self.body[i].number}, column {self.names[k]!r}, {self._cells[k][i]!r}"


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise TableError(f"It has more than {MAX_CELLS:,} cells. Use np.loadtxt or pandas.")


def strings(column: Sequence[Cell]) -> np.ndarray:
    texts = list(map(as_text, column))
    # A fixed width would multiply one long note by the number of rows.
    return np.array(texts, str if max(map(len, texts)) <= 256 else object)


def _numbers(rows: Iterable[Row]) -> list[int]:
    return [row.number for row in rows]


def _refuse_split_decimals(rows: list[Row], layout: TableLayout) -> None:
    """Under one word, `1,5` may be one number or two."""
    if layout.header:
        return
    above = [row for row in rows if row.cells and row.number < layout.body[0].number]
    joined = (",".join(map(str, row.cells)) for row in layout.body)
    if above and all("," in readings(cell) and "." not in cell for cell in joined):
        raise TableError(
            f"Row {layout.body[0].number} may hold two columns, or one with a decimal comma. "
            'Pass delimiter="," or decimal=",".'
        )
