"""The table that `read_table` returns."""

import difflib
from collections.abc import Iterator
from numbers import Integral

import numpy as np


class Table:
    """Columns by name or by position: float arrays with NaN for empty cells, or strings."""

    def __init__(self, names: list[str], columns: list[np.ndarray]) -> None:
        self.names, self._columns = names, columns

    def __getitem__(self, key: str | int) -> np.ndarray:
        if isinstance(key, Integral):
            if not -len(self.names) <= int(key) < len(self.names):
                raise IndexError(f"There is no column {key}, only the {len(self.names)} from 0.")
            return self._columns[int(key)]
        found = [k for k, name in enumerate(self.names) if name == key]
        if len(found) > 1:
            raise KeyError(f"Columns {found} are all named {key!r}. Choose one by its position.")
        if not found:
            close = difflib.get_close_matches(str(key), self.names, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"There is no column {key!r}, only {self.names}.{hint}")
        return self._columns[found[0]]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[np.ndarray]:
        """The columns, so that `t, c = table` works."""
        return iter(self._columns)

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._columns[0])

    def __repr__(self) -> str:
        return f"<Table of {len(self)} rows: {', '.join(self.names)}>"
