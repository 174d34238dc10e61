"""`read_table`: from a file of any kind to a table."""

import os
import warnings
from collections.abc import Iterable

from neuralode.arguments import refusing_unknown
from neuralode.errors import user_stacklevel
from neuralode.tables.cells import TableError
from neuralode.tables.columns import Columns
from neuralode.tables.decoding import decode_lines
from neuralode.tables.long_files import read_lines
from neuralode.tables.options import TableOptions, listed
from neuralode.tables.table import Table
from neuralode.tables.text_files import Sheet
from neuralode.tables.workbooks import read_sheet

MAX_BYTES = 2**28
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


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
    keep: Iterable[str | int] = (),
    drop: Iterable[str | int] = (),
) -> Table:
    """Read a CSV, TSV, whitespace-separated or xlsx file.

    The encoding, delimiter, decimal mark and header are found from the contents. A file that
    could be read in two ways raises `ValueError`, naming the row and the option that settles it.
    A row that looks like data is never left out without a warning.

    Args:
        path: The file. Its contents tell its kind, not its name.
        sheet: A workbook's sheet, by name or position. By default the first with numbers.
        header: `True` if the first row holds the names, `False` if it holds data.
        skip: How many rows at the top to ignore.
        delimiter: The character between cells, or " " for any run of spaces and tabs.
        decimal: "." or ",".
        missing: Further words that mark a missing value, such as "n.d.".
        text: Columns, by name or position, to keep as strings.
        keep: Rows to read though they look like comments or totals, by number (from 1) or prefix.
        drop: Rows to leave out without a warning, given likewise.
    """
    header = False if header is None else header
    options = TableOptions(
        header, skip, delimiter, decimal, listed(missing), listed(text), listed(keep), listed(drop)
    )
    try:
        table, notes = _read(path, sheet, options)
    except TableError as error:
        raise TableError(f"{os.fspath(path)}: {error}") from error.__cause__
    for note in notes:
        warnings.warn(f"{os.fspath(path)}: {note}", stacklevel=user_stacklevel())
    return table


def _read(
    path: str | os.PathLike[str], sheet: str | int | None, options: TableOptions
) -> tuple[Table, list[str]]:
    with open(path, "rb") as file:
        # Windows commits all the memory that a read asks for.
        size = min(os.fstat(file.fileno()).st_size, MAX_BYTES)
        data = file.read(size + 1)
        if len(data) > size:  # a pipe has no size
            data += file.read(MAX_BYTES - size)
    if len(data) > MAX_BYTES:
        raise TableError(f"It is larger than {MAX_BYTES:,} bytes. Use np.loadtxt or pandas.")
    if data.startswith(_OLD_EXCEL):
        raise TableError("It is an old or a password-protected workbook. Save it as plain xlsx.")
    if data.startswith(_ZIP):
        rows = [row for row in read_sheet(data, sheet, MAX_BYTES) if row.number > options.skip]
        columns = Columns(Sheet(rows, [], None), options)
        return Table(columns.names, columns.arrays), columns.notes
    if sheet is not None:
        raise TableError(f"It is a text file, so it has no sheet {sheet!r}. Leave out sheet=.")
    return read_lines(decode_lines(data), options)
