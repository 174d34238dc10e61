"""No row of data is lost in silence, and what a message advises can be followed."""

import ast
import csv
import io
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTION = r"""\b(\w+)=(\[(?:'[^']*'|"[^"]*"|[^]])*\]|"."|\d+|True|False)"""


def advice_in(message):
    """Each set of options that a message offers."""
    offers = []
    for match in re.finditer(rf"skip=\d+, header=True(, drop=\[[^]]*\])?|{OPTION}", str(message)):
        offers.append({k: ast.literal_eval(v) for k, v in re.findall(OPTION, match[0])})
    return offers


def lines(text):
    return text.replace(" / ", "\n") + "\n"


def assert_table(table, expected):
    assert table.names == list(expected)
    for name, column in expected.items():
        assert_array_equal(table[name], column)


# A file, whether it is refused or warned of, and the last column under each piece of advice.
DOUBTS = [
    ("id,c / A,BLQ / B,0.3 / C,0.1 / D,0.05", ValueError,
     [[0.3, 0.1, 0.05], [0.3, 0.1, 0.05], [nan, 0.3, 0.1, 0.05]]),
    ("id,c / S1,clotted / S2,lost / S3,1", ValueError, [[1], [1], [nan, nan, 1]]),
    ("sample,yield / control,clotted / low,1", ValueError, [[1], [1], [nan, 1]]),
    ("date,c /  / 1/2/2020,dry / 1/3/2020,1", ValueError, [[1], [1], [nan, 1]]),
    ("id,c / -,mg/L / A,n/d / B,1", ValueError, [[1], [1], [nan, 1]]),
    ("A,clotted / B,1 / C,2", ValueError, [[1, 2], [1, 2], [nan, 1, 2]]),
    ("c / clotted / 1 / 2", ValueError, [[1, 2], [1, 2], [nan, 1, 2]]),
    ("t,c / 0,<0.1 / 1,2 / 2,3 /  / By GC", ValueError, [[2, 3], [2, 3], [nan, 2, 3]]),
    ("core,c / #1,0.5 / #2,0.3 / 3,0.1 / 4,0.2", ValueError, [[0.5, 0.3, 0.1, 0.2], [0.1, 0.2]]),
    ("core c / A 1 / # pump off / #B 2 / C 3", ValueError, [[1, 2, 3], [1, 3]]),
    ("#1;0,5 / 2;0,3", ValueError, [[0.5, 0.3], [0.3]]),
    ("t,0.1,0.2 / s,m,m / 1,2,3", ValueError, [[3], [3]]),
    ("Run 7 / t,0.1,0.2 / 1,2,3 / 4,5,6 / By GC", ValueError, [[3, 6], [3, 6], [0.2, 3, 6]]),
    ("id,220,221 / A,1,2 / B,3,4", ValueError, [[2, 4], [221, 2, 4]]),
    (",1,2,5 / 0.5,3,2,1 / 1,2,3,9", ValueError, [[1, 9], [5, 1, 9]]),
    ("t,c / 0,1 / t,c / 1,2 / 2,3", ValueError, [[1, nan, 2, 3], [2, 3], [1, 2, 3]]),
    ("id,c / A,1 / B,BLQ / C,ND", ValueError, [[1, nan, nan], [1]]),
    ("t,c,c / 0,1,2 / 1,2,x / 2,3,4 / 3,4,y / 4,5,6", ValueError,
     [[2, nan, 4, nan, 6], ["2", "x", "4", "y", "6"], [2, 4, 6]]),
    ("t,c / 0,1 / 1,2,3 / 2,4", ValueError, [[1, 4]]),
    ("time in days c / 0 1 / 2 3", ValueError, [[1, 3]]),
    ("t,c / 0,1 /  / Page 1", ValueError, [[1]]),
    ("c / 1,5 / 2,25", ValueError, [[5, 25], [1.5, 2.25]]),
    ("t;c / 1;1.234", ValueError, [[1.234], [1234]]),
    ("a,b / c,d", ValueError, [["d"], ["b", "d"]]),
    ("time,c / 0,1.5 / #1,7 / 2.5,2", UserWarning, [[1.5, 7, 2], [1.5, 2]]),
    ("id,c / A,1 / // B,2 / C,3", UserWarning, [[1, 2, 3], [1, 3]]),
    ("Run 7 / t,c / s,m / 0,1 / 1,2 / Total,3 / By GC", UserWarning, [[1, 2, 3], [1, 2]]),
    ("t,c / 0,1 / 1,2 / 2,3 / 3,4 / 4;5", UserWarning, [[1, 2, 3, 4]]),
    ("t,c / 0 1 / 1,2 / 2,3", UserWarning, [[2, 3]]),
    ("0,x / t,c / 1,2 / 2,3", UserWarning, [[2, 3]]),
    ("cow,yield / Daisy,sick / Bella,3", UserWarning, [[3], [3], [nan, 3]]),
    ("id,c / control,(lost) / low,3", UserWarning, [[3], [nan, 3]]),
    (",1.5 / 2,1.2 / 3,1.7", UserWarning, [[1.2, 1.7], [1.5, 1.2, 1.7]]),
    (",0 / 0.8,0.1 / 1.4,0.3", UserWarning, [[0.1, 0.3], [0, 0.1, 0.3]]),
    ("t,c / 0,BLQ / 1,BLQ / 2,1", UserWarning, [[nan, nan, 1], ["BLQ", "BLQ", "1"]]),
    ("0,1,2 / 0.5,0.6,0.7", UserWarning, [[0.7], [2, 0.7]]),
    ('id,t,c / A,0,1 / ",1,2 / ",2,3', UserWarning, [[1, 3]]),
]  # fmt: skip


@pytest.mark.parametrize(("text", "kind", "outcomes"), DOUBTS)
def test_each_piece_of_advice_settles_the_doubt(read, text, kind, outcomes):
    with pytest.raises(kind) as caught:
        read(lines(text))
    offers = advice_in(caught.value)
    assert len(offers) == len(outcomes), caught.value
    for options, expected in zip(offers, outcomes):
        assert_array_equal(read(lines(text), **options)[-1], expected, str(options))


def test_advice_includes_what_was_passed_already(read):
    text = lines("t,c / 0,1 / 1,n.d. / 2,BLQ / 3,4")
    with pytest.raises(ValueError, match=re.escape("missing=['n.d.', 'BLQ']")):
        read(text, missing="n.d.")


@pytest.mark.parametrize(
    ("text", "message", "mended"),
    [
        ("id,c / a,1 / b,2 / c, d,3", "quotes around a cell", 'id,c / a,1 / b,2 / "c, d",3'),
        ("t,c / 0,7,1 / 5,8,2 / 6,9,3", "name every column", "t,c,d / 0,7,1 / 5,8,2 / 6,9,3"),
        ("t c d / 0 5 1 / 1 2 / 2 5 3", "write NaN", "t c d / 0 5 1 / 1 NaN 2 / 2 5 3"),
        ("wet mass c / 0 1 / 1 2 / 2 3", "quotes around a name", '"wet mass" c / 0 1 / 1 2 / 2 3'),
        (
            "a;b;c / 0,5;1.234;1.0 / 1;2;2 / 2;3;3",
            "with one",
            "a;b;c / 0.5;1.234;1.0 / 1;2;2 / 2;3;3",
        ),
    ],
)
def test_advice_to_edit_the_file_works(read, text, message, mended):
    with pytest.raises(ValueError, match=message):
        read(lines(text))
    assert read(lines(mended))[-1].tolist() == [1, 2, 3]


def test_kept_rows_keep_their_names(read):
    table = read(lines("core,c / #1,0.5 / #2,0.3 / 3,0.1 / 4,0.2"), keep="#")
    assert_table(table, {"core": ["#1", "#2", "3", "4"], "c": [0.5, 0.3, 0.1, 0.2]})


def test_a_rows_number_overrules_its_text(read):
    text = lines("id,c / #1,1 / #2,2 / 3,3")
    assert read(text, keep="#", drop=2)["c"].tolist() == [2, 3]
    assert read(text, keep=2, drop="#")["c"].tolist() == [1, 3]


@pytest.mark.parametrize("key", [0, -1, True, "", 1.5])
def test_keep_and_drop_refuse_what_is_no_row(read, key):
    with pytest.raises(ValueError, match="from 1"):
        read("1,2\n", drop=key)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,c / A,NA / B,1", {"id": ["A", "B"], "c": [nan, 1]}),
        ("id,c / blank,- / B,1", {"id": ["blank", "B"], "c": [nan, 1]}),
        ("id,c / 1/2/2020,n/a / 1/3/2020,1", {"id": ["1/2/2020", "1/3/2020"], "c": [nan, 1]}),
        ("id,c / S1 / S2,1 / S3", {"id": ["S1", "S2", "S3"], "c": [nan, 1, nan]}),
        ("A,NA / B,1", {"column0": ["A", "B"], "column1": [nan, 1]}),
        ("c / NA / 1", {"c": [nan, 1]}),
        ("core,c / #A,1 / #B,2", {"core": ["#A", "#B"], "c": [1, 2]}),
        ("id,Na / A,1", {"id": ["A"], "Na": [1]}),
        ("id,error / A,1", {"id": ["A"], "error": [1]}),
        ("Operator,JD / t,y / 0,1", {"t": [0], "y": [1]}),
        ("Operator,JD / cow,yield / Bella,1", {"cow": ["Bella"], "yield": [1]}),
        ("Site,North /  / year,hare / 0,1", {"year": [0], "hare": [1]}),
        ("t,c / 0,1.5 / 1,2.5 /  / Page 1", {"t": [0, 1], "c": [1.5, 2.5]}),
        ("#gain,20 / 0,1 / 1,2", {"column0": [0, 1], "column1": [1, 2]}),
        ("t,c / -,- / 0,1", {"t": [0], "c": [1]}),
        ("# t c / # s m / 0 1", {"t": [0], "c": [1]}),
        ("t,c / d,mg/L / float,float / 0,1", {"t": [0], "c": [1]}),
        (",220.0,221.0 / 0,0.11,0.12 / 5,0.21,0.22",
         {"column0": [0, 5], "220.0": [0.11, 0.21], "221.0": [0.12, 0.22]}),
    ],
)  # fmt: skip
def test_what_is_plain_is_read_without_a_word(read, text, expected):
    assert_table(read(lines(text)), expected)


@pytest.mark.parametrize("names", [None, [220.0, 221.0, 222.0], [400, 450, 500], list("uvw")])
@pytest.mark.parametrize("index", [None, [0, 5, 10, 15], list("ABCD")])
@pytest.mark.parametrize("style", [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}])
def test_what_pandas_writes(read, names, index, style):
    frame = pd.DataFrame(np.random.default_rng(0).random((4, 3)), index, names)
    table = read(frame.to_csv(**style))
    assert [name.replace(",", ".") for name in table.names[1:]] == [str(name) for name in frame]
    assert_array_equal(table[0], frame.index)
    assert_array_equal(list(table)[1:], frame.to_numpy().T)


@pytest.mark.parametrize(
    "station",
    [
        [],
        ["TOA5", "North", "CR1000", "1234", "CR1000.Std.32", "CPU:met.CR1", "5678", "Hourly"],
        ["TOA5", "North", "CR1000", "Hourly"],
        ["Station North"],
    ],
)
@pytest.mark.parametrize(
    "units", [["TS", "RN", "Deg C", "mm"], ["TS", "RN", "", "tips"], ["", "", "klux", "tips"]]
)
@pytest.mark.parametrize("processing", [["", "", "Avg", "Tot"], ["", "", "Smp", "Hst"]])
def test_a_logger_is_named_from_its_first_row(read, station, units, processing):
    names = ["TIMESTAMP", "RECORD", "AirT", "Rain"]
    rows = [["2024-05-01 00:00:00", 0, 11.5, "NAN"], ["2024-05-01 01:00:00", 1, 10.25, 0.2]]
    writer = csv.writer(stream := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([station, names, units, processing, *rows][not station :])
    columns = [[row[0] for row in rows], [0, 1], [11.5, 10.25], [nan, 0.2]]
    assert_table(read(stream.getvalue()), dict(zip(names, columns)))


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize("mark", [".", "..", "---", "\\N"])
def test_a_mark_in_most_cells_is_a_missing_value(read, delimiter, mark):
    text = lines("ID,TIME,AMT,DV / 1,0,100,. / 1,1,.,5.5 / 1,2,.,. / 1,4,.,.")
    text = re.sub(r"\.(?!\d)", lambda _: mark, text).replace(",", delimiter)
    frame = pd.read_csv(io.StringIO(text), sep=delimiter, na_values=mark)
    assert_table(read(text), dict(frame))


@pytest.mark.parametrize(
    "text",
    [
        '"t" "c" / "1" 0 1.5 / "2" 2.5 NA',
        '"t" "c" / "7" 0 1 / "3" 2 4',
        '"id" "c" / "1" "core A" 1.5 / "2" "core B" 2',
        '"c" "id" / "1" 1.5 "a" / "2" 2 "b"',
        '"x" / "a" 1.5 / "b" 2',
        '"220" "221" / "1" 0.5 0.25 / "2" 0.75 1',
        "t c / 1 0 1.5 / 2 2.5 3",
        "mpg cyl / Mazda 21 6 / Datsun 22.8 4",
    ],
)
@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("header", ["auto", True])
def test_what_r_writes(read, text, delimiter, header):
    text = re.sub(r"(?<!core) ", delimiter, lines(text))
    frame = pd.read_csv(io.StringIO(text), sep=delimiter)
    table = read(text, header=header)
    assert table.names == ["column0", *frame]
    for column, expected in zip(table, [frame.index, *(frame[name] for name in frame)]):
        assert_array_equal(column, expected.tolist())


@pytest.mark.parametrize(
    "text", ["t,c / 1,1,5 / 2,2,5", "id,c / A,1,5 / B,2,5", "day,c / 1,0.5,ok / 2,0.3,ok"]
)
def test_another_cause_of_an_extra_cell_is_not_taken_for_row_names(read, text):
    with pytest.raises(ValueError, match="3 cells, not 2"):
        read(lines(text))


def untidy_file(rng):
    """The text of a file, and how many rows of data it has."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, width = rng.integers(3, 7), rng.integers(1, 4)
    labels = pick(
        list("ABCDEF"),
        [f"S{i}" for i in range(6)],
        [f"#{i}" if rng.random() < 0.4 else str(i) for i in range(1, 7)],
        ["control", "low", "high", "spike", "north", "south"],
        [f"1/{i}/2020" for i in range(1, 7)],
        [str(i / 2) for i in range(6)],
    )
    rows = [[labels[i], *(f"{x:.2f}" for x in rng.random(width))] for i in range(count)]
    for row in [rows[i] for i in pick([], [0], [0], [0, 1], [-1], [1])]:
        word = pick("BLQ", "n.d.", "<0.1", "clotted", "n/d", "-", ".", "NA", "#DIV/0!", "(lost)")
        row[1:] = pick([word] * width, [word, *row[2:]])
    top = pick([], [], [["Run7"]], [["Operator", "JD"], []], [["# by hand"]])
    top += [[pick("id", "core", "cow"), *pick(["c", "u", "v"], ["NO3", "SO4", "Cl"])[:width]]]
    top += pick([], [], [[]], [["-", *["mg/L"] * width]])
    delimiter = pick(",", ";", "\t")
    rows = top + rows + pick([], [], [[], ["Measured by GC"]])
    return "\n".join(delimiter.join(row) for row in rows), count


def test_every_row_of_an_untidy_file_is_read_or_spoken_of_and_can_be_had(read):
    rng = np.random.default_rng(0)
    for _ in range(1000):
        text, count = untidy_file(rng)
        options = {}
        for _ in range(4):  # a file may have several faults
            try:
                table = read(text, **options)
                break
            except (ValueError, UserWarning) as doubt:
                offers = [o for o in advice_in(doubt) if o.keys() & {"missing", "keep"}]
                assert offers, (text, options, doubt)
                options |= offers[0]
        else:
            pytest.fail(f"{text!r} is not settled by {options}")
        assert len(table) == count, (text, options)


def test_a_warning_points_at_the_callers_line(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(lines("id,c / A,1 / Total,1"))
    assert [warning.filename.endswith("conftest.py") for warning in caught] == [True]
