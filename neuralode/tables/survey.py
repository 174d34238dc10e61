"""Which columns hold numbers, and how a row compares with them."""

from collections import Counter

from neuralode.tables.cells import Row, as_text, readings
from neuralode.tables.options import TableOptions
from neuralode.tables.vocabulary import UNIT, in_one_series


class Survey:
    """The columns that hold mostly numbers, in the rows that hold any."""

    def __init__(self, rows: list[Row], options: TableOptions) -> None:
        self.options = options
        balance: Counter[int] = Counter()
        for row in filter(Row.has_numbers, rows):
            for k, cell in enumerate(row.cells):
                if not options.is_missing(cell):
                    balance[k] += 3 if readings(cell) else -2
        self.numeric = {k for k, votes in balance.items() if votes > 0}

    def words(self, row: Row) -> list[str]:
        """The text that a row has where numbers belong."""
        cells = (cell for k, cell in enumerate(row.cells) if k in self.numeric)
        return [str(c) for c in cells if not readings(c) and not self.options.is_missing(c)]

    def labels(self, row: Row) -> dict[int, str]:
        """The cells that a row has in the other columns, by position."""
        return {k: as_text(row.cells[k]) for k in row.filled() if k not in self.numeric}

    def is_followed_by(self, row: Row, below: Row) -> bool:
        """Whether the labels of one row go on in the next."""
        labels = self.labels(row).items()
        return bool(labels) and in_one_series(*next((x, as_text(below.at(k))) for k, x in labels))

    def is_units(self, row: Row) -> bool:
        """Whether half of a row's cells are units. A label, such as A or 1/2/2020, is none."""
        labels = self.labels(row)
        units = {k for k in row.filled() if UNIT.fullmatch(as_text(row.cells[k]))}
        units -= {k for k, x in labels.items() if x[0].isdigit() or (len(x) == 1 and x.isalpha())}
        units -= {k for k in self.numeric if as_text(row.at(k)).lower() in ("n/a", "#n/a")}
        return 2 * len(units) >= len(row.filled())
