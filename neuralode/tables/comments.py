"""Lines that have a comment's mark but a row's shape, such as `#2,0.3`."""

import re
from collections import Counter

from neuralode.tables.cells import Row, TableError, as_text, number, readings
from neuralode.tables.options import TableOptions
from neuralode.tables.survey import Survey
from neuralode.tables.text_files import COMMENT
from neuralode.tables.vocabulary import QUANTITY, is_failed_reading

_NAME = re.compile(r"#(\d+[^\W\d]?|\d+[-_]\w+|[^\W\d].*)")


def rows_among(
    comments: list[Row], rows: list[Row], options: TableOptions
) -> tuple[list[Row], list[str]]:
    """The comments that are rows of data, and a warning about any that may be."""
    if not comments:
        return [], []
    data = list(filter(Row.has_numbers, rows))
    all_marked = not data
    data = data or list(filter(Row.has_numbers, comments))
    if not data:
        return [], []
    survey = Survey(data, options)
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    above = [row for row in rows if row.number < data[0].number and not row.has_numbers()]
    names = next((row for row in reversed(above) if len(row.filled()) >= max(width - 1, 2)), None)
    top = names.number if names else 0
    opening = names.number if names else data[0].number

    def is_shaped(row: Row) -> bool:
        if row.number < top or not min(2, width) <= len(row.cells) or any(row.cells[width:]):
            return False
        first, rest = as_text(row.cells[0]), row._replace(cells=["", *row.cells[1:]])
        attached, words = bool(_NAME.fullmatch(_marked(row).label())), survey.words(rest)
        if words:
            failed = all(map(is_failed_reading, words))
            return (failed and (attached or bool(readings(first)))) or (
                attached and first.isdigit()
            )
        if readings(first):
            return True
        # Above the table, "#gain,20" is a setting.
        fits = 0 not in survey.numeric or row.number > opening or bool(re.search(r"\d", first))
        return fits and rest.has_numbers()

    kept: list[Row] = []
    doubtful: list[Row] = []
    for comment in comments:
        row = _marked(comment)
        if row.number in options.keep or (is_shaped(comment) and not options.drops(row)):
            is_data = options.keeps(row) or (all_marked and _NAME.fullmatch(row.label()))
            (kept if is_data else doubtful).append(row)
    if not doubtful:
        return kept, []
    first, marks = doubtful[0], [row.label()[0] for row in doubtful]
    more = f" and {len(doubtful) - 1} more like it" if len(doubtful) > 1 else ""
    advice = (
        f"Pass {options.adding('keep', marks)} to read such rows, or "
        f"{options.adding('drop', marks)} to leave them out."
    )
    named = [row for row in doubtful if _NAME.fullmatch(row.label())]
    if named and _may_hold_names(data, above):
        raise TableError(
            f"Row {named[0].number} may be commented out, or be data of the name "
            f"{named[0].label()!r}. {advice}"
        )
    return kept, [f"Row {first.number}, {first.line!r},{more} is left out as a comment. {advice}"]


def _marked(comment: Row) -> Row:
    """The comment with its mark as a part of the first cell."""
    mark = COMMENT.match(comment.line)
    assert mark is not None
    gap = " " if comment.line[mark.end() :].startswith(" ") else ""
    first = f"{mark[1]}{gap}{as_text(comment.at(0))}".strip()
    return comment._replace(cells=[first, *comment.cells[1:]])


def _may_hold_names(data: list[Row], above: list[Row]) -> bool:
    """Whether the first column could name samples, unlike one of times or of fractions."""
    if any(QUANTITY.fullmatch(as_text(row.at(0))) for row in above if len(row.filled()) > 1):
        return False
    values = (number(row.cells[0]) for row in data)
    return all(value is None or value.is_integer() for value in values)
