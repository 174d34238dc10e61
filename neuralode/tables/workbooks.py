"""From the bytes of an xlsx workbook to rows of cells."""

import contextlib
import datetime
import io
import warnings
import zipfile
from typing import Any

from neuralode.tables.cells import Cell, Row, TableError

MAX_CELLS = 20_000_000


def read_sheet(data: bytes, sheet: str | int | None, max_bytes: int) -> list[Row]:
    """The rows of the given sheet, or of the first visible one that holds a number."""
    import openpyxl

    try:
        unpacked = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unpacked > max_bytes:
            raise TableError(f"It unpacks to {unpacked:,} bytes; the limit is {max_bytes:,}.")
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
            stack.callback(values.close)
            stack.callback(formulas.close)
            rows: list[Row] = []
            for name in _candidates(values, sheet):
                found = _rows(values[name], formulas[name])
                if any(isinstance(cell, float) for row in found for cell in row.cells):
                    return found
                rows = rows or found
            return rows
    except (TableError, MemoryError):
        raise
    except Exception as error:  # damaged bytes make zipfile and the XML parser raise many kinds
        raise TableError(f"It is damaged, or is no xlsx workbook ({error!r}).") from error


def _candidates(book: Any, sheet: str | int | None) -> list[str]:
    names = [page.title for page in book.worksheets]
    if sheet is None:
        return [name for name in names if book[name].sheet_state == "visible"]
    if isinstance(sheet, int) and -len(names) <= sheet < len(names):
        return [names[sheet]]
    if sheet not in names:
        raise TableError(f"It has no sheet {sheet!r}, only {names}.")
    return [str(sheet)]


def _rows(values: Any, formulas: Any) -> list[Row]:
    for page in (values, formulas):
        page.reset_dimensions()  # some programs record a wrong extent
    rows, count = [], 0
    for number, (shown, written) in enumerate(zip(values.rows, formulas.rows), 1):
        count += len(shown) + 10
        if count > MAX_CELLS:
            raise TableError(f"The sheet has more than {MAX_CELLS:,} cells.")
        for result, source in zip(shown, written):
            if source.data_type == "f" and result.value is None and result.data_type != "str":
                raise TableError(
                    f"Row {number} has a formula with no stored result, in {source.coordinate}. "
                    "Open the workbook in a spreadsheet program and save it again."
                )
        if shown:
            rows.append(Row(number, [_cell(cell.value) for cell in shown]))
    return rows


def _cell(value: Any) -> Cell:
    if type(value) in (int, float):
        return float(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value).strip()
