"""Reading a long text file at NumPy's speed.

Its first and last lines are read as any file is, which shows what its rows look like. Blocks of
such rows between them go to `np.loadtxt`. A block with anything else in it joins the first and
last lines, so it gets the same checks and messages as in a short file.
"""

import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from math import nan

import numpy as np

from neuralode.tables.cells import TableError, readings
from neuralode.tables.columns import Columns, check_size, strings
from neuralode.tables.options import TableOptions
from neuralode.tables.table import Table
from neuralode.tables.text_files import COMMENT, SAMPLE, WHITESPACE, split

BLOCK = 1000  # lines
_SWAP_MARKS = str.maketrans(",.", ".,")


@dataclass
class _Pattern:
    """What the rows of a file look like."""

    delimiter: str
    decimal: str | None  # None while no number has shown it
    width: int
    places: list[int]  # of the columns among a row's cells
    texts: set[int]  # the places that hold strings
    labels: set[int]  # of those, the ones that numbers would turn into numbers

    @classmethod
    def of(cls, columns: Columns, options: TableOptions) -> "_Pattern | None":
        marks = {options.decimal} if options.decimal else columns.marks
        if len(marks) > 1 or columns.delimiter is None:
            return None
        places = columns.places
        texts = {k for k, array in zip(places, columns.arrays) if array.dtype.kind != "f"}
        return cls(
            columns.delimiter,
            next(iter(marks), None),
            len(columns.body[-1].cells),
            places,
            texts,
            texts - {places[i] for i in columns.kept_as_text},
        )


def read_lines(lines: list[str], options: TableOptions) -> tuple[Table, list[str]]:
    """The table, and what to warn of."""
    starts = range(options.skip + BLOCK, len(lines) - SAMPLE - BLOCK, BLOCK)
    if starts and (found := _read_in_blocks(lines, starts, options)):
        return found
    columns = Columns(split(dict(enumerate(lines, 1)), options), options)
    return Table(columns.names, columns.arrays), columns.notes


def _read_in_blocks(
    lines: list[str], starts: range, options: TableOptions
) -> tuple[Table, list[str]] | None:
    """None if the blocks could change how the rest is read."""

    def read_without(left_out: set[int]) -> Columns:
        spans = [range(starts[0]), range(starts[-1] + BLOCK, len(lines))]
        spans[1:1] = [range(start, start + BLOCK) for start in starts if start not in left_out]
        return Columns(split({i + 1: lines[i] for span in spans for i in span}, options), options)

    try:
        columns = read_without(set(starts))
    except TableError:
        return None  # the lines between may settle it
    pattern = _Pattern.of(columns, options)
    if pattern is None or pattern.width <= pattern.places[-1]:
        return None
    blocks, cells, open_quote = {}, 0, False
    for start in range(options.skip, starts.stop, BLOCK):
        block = lines[start : start + BLOCK]
        text = "\n".join(block)
        plain = start in starts and not open_quote and not _is_singled_out(block, start, options)
        if plain and (arrays := _parse(block, text, pattern, options)):
            blocks[start] = arrays
            check_size(cells := cells + pattern.width * len(arrays[0]))
        elif '"' in text:
            open_quote ^= text.count('"') % 2 == 1
    if len(blocks) < len(starts):
        columns = read_without(set(blocks))
    numbers = [row.number for row in columns.body]
    cuts = [bisect(numbers, start) for start in blocks]
    if not cuts or cuts[0] == 0 or cuts[-1] == len(numbers):
        return None
    if _Pattern.of(columns, options) != pattern:
        return None
    check_size(cells + pattern.width * len(numbers))
    merged = []
    for k, array in enumerate(columns.arrays):
        pieces = np.split(array, cuts)
        between = [piece for pair in zip(pieces, (b[k] for b in blocks.values())) for piece in pair]
        merged.append(np.concatenate([*between, pieces[-1]]))
    return Table(columns.names, merged), columns.notes


def _is_singled_out(block: list[str], start: int, options: TableOptions) -> bool:
    """Whether `keep` or `drop` may mean one of these lines."""
    return any(
        any(key in line for line in block) if isinstance(key, str) else 0 < key - start <= BLOCK
        for key in options.keep + options.drop
    )


def _parse(
    block: list[str], text: str, pattern: _Pattern, options: TableOptions
) -> list[np.ndarray] | None:
    """The columns of a block, if every line is plainly a row."""
    if not _splits_plainly(block, text, pattern):
        return None
    delimiter, swapped = pattern.delimiter, pattern.decimal == ","
    if swapped:
        block, delimiter = text.translate(_SWAP_MARKS).split("\n"), delimiter.translate(_SWAP_MARKS)
    records = _load(block, delimiter, pattern, options.absent, swapped)
    if records is None:
        return None
    arrays, has_values = [], np.zeros(len(records), bool)
    for k in range(pattern.width):
        field = records[f"f{k}"]
        if k in pattern.places and k not in pattern.texts:
            has_values |= ~np.isnan(field)
            missing = np.isin(field, list(options.codes)) if options.codes else None
            arrays.append(field if missing is None else np.where(missing, nan, field))
            continue
        cells = list(map(str.strip, field.tolist()))
        cells = [cell.translate(_SWAP_MARKS) for cell in cells] if swapped else cells
        if k in pattern.texts:
            if k in pattern.labels and any(map(readings, set(cells))):
                return None
            arrays.append(strings(cells))
        elif any(cells):
            return None
    return arrays if has_values.all() else None  # a row without any may be empty, or a note


def _splits_plainly(block: list[str], text: str, pattern: _Pattern) -> bool:
    """Whether `np.loadtxt` finds the same rows and cells as `split`, and no doubtful mark."""
    if pattern.decimal is None and pattern.delimiter == ";" and "." in text:
        return False
    if pattern.texts and any(mark in text for mark in "#%/") and any(map(COMMENT.match, block)):
        return False
    if pattern.delimiter == WHITESPACE and (
        not text.isascii() or any(mark in text for mark in "([\v\f\x1c\x1d\x1e\x1f")
    ):
        return False
    if '"' not in text:
        return True
    edge = re.escape(pattern.delimiter) + r"\n"
    return '"' not in re.sub(rf'"(?<![^{edge}]")[^"\n]*"(?![^{edge}])', "", text)


def _load(
    block: list[str], delimiter: str, pattern: _Pattern, absent: frozenset[str], swapped: bool
) -> np.ndarray | None:
    """A record for each line. The slower second try knows the words for a missing value."""

    def number(cell: str) -> float:
        try:
            if "_" not in cell and cell.isascii():  # float() would take 1_000
                return float(cell)
        except ValueError:
            pass
        if (cell.translate(_SWAP_MARKS) if swapped else cell).strip().lower() in absent:
            return nan
        raise ValueError(cell)

    numeric = [k for k in pattern.places if k not in pattern.texts]
    dtype = [(f"f{k}", float if k in numeric else object) for k in range(pattern.width)]
    if not any(map(str.strip, block)):
        return None
    lenient: dict[int | str, Callable[[str], float]] = dict.fromkeys(numeric, number)
    for converters in (None, lenient):
        try:
            return np.loadtxt(
                block,
                dtype,
                comments=None,
                delimiter=None if delimiter == WHITESPACE else delimiter,
                converters=converters,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            continue
    return None
