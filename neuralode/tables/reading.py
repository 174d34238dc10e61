"""`read_table`, and the table that it returns."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral

import numpy as np

from neuralode.arguments import refusing_unknown
from neuralode.tables import text_files
from neuralode.tables.cells import MISSING, Cell, Row, TableError, readings
from neuralode.tables.layout import TableLayout, find_layout
from neuralode.tables.workbooks import MAX_CELLS, read_sheet

MAX_BYTES = 2**28
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Table:
    """Columns by name or by position: float arrays with NaN for empty cells, or strings."""

    def __init__(self, names: list[str], columns: list[np.ndarray]) -> None:
        self.names, self._columns = names, columns

    def __getitem__(self, key: str | int) -> np.ndarray:
        if isinstance(key, Integral):
            if not -len(self.names) <= int(key) < len(self.names):
                raise IndexError(f"There is no column {key}, only the {len(self.names)} from 0.")
            return self._columns[int(key)]
        found = [k for k, name in enumerate(self.names) if name == key]
        if len(found) > 1:
            raise KeyError(f"Columns {found} are all named {key!r}. Choose one by its position.")
        if not found:
            close = difflib.get_close_matches(str(key), self.names, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"There is no column {key!r}, only {self.names}.{hint}")
        return self._columns[found[0]]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[np.ndarray]:
        """The columns, so that `t, c = table` works."""
        return iter(self._columns)

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._columns[0])

    def __repr__(self) -> str:
        return f"<Table of {len(self)} rows: {', '.join(self.names)}>"


@refusing_unknown({"sep": "delimiter", "skiprows": "skip", "na_values": "missing"})
def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: bool | str | None = "auto",
    skip: int = 0,
    delimiter: str | None = None,
    decimal: str | None = None,
    missing: Iterable[str] = (),
    text: Iterable[str | int] = (),
) -> Table:
    """Read a CSV, TSV, whitespace-separated or xlsx file.

    The encoding, delimiter, decimal mark and header are found from the contents. A file that
    could be read in two ways raises `ValueError`, naming the row and the option that settles it.

    Args:
        path: The file. Its contents tell its kind, not its name.
        sheet: A workbook's sheet, by name or position. By default the first with numbers.
        header: `True` if the first row holds the names, `False` if it holds data.
        skip: How many rows at the top to ignore.
        delimiter: The character between cells, or " " for any run of spaces and tabs.
        decimal: "." or ",".
        missing: Further words that mark a missing value, such as "n.d.".
        text: Columns, by name or position, to keep as strings.
    """
    header = False if header is None else header
    _check_options(header, skip, delimiter, decimal)
    words = {str(word).strip().lower() for word in _listed(missing)}
    absent = MISSING | words
    codes = {found.get(".", found.get(",")) for found in map(readings, words) if found}

    def is_missing(cell: Cell) -> bool:
        if isinstance(cell, str) and cell.lower() in absent:
            return True
        if not codes:
            return False
        found = readings(cell)  # -999 stands for -999.00 and -999,0 too
        return found.get(decimal or ".", found.get(",")) in codes

    try:
        rows, comments, found = _read_rows(path, sheet, skip, delimiter, decimal)
        layout = find_layout(rows, comments, header, is_missing)
        if found == "," and delimiter is None:
            _refuse_split_decimals(rows, layout)
        names, cells = _columns(layout, found)
        numbers = [row.number for row in layout.body]
        converter = _Converter(numbers, cells, decimal, found, is_missing)
        kept = {_position(names, key) for key in _listed(text)}
        columns = [
            _strings(column) if k in kept else converter.convert(name, column)
            for k, (name, column) in enumerate(zip(names, cells))
        ]
    except TableError as error:
        raise TableError(f"{os.fspath(path)}: {error}") from error.__cause__
    return Table(names, columns)


def _listed(items: Iterable) -> list:
    return [items] if isinstance(items, (str, int, float)) else list(items)


def _position(names: list[str], key: str | int) -> int:
    return int(Table(names, list(np.arange(len(names))))[key])


def _check_options(header: object, skip: object, delimiter: object, decimal: object) -> None:
    if header != "auto" and not isinstance(header, bool):
        raise ValueError(
            f'header is "auto", True or False, not {header!r}. For names in a later row, pass '
            "header=True with skip=."
        )
    if not isinstance(skip, int) or skip < 0:
        raise ValueError(f"skip is a number of rows, not {skip!r}.")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1):
        raise ValueError(f"delimiter is one character, not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is "." or ",", not {decimal!r}.')


def _read_rows(
    path: str | os.PathLike[str],
    sheet: str | int | None,
    skip: int,
    delimiter: str | None,
    decimal: str | None,
) -> tuple[list[Row], list[Row], str | None]:
    """The rows, the comments, and the delimiter, which a workbook does not have."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise TableError(f"It is larger than {MAX_BYTES:,} bytes. Use np.loadtxt or pandas.")
    if data.startswith(_OLD_EXCEL):
        raise TableError("It is an old or a password-protected workbook. Save it as plain xlsx.")
    if data.startswith(_ZIP):
        rows = [row for row in read_sheet(data, sheet, MAX_BYTES) if row.number > skip]
        return rows, [], None
    if sheet is not None:
        raise TableError(f"It is a text file, so it has no sheet {sheet!r}.")
    return text_files.split(text_files.decode(data), skip, delimiter, decimal)


def _refuse_split_decimals(rows: list[Row], layout: TableLayout) -> None:
    """Under one word, `1,5` may be one number or two."""
    if layout.header or not layout.body:
        return
    above = [row for row in rows if row.cells and row.number < layout.body[0].number]
    joined = (",".join(map(str, row.cells)) for row in layout.body)
    if above and all("," in readings(cell) and "." not in cell for cell in joined):
        raise TableError(
            f"Row {layout.body[0].number} may hold two columns, or one with a decimal comma. "
            'Pass delimiter="," or decimal=",".'
        )


def _columns(layout: TableLayout, delimiter: str | None) -> tuple[list[str], list[list[Cell]]]:
    """The names and the cells of the columns that have a name or a value."""
    header, body = layout
    if not body:
        raise TableError("It has no rows of data.")
    width = max(len(header), *(len(row.cells) for row in body))
    if width * len(body) > MAX_CELLS:
        raise TableError(f"It has more than {MAX_CELLS:,} cells.")
    if delimiter is not None:
        _check_widths(body, len(header or body[0].cells), delimiter)
    names = [_as_text(cell) for cell in header] + [""] * (width - len(header))
    cells = list(zip(*(row.cells + [""] * (width - len(row.cells)) for row in body)))
    used = [k for k in range(width) if names[k] or any(cell != "" for cell in cells[k])]
    if not header and delimiter is not None:  # an empty column still counts for positions
        used = list(range(used[0], used[-1] + 1))
    return [names[k] or f"column{i}" for i, k in enumerate(used)], [list(cells[k]) for k in used]


def _check_widths(body: list[Row], expected: int, delimiter: str) -> None:
    for number, cells in body:
        too_few = len(cells) < expected and delimiter == text_files.WHITESPACE
        if too_few or any(cells[expected:]):
            remedy = (
                "Spaces do not show which is missing: write NaN there."
                if too_few
                else "Put quotes around a cell that holds the delimiter, or name every column."
            )
            raise TableError(f"Row {number} has {len(cells)} cells, not {expected}. {remedy}")


def _as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:.15g}"


def _strings(column: list[Cell]) -> np.ndarray:
    strings = [_as_text(cell) for cell in column]
    # A fixed width would multiply one long note by the number of rows.
    return np.array(strings, str if max(map(len, strings)) <= 256 else object)


def _marks_proved(cells: Iterable[Cell]) -> set[str]:
    """The decimal marks without which one of the cells would be no number."""
    return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}


class _Converter:
    """Turns columns into arrays. A column's own cells tell its decimal mark, or else the file's."""

    def __init__(
        self,
        row_numbers: list[int],
        columns: list[list[Cell]],
        decimal: str | None,
        delimiter: str | None,
        is_missing: Callable[[Cell], bool],
    ) -> None:
        self._row_numbers, self._columns = row_numbers, columns
        self._decimal, self._delimiter, self._is_missing = decimal, delimiter, is_missing
        self._file_marks: set[str] | None = None

    def convert(self, name: str, column: list[Cell]) -> np.ndarray:
        present = [(i, cell) for i, cell in enumerate(column) if not self._is_missing(cell)]
        parsed = [readings(cell) for _, cell in present]
        if 2 * sum(map(bool, parsed)) < len(present):
            return _strings(column)
        first_proof = next((mark for found in parsed if len(found) == 1 for mark in found), None)
        decimal = self._decimal or first_proof
        values = np.full(len(column), np.nan)
        for (i, cell), found in zip(present, parsed):
            if not found or (decimal and decimal not in found):
                raise self._refusal(name, i, cell, decimal if found else None)
            if decimal is None and found["."] != found[","]:
                decimal = self._mark_from_context(name, i, str(cell))
            values[i] = found[decimal or "."]
        return values

    def _mark_from_context(self, name: str, i: int, cell: str) -> str:
        if self._file_marks is None:
            self._file_marks = _marks_proved(cell for column in self._columns for cell in column)
        if len(self._file_marks) == 1:
            return next(iter(self._file_marks))
        if "." in cell and self._delimiter != ";" and not self._file_marks:
            return "."
        raise TableError(
            f"{self._place(name, i)}, {cell!r} may be {readings(cell)['.']:g} or "
            f'{readings(cell)[","]:g}. Pass decimal="." or decimal=",".'
        )

    def _refusal(self, name: str, i: int, cell: Cell, decimal: str | None) -> TableError:
        if decimal:
            return TableError(
                f"{self._place(name, i)}, {cell!r} does not fit the decimal mark {decimal!r} of "
                "the other numbers. Correct it."
            )
        return TableError(
            f"{self._place(name, i)}, {cell!r} stands among numbers. Correct or remove it; or "
            f"pass missing=[{cell!r}] to read it as NaN, or text=[{name!r}] for strings."
        )

    def _place(self, name: str, i: int) -> str:
        return f"In row {self._row_numbers[i]}, column {name!r}"
