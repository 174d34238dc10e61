"""Finding the names among the rows above the data, and refusing to take data for them."""

from itertools import pairwise

from neuralode.tables.cells import Row, TableError, as_text, readings
from neuralode.tables.survey import Survey
from neuralode.tables.vocabulary import (
    COLUMN_NAME,
    FAILED_READING,
    METADATA,
    NO_VALUE,
    PLACE,
    PROCESSING,
    UNIT,
)


class HeaderFinder:
    """Looks upward from the first row of data: processing, units, names, then anything else."""

    def __init__(self, survey: Survey, first: Row, columns: list[int], unused: list[Row]) -> None:
        """`unused` are the rows around the data that are left out in any case."""
        self._survey, self._options = survey, survey.options
        self._first, self._columns, self._unused = first, columns, unused
        self.notes: list[str] = []

    def find(self, above: list[Row]) -> list[Row]:
        """The row of names and the rows that describe them, at the end of `above`."""
        last = len(above) - 1
        self._refuse_data(above)
        at, seen = last, set()
        while at > 0 and (kind := self._annotation(above[at], above[:at])) and kind not in seen:
            if above[at - 1].has_numbers():
                self._refuse_numbers_over_units(above, at)
                break
            seen.add(kind)
            at -= 1
        while not all(_covers(above[at], row) for row in above[at + 1 :]):
            at += 1
        if at > 0 and self._is_rival(above[at - 1], above[at]):
            at = self._choose(above, at)
        for row in above[at + 1 :]:
            if not all(map(UNIT.fullmatch, self._survey.labels(row).values())) and not (
                PROCESSING.fullmatch(row.label())
            ):
                words, adding = self._survey.words(row), self._options.adding
                keep = adding("missing", words) if words else adding("keep", [row.number])
                self.notes.append(
                    f"Row {row.number}, {row.label()!r}, is left out as a row of units. "
                    f"If that is right, pass {self._options.adding('drop', [row.number])}; if it "
                    f"is data, {keep}."
                )
        return above[at:]

    def commented(self, comments: list[Row], header: list[Row]) -> Row | None:
        """The names in the comments just above the table, where `np.savetxt` puts them."""
        width, below = len(self._first.cells), (header or [self._first])[0]
        fitting = {c.number: c for c in comments if len(c.cells) == width and not c.has_numbers()}
        names = below if header else fitting.get(below.number - 1)
        while names and (upper := fitting.get(names.number - 1)):
            if not (self._annotation(names, [upper]) and _has_usual_names(upper)):
                break
            names = upper
        return names

    def as_header(self, row: Row, between: list[Row]) -> str:
        """The options that make `row` the header."""
        unused = sorted(r.number for r in self._unused + between if r.number > row.number)
        drop = f", {self._options.adding('drop', unused)}" if unused else ""
        return f"skip={row.number - 1}, header=True{drop}"

    def _annotation(self, row: Row, above: list[Row]) -> str | None:
        """In what way `row` says more about the names above it, if it does."""
        upper, cells = above[-1], [as_text(row.cells[k]) for k in row.filled()]
        if _is_setting(upper) or _is_place(upper, row):
            return None
        named = {k for other in above[-2:] if _covers(other, row) for k in other.filled()}
        gaps = [k for k in self._columns if row.at(k) == "" and k in named]
        if all(map(PROCESSING.fullmatch, cells)):
            repeats = len(set(cells)) < len(cells)
            if gaps or repeats or self._survey.is_units(upper) or _has_usual_names(upper):
                return "processing"
        spelled_out = any(len(cell) > 1 and UNIT.fullmatch(cell) for cell in cells)
        if _has_usual_names(row) and not (spelled_out and _has_usual_names(upper)):
            return None  # t,y
        if self._survey.is_units(row):
            return "units"
        if self._survey.numeric.intersection(gaps) - {self._columns[0]}:
            return f"gaps in row {row.number}"
        return None

    def _is_rival(self, upper: Row, names: Row) -> bool:
        """Whether the row above the names could as well be the header."""
        if not _covers(upper, names) or upper.filled()[-1] > max(self._columns + names.filled()):
            return False
        if not self._survey.words(names):
            return False
        if _has_usual_names(names) or any(as_text(cell)[:1].isdigit() for cell in upper.cells):
            return False
        if _has_usual_names(upper):
            return not _is_place(upper, names)
        prose = ", " in upper.line and ", " not in names.line
        prose |= len(upper.filled()) == 1 and " " in upper.label()
        titles = prose or _is_setting(upper) or upper.number < names.number - 1
        return not titles

    def _choose(self, above: list[Row], at: int) -> int:
        """Between the row `at` and its rival."""
        upper, row = above[at - 1 : at + 1]
        if _has_usual_names(upper):
            if any(not self._survey.is_units(r) for r in above[at + 1 :]):  # so these are the units
                return at - 1
            if self._survey.labels(row) or len(self._columns) == 1 or _has_only_usual_names(upper):
                raise self._may_be_data([row], True)
        self.notes.append(
            f"The names are taken from row {row.number}, and row {upper.number} is left out. If "
            f"that is right, pass skip={row.number - 1}. If row {upper.number} holds the names, "
            f"pass {self._options.adding('drop', [row.number])}, or "
            f"{self._options.adding('missing', self._survey.words(row))} to keep row {row.number}."
        )
        return at

    def _is_data(self, row: Row, below: Row) -> bool:
        words = self._survey.words(row)
        if not words or self._survey.is_followed_by(row, below):
            return bool(words)
        if any(readings(row.at(k)) for k in self._survey.numeric):
            return True
        return any(map(FAILED_READING.fullmatch, words)) or all(map(NO_VALUE.fullmatch, words))

    def _refuse_data(self, above: list[Row]) -> None:
        """Raise if the last row looks like data, or follows one that does under a header."""
        like = [self._is_data(row, below) for row, below in pairwise([*above, self._first])]
        start = len(above)
        if not _has_usual_names(above[-1]):
            for i in range(1, len(above) - 1):
                full = len(above[i].cells) == len(self._first.cells) and like[i]
                if full and _covers(above[i - 1], above[i]) and not _is_setting(above[i - 1]):
                    start = i
                    break
        while start > 0 and like[start - 1]:
            start -= 1
        if rows := [row for row in above[start:] if self._survey.words(row)]:
            raise self._may_be_data(rows, start > 0)

    def _may_be_data(self, rows: list[Row], has_more_above: bool) -> TableError:
        row, words = rows[-1], [word for row in reversed(rows) for word in self._survey.words(row)]
        drop = self._options.adding("drop", [row.number for row in rows])
        note = drop if has_more_above else f"skip={row.number}"
        return TableError(
            f"Row {row.number} looks like data, but has {words[0]!r} in a column of numbers. "
            f"If it is the header, pass {self.as_header(row, [])}; if it is a note or holds units, "
            f"{note}; if the text marks a missing value, {self._options.adding('missing', words)}."
        )

    def _refuse_numbers_over_units(self, above: list[Row], at: int) -> None:
        """`t,0.1,0.2` over `s,m,m`. With two columns it is more likely a setting over names."""
        upper, row = above[at - 1 : at + 1]
        fits = upper.filled() == self._columns or upper.filled() == self._columns[1:]
        numbers = all(readings(upper.cells[k]) for k in upper.filled()[1:])
        if fits and numbers and len(self._columns) > 2 and upper.number == row.number - 1:
            raise TableError(
                f"Row {upper.number} may be a header whose names are numbers. If so, pass "
                f"{self.as_header(upper, above[at:])}; if it is a note, skip={upper.number}."
            )


def _covers(upper: Row, row: Row) -> bool:
    return set(upper.filled()) >= set(row.filled()) and not upper.has_numbers()


def _has_usual_names(row: Row) -> bool:
    return any(COLUMN_NAME.fullmatch(as_text(cell)) for cell in row.cells)


def _has_only_usual_names(row: Row) -> bool:
    return all(COLUMN_NAME.fullmatch(as_text(row.cells[k])) for k in row.filled())


def _is_place(row: Row, below: Row) -> bool:
    """`Site,North` above an empty row."""
    apart = len(row.filled()) == 2 and row.number < below.number - 1
    return apart and bool(PLACE.fullmatch(row.label())) and not _has_only_usual_names(row)


def _is_setting(row: Row) -> bool:
    return bool(METADATA.fullmatch(row.label()))
