"""The options of `read_table`: checking them, applying them, and spelling them in advice."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TypeVar

from neuralode.tables.cells import MISSING, Cell, Row, number, readings

T = TypeVar("T")
_LONGEST_ADVICE = 20  # items in a list


def listed(items: T | Iterable[T]) -> list[T]:
    """The items, of which there may be just one."""
    several = isinstance(items, Iterable) and not isinstance(items, str)
    return list(items) if several else [items]  # type: ignore[arg-type, list-item]


@dataclass
class TableOptions:
    header: bool | str
    skip: int
    delimiter: str | None
    decimal: str | None
    missing: list[str]
    text: list[str | int]
    keep: list[str | int]
    drop: list[str | int]

    def __post_init__(self) -> None:
        if self.header != "auto" and not isinstance(self.header, bool):
            raise ValueError(
                f'header is "auto", True or False, not {self.header!r}. For names in a later row, '
                "pass header=True with skip=."
            )
        if not isinstance(self.skip, int) or self.skip < 0:
            raise ValueError(
                f"skip is a number of rows, not {self.skip!r}. To leave out certain rows, pass "
                "their numbers, from 1, as drop=."
            )
        if self.delimiter is not None and (
            not isinstance(self.delimiter, str) or len(self.delimiter) != 1
        ):
            raise ValueError(f"delimiter is one character, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal is "." or ",", not {self.decimal!r}.')
        for key in self.keep + self.drop:
            counts = isinstance(key, Integral) and not isinstance(key, bool) and int(key) > 0
            if not (counts or (isinstance(key, str) and key)):
                raise ValueError(
                    "keep and drop take rows' numbers, from 1, or the text that rows begin with, "
                    f"not {key!r}."
                )

    @cached_property
    def absent(self) -> frozenset[str]:
        """The words for a missing value, in lower case."""
        return MISSING | {str(word).strip().lower() for word in self.missing}

    @cached_property
    def codes(self) -> set[float]:
        """The numbers that stand for a missing value."""
        return {code for code in map(number, self.absent) if code is not None}

    def is_missing(self, cell: Cell) -> bool:
        if isinstance(cell, str) and cell.lower() in self.absent:
            return True
        if not self.codes:
            return False
        found = readings(cell)  # -999 stands for -999.00 and -999,0 too
        return found.get(self.decimal or ".", found.get(",")) in self.codes

    def keeps(self, row: Row) -> bool:
        return _selects(self.keep, row) and not self.drops(row)

    def drops(self, row: Row) -> bool:
        """A row's number says more than its text, so it can make an exception."""
        return _selects(self.drop, row) and (row.number in self.drop or row.number not in self.keep)

    def adding(self, name: str, items: Iterable[str | int]) -> str:
        """An option as it is to be typed, with what was passed already."""
        passed = getattr(self, name)
        new = [item for item in dict.fromkeys(items) if item not in passed]
        return f"{name}={passed + new[:_LONGEST_ADVICE]!r}"


def _selects(keys: list[str | int], row: Row) -> bool:
    return any(
        row.label().startswith(key) if isinstance(key, str) else row.number == key for key in keys
    )
