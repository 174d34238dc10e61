"""From the lines of a text file to rows of cells."""

import csv
import re
from typing import NamedTuple

from neuralode.tables.cells import Cell, Row, TableError, readings
from neuralode.tables.options import TableOptions

COMMENT = re.compile(r"\s*(#(?!N/A|NV\b|[A-Z/0]+[!?])|%\s|//)")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBERED = re.compile(r"\s*#\d+\s*[,;|\s]\s*[-+.]?\d")  # a sample such as #2, then a number
_WORD = re.compile(
    r'"([^"]*)"|([^\W\d]\S* [(\[][^()\[\]]*[)\]](?!\S)|[^ \t]+)'
)  # "time (d)" is one
SAMPLE = 1000  # lines from which the delimiter is told
WHITESPACE = " "


class Sheet(NamedTuple):
    """A file's rows, its comments split likewise, and the delimiter, which a workbook lacks."""

    rows: list[Row]
    comments: list[Row]
    delimiter: str | None


def split(numbered_lines: dict[int, str], options: TableOptions) -> Sheet:
    """The rows on the given lines, which are keyed by their numbers from 1."""
    lines = {n: line for n, line in numbered_lines.items() if n > options.skip}
    delimiter = options.delimiter
    if hint := re.fullmatch(r'"?sep=(.)"?', numbered_lines[1], re.IGNORECASE):  # Excel's own
        delimiter = delimiter or hint[1]
        lines.pop(1, None)
    comments = {n: line[m.end() :] for n, line in lines.items() if (m := COMMENT.match(line))}
    samples = {n for n in comments if _NUMBERED.match(lines[n])}
    if samples and not any(re.match(r'[\s"]*[-+.]?\d', line) for line in lines.values()):
        comments = {n: line for n, line in comments.items() if n not in samples}
    unmarked = {n: line for n, line in lines.items() if n not in comments}
    evidence = [line for n, line in unmarked.items() if not options.drops(Row(n, [line]))]
    if not any(char.isdigit() for line in evidence for char in line):  # every row has a mark
        evidence += comments.values()
    delimiter = delimiter or _find_delimiter(evidence, options.decimal)
    remarks = [Row(n, _loosely(line, delimiter), lines[n]) for n, line in comments.items()]
    return Sheet(_rows(unmarked, delimiter), remarks, delimiter)


def _cut(line: str, delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        return [quoted or bare for quoted, bare in _WORD.findall(line)]
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _loosely(line: str, delimiter: str) -> list[Cell]:
    """The cells of a line whose quotes need not pair up."""
    if delimiter == WHITESPACE or '"' not in line or len(line) > csv.field_size_limit():
        return list(_cut(line, delimiter))
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _rows(lines: dict[int, str], delimiter: str) -> list[Row]:
    if delimiter == WHITESPACE:
        return [Row(n, _loosely(line, delimiter), line) for n, line in lines.items()]
    numbers, texts = list(lines), [line.rstrip(" ") + "\n" for line in lines.values()]
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, at = [], 0
    try:
        for cells in reader:
            line = "".join(texts[at : reader.line_num])[:-1]
            rows.append(Row(numbers[at], [cell.strip() for cell in cells], line))
            at = reader.line_num
    except csv.Error as error:
        raise TableError(f"Row {numbers[at]} cannot be split: {error}. Check its quotes.") from None
    return rows


def _find_delimiter(lines: list[str], decimal: str | None) -> str:
    filled = [line for line in lines if line.strip()][-SAMPLE:]
    with_digits = [line for line in filled if re.search(r"(?<![^\W\d])\d", line)] or filled
    # The last lines speak for the table, since titles and notes come before it.
    sample = [_QUOTED.sub("q", line).strip(" ") for line in with_digits[len(with_digits) // 2 :]]

    def is_common(mark: str) -> bool:
        return sum(mark in line for line in sample) * 2 >= len(sample)

    def unread_digits(mark: str) -> int:
        cells = (cell for line in sample for cell in _cut(line, mark))
        return sum(sum(map(str.isdigit, cell)) for cell in cells if not readings(cell))

    padded_with_tabs = not any(re.search(r"[^;,\s]\t+[^;,\s]", line) for line in sample)
    for mark in ";|\t" if padded_with_tabs else "\t;|":
        if is_common(mark) and not (mark == "\t" and padded_with_tabs and is_common(",\t")):
            return mark
    if is_common(" ") and (not is_common(",") or unread_digits(WHITESPACE) < unread_digits(",")):
        return WHITESPACE
    one_column = all(readings(line) for line in sample)
    return ";" if one_column and (decimal == "," or not is_common(",")) else ","
