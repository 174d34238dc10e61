"""Blocks that go to NumPy must be read as they are row by row."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from neuralode.tables import columns, long_files, text_files


@pytest.fixture
def rows_split(monkeypatch):
    """How many lines each call of the slow reader was given."""
    counts = []

    def split(lines, options):
        counts.append(len(lines))
        return text_files.split(lines, options)

    monkeypatch.setattr(long_files, "split", split)
    return counts


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"sep": ";", "decimal": ",", "lineterminator": "\r\n"},
        {"sep": " ", "na_rep": "."},
        {"sep": "\t", "na_rep": "NA", "quoting": 2},
        {"decimal": ","},
    ],
)
def test_what_pandas_writes_goes_to_numpy(read, rows_split, style):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12_000, 3)), columns=list("abc"))
    frame.loc[5000::7, "b"] = np.nan
    frame["id"] = [f"S{i}.a" for i in frame.index]
    table = read(frame.to_csv(index=False, **style))
    assert table.names == list(frame)
    for name in frame:
        assert_array_equal(table[name], frame[name].tolist())
    assert sum(rows_split) < 3100


def test_a_fault_far_down_is_named_by_its_row(read, rows_split):
    lines = ["t,c", *(f"{i},0.5" for i in range(12_000))]
    lines[6000] = "7,BLQ"
    with pytest.raises(ValueError, match=r"row 6001.*missing=\['BLQ'\]"):
        read("\n".join(lines))
    assert max(rows_split) < 4100


def test_the_limit_counts_the_cells_of_blocks(read, monkeypatch):
    monkeypatch.setattr(columns, "MAX_CELLS", 15_000)
    with pytest.raises(ValueError, match="more than 15,000 cells"):
        read("1.5,2\n" * 8000)


ODD_CELLS = ["", "NA", ".", "BLQ", "1_0", "1,5", "1.234", "1,234", "−1", "1D+03", '"2"', '"a\nb"']
ODD_CELLS += ["-999", "inf", "nan", "１", " 3 ", '"', "#4", "7", "a (b)", '"1"2', "1\u00a0000"]
ODD_LINES = ["", " ", "# note", "#5,1,2", "// 1", "Total", ",,", ";;", "t,a,b", "1", "1,2,3,4"]


def test_odd_lines_anywhere_are_read_as_in_a_short_file(read, monkeypatch):
    def outcome(text, options, block):
        monkeypatch.setattr(long_files, "BLOCK", block)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                table = read(text, **options)
            except ValueError as error:
                return str(error)
        return table.names, [repr(c.tolist()) for c in table], [str(w.message) for w in caught]

    def pick(choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(0)
    monkeypatch.setattr(long_files, "SAMPLE", 10)
    for _ in range(400):
        delimiter, decimal = pick([",.", ";.", ";,", "\t.", "\t,", " .", " ,"])
        label, spelling = pick(["{}", "S{}", '"S {}"']), pick(["{:.0f}", "{:.2f}", "{:.3f}"])
        rows = [
            [
                label.format(i),
                *(spelling.format(x).replace(".", decimal) for x in rng.random(2) * 9),
            ]
            for i in range(60)
        ]
        for _ in range(rng.integers(3)):
            pick(rows)[rng.integers(3)] = pick(ODD_CELLS)
        lines = [delimiter.join(row) for row in [["t", "a", "b"]] * rng.integers(2) + rows]
        for _ in range(rng.integers(2)):
            lines.insert(rng.integers(len(lines)), pick(ODD_LINES))
        options = pick([{}, {}, {"missing": [-999, "BLQ"]}, {"text": [1]}, {"drop": [25, "#"]}])
        text = "\n".join(lines)
        assert outcome(text, options, 8) == outcome(text, options, 1000), (text, options)
