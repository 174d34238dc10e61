"""Headers that leave the column of row names unnamed, as pandas and R write them."""

import re
from itertools import pairwise

from neuralode.tables.cells import Row, TableError, as_text, number, readings
from neuralode.tables.survey import Survey
from neuralode.tables.vocabulary import IDENTIFIER, in_one_series

_FAR = 3  # times the size of a column's values, beyond which a number is not one of them


def align_with_row_names(rows: list[Row], delimiter: str | None) -> list[Row]:
    """The rows, with an empty first name in a header that R left one name short."""
    if delimiter is None or len(rows) < 2:
        return rows
    width = len(rows[-1].cells)
    at = next((i for i in reversed(range(len(rows))) if len(rows[i].cells) != width), None)
    if at is None or not len(rows[at].filled()) == len(rows[at].cells) == width - 1:
        return rows
    names, body = rows[at], rows[at + 1 :]
    labels = [as_text(row.cells[0]) for row in body]
    if len(set(labels)) < len(labels) or not all(row.cells[-1] != "" for row in body):
        return rows
    if not (_quoted_as_by_r(names, body) or _named_without_quotes(names, body, delimiter)):
        return rows
    return [*rows[:at], names._replace(cells=["", *names.cells]), *body]


def _is_all_quoted(row: Row) -> bool:
    return '"' in row.line and not re.search(r"\w", re.sub(r'"[^"]*"', "", row.line))


def _quoted_as_by_r(names: Row, body: list[Row]) -> bool:
    """R quotes names and row names, but no numbers and no NA."""
    begin_quoted = all(row.line.startswith('"') for row in body)
    return _is_all_quoted(names) and begin_quoted and not _is_all_quoted(body[0])


def _named_without_quotes(names: Row, body: list[Row], delimiter: str) -> bool:
    """Unless a decimal comma, a space in a label or a last column of notes made the extra cell."""
    if len(names.cells) < 2 or names.has_numbers():
        return False
    if not all(readings(row.cells[-1]) or row.cells[-1] == "NA" for row in body):
        return False
    if (
        delimiter == ","
        and any(
            all(re.fullmatch(r"[-+]?\d+,\d+", f"{row.cells[k]},{row.cells[k + 1]}") for row in body)
            for k in range(len(names.cells))
        )
        and not any("." in row.line for row in body)
    ):
        return False
    if all(not readings(row.cells[0]) for row in body):
        return not IDENTIFIER.fullmatch(names.label())
    return len(body) > 1 and all(
        row.cells[0] == str(1 + row.number - body[0].number) for row in body
    )


def has_numbers_for_names(body: list[Row], survey: Survey, notes: list[str], advice: str) -> bool:
    """Whether the first of the rows, which has no header above it, is one: `,220,221`.

    It raises or adds to `notes` where that is in doubt. `advice` makes the row the header.
    """
    if len(body) < 2 or survey.options.keeps(body[0]):
        return False
    first, rest = body[0], body[1:]
    corner = min(k for row in rest for k in row.filled())
    places = [k for k in first.filled() if readings(first.cells[k])]
    names = [number(first.cells[k]) or 0.0 for k in places]
    if not names or len(set(names)) < len(names):
        return False
    counts = [as_text(first.cells[k]) for k in places] == [str(i) for i in range(len(names))]
    ordered = len(names) > 1 and names in (sorted(names), sorted(names, reverse=True))
    label = as_text(first.at(corner))
    unnamed = not label and all(row.at(corner) != "" for row in rest)
    labelled = corner not in survey.numeric and not in_one_series(label, rest[0].label())
    if not (unnamed or labelled or (counts and len(names) > 2)):
        return False
    columns = [[x for row in rest if (x := number(row.at(k))) is not None] for k in places]
    pairs = [(name, column) for name, column in zip(names, columns) if column]
    far = bool(pairs) and all(abs(x) > _FAR * max(map(abs, column)) for x, column in pairs)
    outside = any(not 2 * min(c) - max(c) <= x <= 2 * max(c) - min(c) for x, c in pairs)
    keep = survey.options.adding("keep", [first.number])
    choice = f"If it holds names, pass {advice}; if data, {keep}."
    if unnamed:
        indexed = [as_text(row.at(corner)) for row in rest[:3]] == ["0", "1", "2"][: len(rest)]
        quoted = _is_all_quoted(first) and not _is_all_quoted(rest[0])
        # Numbers may well begin at 0 or at 0 and 1, in a row whose time is missing.
        counted = counts and (len(names) > 2 or corner not in survey.numeric)
        if counted or (indexed and len(rest) > 1) or quoted or (far and ordered):
            return True
        doubtful = (outside and len(rest) > 2) or far or (ordered and len(names) > 2)
    elif labelled:
        steps = {round(b - a, 9) for a, b in pairwise(names)}
        regular = ordered and ((far and len(rest) > 1) or (len(names) > 3 and len(steps) == 1))
        doubtful = bool(IDENTIFIER.fullmatch(label))
        if not (doubtful or regular):
            return False
    else:
        doubtful = False
    if doubtful:
        raise TableError(f"Row {first.number} may be a header whose names are numbers. {choice}")
    notes.append(f"Row {first.number} is read as data, but may be a header. {choice}")
    return False
