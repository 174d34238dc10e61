"""CPU time of `read_table` on 500,000 rows of five numbers, over that of `np.loadtxt`.

python read_tables.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import neuralode as node

ROWS, REPEATS = 500_000, 5


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def spellings(plain: str) -> Iterator[tuple[str, str]]:
    """The same numbers, as different programs write them."""
    header, lines = "a,b,c,d,e\n", plain.splitlines()
    yield "commas", header + plain
    yield "spaces, no header", plain.replace(",", " ")
    yield (
        "semicolons, decimal commas, CRLF",
        (header + plain).translate(str.maketrans({",": ";", ".": ",", "\n": "\r\n"})),
    )
    gaps = (line if i % 100 else line.rpartition(",")[0] + "," for i, line in enumerate(lines))
    yield "a gap in every 100th row", header + "\n".join(gaps)
    labelled = (f"S{i % 50},{line}" for i, line in enumerate(lines))
    yield "a further column of labels", "id," + header + "\n".join(labelled)


def main() -> None:
    values = np.random.default_rng(0).normal(size=(ROWS, 5))
    with tempfile.TemporaryDirectory() as folder:
        plain, path = Path(folder, "plain.csv"), Path(folder, "table.csv")
        reference = partial(np.loadtxt, plain, delimiter=",")
        for number_format in ("%.4f", "%.18e"):
            np.savetxt(plain, values, number_format, ",")
            for name, text in spellings(plain.read_text()):
                path.write_bytes(text.encode())
                np.testing.assert_array_equal(node.read_table(path)[-2], reference()[:, -2])
                pairs = [
                    (cpu_seconds(partial(node.read_table, path)), cpu_seconds(reference))
                    for _ in range(REPEATS)
                ]
                ours, theirs = map(statistics.median, zip(*pairs))
                ratio = f"{ours:5.2f} s /{theirs:5.2f} s ={ours / theirs:4.1f}"
                print(f"{number_format:6}{name:34}{ratio}")


if __name__ == "__main__":
    main()
