"""Telling the rows of data from those around them, and accounting for every row left out."""

import re
from typing import NamedTuple

from neuralode.tables.cells import Cell, Row, TableError, as_text, readings
from neuralode.tables.comments import rows_among
from neuralode.tables.headers import HeaderFinder
from neuralode.tables.indexed import align_with_row_names, has_numbers_for_names
from neuralode.tables.options import TableOptions
from neuralode.tables.survey import Survey
from neuralode.tables.text_files import Sheet
from neuralode.tables.vocabulary import STATISTIC, SUMMARY


class TableLayout(NamedTuple):
    """The header's cells (none if there is no header), the rows of data, and what to warn of."""

    header: list[Cell]
    body: list[Row]
    notes: list[str]


def find_layout(sheet: Sheet, options: TableOptions) -> TableLayout:
    """Split the rows as `options.header` says. With "auto", the data begin where the numbers do."""
    rows = [row for row in sheet.rows if row.filled() and not options.drops(row)]
    comments = sheet.comments
    opens_with_comment = comments and comments[0].number == 1
    if options.header is True and opens_with_comment and rows and rows[0].has_numbers():
        rows, comments = [comments[0], *rows], comments[1:]
    marked, notes = rows_among(comments, rows, options)
    rows = sorted(rows + marked, key=lambda row: row.number)
    notes += _joined_rows(rows, sheet.delimiter, options)
    if not rows or options.header is False:
        return TableLayout([], rows, notes)
    rows = align_with_row_names(rows, sheet.delimiter)
    if options.header is True:
        return TableLayout(rows[0].cells, rows[1:], notes)
    header, body, more = _find_unaided(rows, comments, Survey(rows, options))
    return TableLayout(header, body, notes + more)


def _find_unaided(rows: list[Row], comments: list[Row], survey: Survey) -> TableLayout:
    options = survey.options
    start = _first_of_data(rows, survey)
    if start is None:
        return _without_numeric_columns(rows)
    body = rows[start:]
    columns = sorted({k for row in body if row.has_numbers() for k in row.filled()})
    summaries, remarks = _take_footer(body, columns, survey)
    _refuse_text_rows(body, survey)
    titles = [row for row in rows[:start] if _is_note(row, columns)]
    above = [row for row in rows[:start] if not _is_note(row, columns)]
    finder = HeaderFinder(survey, body[0], columns, titles + summaries + remarks)
    header = finder.find(above) if above else []
    names, notes = finder.commented(comments, header), finder.notes
    if names is None and has_numbers_for_names(body, survey, notes, finder.as_header(body[0], [])):
        names = body.pop(0)
    for row in summaries:
        notes.append(
            f"Row {row.number}, {row.label()!r}, is left out as a summary of the rows above. "
            + _keep_or_drop(summaries, options)
        )
    top = (names or body[0]).number
    for row in above[: len(above) - len(header)]:
        if _is_like_data(row, columns, survey):
            notes.append(
                f"Row {row.number} holds numbers, but is left out since it is above the header in "
                f"row {top}. If that is right, pass {options.adding('drop', [row.number])}."
            )
    for row in titles + remarks:
        if _may_be_a_row(row, columns, row.number > top):
            notes.append(
                f"Row {row.number}, {row.label()!r}, is left out as a note. If it is data, write "
                f"it as the other rows are; if not, pass {options.adding('drop', [row.number])}."
            )
    return TableLayout(names.cells if names else [], body, notes)


def _without_numeric_columns(rows: list[Row]) -> TableLayout:
    if any(map(Row.has_numbers, rows)):
        doubt = (
            f"Row {rows[0].number} is taken for the header, though it holds numbers. Pass "
            "header=True or header=False."
        )
        return TableLayout(rows[0].cells, rows[1:], [doubt] if rows[0].has_numbers() else [])
    if len(rows) == 1:
        raise TableError(f"It has no rows of data, only the text in row {rows[0].number}.")
    raise TableError(
        "It has no column of numbers. If that is right, pass header=True or header=False; "
        "otherwise check delimiter=."
    )


def _first_of_data(rows: list[Row], survey: Survey) -> int | None:
    plain = (i for i, row in enumerate(rows) if row.has_numbers() and not survey.words(row))
    start = next(plain, None)
    if start is None or not survey.numeric:
        return None
    start = next((i for i in range(start) if survey.options.keeps(rows[i])), start)
    first_text = next((i for i in range(start) if survey.words(rows[i])), start)
    single = len(rows[start].cells) == 1
    while start > 0 and not survey.words(row := rows[start - 1]):  # its values are all missing
        marks = {as_text(row.at(k)) for k in survey.numeric} - {""}
        if not survey.is_followed_by(row, rows[start]):
            if survey.is_units(row) and not (single or _names_a_sample(row, survey)):
                break
            under_names = first_text < start - 1 and (single or len(row.cells) > 1)
            if "Na" in marks or not (under_names or marks):  # Na is sodium
                break
        start -= 1
    return start


def _names_a_sample(row: Row, survey: Survey) -> bool:
    """`blank,-` has no value, whereas `-,-` and `(name),-` have no unit."""
    labels = row._replace(cells=["" if k in survey.numeric else c for k, c in enumerate(row.cells)])
    return not survey.is_units(labels)


def _take_footer(
    body: list[Row], columns: list[int], survey: Survey
) -> tuple[list[Row], list[Row]]:
    """Remove the summaries and the notes from the end of `body`, and return them."""
    summaries: list[Row] = []
    remarks: list[Row] = []
    while len(columns) > 1 and len(body) > 1 and not survey.options.keeps(last := body[-1]):
        apart = len(last.cells) == 1 or last.number > body[-2].number + 1
        # Alone, "Std" or "N" may name a sample. Under a mean it does not.
        lead = next((r for r in reversed(body) if not STATISTIC.fullmatch(r.label())), last)
        if SUMMARY.fullmatch(lead.label()):
            summaries.insert(0, body.pop())
        elif _is_note(last, columns) and (apart or survey.words(last)):
            if survey.is_followed_by(body[-2], last):
                break
            remarks.insert(0, body.pop())
        else:
            break
    return summaries, remarks


def _keep_or_drop(rows: list[Row], options: TableOptions) -> str:
    labels = [row.number for row in rows]
    return (
        f"Pass {options.adding('keep', labels)} to read such rows, or "
        f"{options.adding('drop', labels)} to leave them out."
    )


def _refuse_text_rows(body: list[Row], survey: Survey) -> None:
    options = survey.options
    rows = [row for row in body if not row.has_numbers() and len(row.filled()) > 1]
    rows = [row for row in rows if survey.words(row) and not options.keeps(row)]
    if rows:
        row, words = rows[0], [word for each in rows for word in survey.words(each)]
        begins = any(later.has_numbers() for later in body if later.number > row.number)
        raise TableError(
            f"Row {row.number} has only text, such as {words[0]!r}, but there are numbers above "
            f"it. If the text marks a missing value, pass {options.adding('missing', words)}; "
            + (f"if the table begins there, skip={row.number - 1}; " if begins else "")
            + f"if such rows are no data, {options.adding('drop', [r.number for r in rows])}."
        )


def _is_note(row: Row, columns: list[int]) -> bool:
    lone = len(filled := row.filled()) == 1 and filled[0] <= columns[0]
    return len(columns) > 1 and lone and not row.has_numbers()


def _is_like_data(row: Row, columns: list[int], survey: Survey) -> bool:
    """Unlike a setting, which is a word and a number."""
    numeric = survey.numeric.intersection(columns)
    count = sum(bool(readings(row.at(k))) for k in numeric)
    return bool(readings(row.label())) or (count > 1 and 2 * count > len(numeric))


def _may_be_a_row(note: Row, columns: list[int], under_names: bool) -> bool:
    """Whether a lone cell is a row that was written with another delimiter."""
    label = note.label()
    parts = [part for part in re.split(r"[\s;|]+|(?<!\d),|,(?!\d)", label) if part]
    parts = parts if len(parts) > 1 else label.split(",")
    numbers = sum(bool(readings(part)) for part in parts)
    labels = under_names and (numbers > 1 or " " not in label)  # "A;1", but not "Page 1"
    return numbers >= max(1, len(parts) - labels) and len(parts) <= len(columns)


def _joined_rows(rows: list[Row], delimiter: str | None, options: TableOptions) -> list[str]:
    """Warnings where two stray quotes, such as ditto marks, have made one cell of whole rows."""
    return [
        f"Row {row.number} has a quoted cell that runs over lines shaped like rows. If they are "
        f"rows, remove the quotes; if not, pass {options.adding('keep', [row.number])}."
        for row in rows
        if delimiter
        and "\n" in row.line
        and len({line.count(delimiter) for line in row.line.split("\n")}) == 1
        and all(re.search(r"\d", line) for line in row.line.split("\n"))
        and not options.keeps(row)
    ]
