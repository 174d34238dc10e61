"""From the bytes of a text file to rows of cells."""

import codecs
import csv
import io
import re

from neuralode.tables.cells import Row, TableError, readings

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COMMENT = re.compile(r"\s*(#(?!N/A|NV\b|[A-Z/0]+[!?])|%\s|//)")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBERED = re.compile(r"\s*#\d+\s*[,;|\s]\s*[-+.]?\d")  # a sample such as #2, then a number
_WORD = re.compile(
    r'"([^"]*)"|([^\W\d]\S* [(\[][^()\[\]]*[)\]](?!\S)|[^ \t]+)'
)  # "time (d)" is one
_SAMPLE = 1000  # lines from which the delimiter is told
WHITESPACE = " "


def decode(data: bytes) -> str:
    """The text, from UTF-8, UTF-16, UTF-32 or Windows-1252, with every line ending in \\n."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "")
    if not encoding and data.count(0) > len(data) / 4:
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise TableError(f"It is damaged, or not text: {error}.") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        raise TableError("It is not text. Save it as CSV or xlsx.")
    return re.sub(r"\r+\n|\r", "\n", re.sub("[\ufeff\u200b]", "", text).rstrip("\x1a"))


def split(
    text: str, skip: int, delimiter: str | None, decimal: str | None
) -> tuple[list[Row], list[Row], str]:
    """The rows, the comment lines split likewise, and the delimiter."""
    lines = text.split("\n")
    if hint := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # Excel's own convention
        delimiter, lines[0] = delimiter or hint[1], ""
    lines = ["" if i < skip else line for i, line in enumerate(lines)]
    comments = {i: line[m.end() :] for i, line in enumerate(lines) if (m := _COMMENT.match(line))}
    numbered = [i for i in comments if _NUMBERED.match(lines[i])]
    # Among rows that begin with a number, such a line is a row that was commented out.
    if numbered and not any(re.match(r'[\s"]*[-+.]?\d', line) for line in lines):
        comments = {i: line for i, line in comments.items() if not _NUMBERED.match(lines[i])}
    lines = ["" if i in comments else line for i, line in enumerate(lines)]
    delimiter = delimiter or _find_delimiter(lines, decimal)
    remarks = [Row(i + 1, _loosely(line, delimiter)) for i, line in comments.items()]
    return _rows(lines, delimiter), remarks, delimiter


def _loosely(line: str, delimiter: str) -> list:
    if delimiter == WHITESPACE:
        return [quoted or bare for quoted, bare in _WORD.findall(line)]
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    if delimiter == WHITESPACE:
        return [Row(i + 1, _loosely(line, delimiter)) for i, line in enumerate(lines)]
    stream = io.StringIO("\n".join(line.rstrip(" ") for line in lines))
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, number = [], 1
    try:
        for cells in reader:
            rows.append(Row(number, [cell.strip() for cell in cells]))
            number = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"Row {number} cannot be split: {error}. Check its quotes.") from None
    return rows


def _find_delimiter(lines: list[str], decimal: str | None) -> str:
    filled = [line for line in lines if line.strip()][-_SAMPLE:]
    with_digits = [line for line in filled if re.search(r"(?<![^\W\d])\d", line)] or filled
    # The last lines speak for the table, since titles and notes come before it.
    sample = [_QUOTED.sub("q", line).strip(" ") for line in with_digits[len(with_digits) // 2 :]]

    def is_common(mark: str) -> bool:
        return sum(mark in line for line in sample) * 2 >= len(sample)

    def unread_digits(mark: str) -> int:
        cells = (cell for line in sample for cell in _loosely(line, mark))
        return sum(sum(map(str.isdigit, cell)) for cell in cells if not readings(cell))

    padded_with_tabs = not any(re.search(r"[^;,\s]\t+[^;,\s]", line) for line in sample)
    for mark in ";|\t" if padded_with_tabs else "\t;|":
        if is_common(mark) and not (mark == "\t" and padded_with_tabs and is_common(",\t")):
            return mark
    if is_common(" ") and (not is_common(",") or unread_digits(WHITESPACE) < unread_digits(",")):
        return WHITESPACE
    one_column = all(readings(line) for line in sample)
    return ";" if one_column and (decimal == "," or not is_common(",")) else ","
