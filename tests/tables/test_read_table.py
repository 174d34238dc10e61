import datetime
import io
import zipfile

import numpy as np
import pytest

from neuralode.tables import reading

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "time,conc\n0,1.5\n2.5,-0.25\n10,1200.125\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = [[0, 2.5, 10], [1.5, -0.25, 1200.125]]


def workbook(**sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "spaces and decimal commas": GERMAN.replace(";", "   "),
    "quoted decimal commas": 'time,conc\n0,"1,5"\n"2,5","-0,25"\n10,"1200,125"\n',
    "aligned": "  time   conc\n   0.0    1.5\n   2.5  -0.25\n  10.0   1200.125\n",
    "padded": CLEAN.replace(",", " , "),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Run 7, column B\n\n" + CLEAN,
    "metadata": "Operator;JD\nTemperature;20\n;\n" + GERMAN,
    "comments": "# made 2020, by hand\n" + CLEAN.replace("2.5", "# pump off\n2.5"),
    "savetxt": "# time conc\n0.0e+00 1.5e+00\n2.5e+00 -2.5e-01\n1.0e+01 1.200125e+03\n",
    "units": CLEAN.replace("conc\n", "conc\nd,mg/L\n"),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "footer": CLEAN + "\nMeasured by GC\n",
    "thousands": GERMAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.125", '"1,200.125"'),
    "typography": GERMAN.replace("-", "\u2212").replace("1200", "1\u00a0200"),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "fortran": CLEAN.replace("1.5", "0.15D+01"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_numbers(read, spelling):
    table = read(SPELLINGS[spelling])
    assert table.names == ["time", "conc"]
    np.testing.assert_array_equal(list(table), EXPECTED)


def test_windows_1252_text_columns_and_gaps(read):
    table = read("Probe;µg/L;°C\nKern 1;1,5;\nKern 2;NA;20\nKern 3;2\n".encode("cp1252"))
    assert table["Probe"].tolist() == ["Kern 1", "Kern 2", "Kern 3"]
    np.testing.assert_array_equal(table["µg/L"], [1.5, np.nan, 2])
    np.testing.assert_array_equal(table[-1], [np.nan, 20, np.nan])
    assert len(table) == 3 and "°C" in table


def test_missing_values_in_the_first_row_are_data(read):
    np.testing.assert_array_equal(read("a,b\nNA,NA\n1,2\n")["b"], [np.nan, 2])


def test_a_total_and_a_note_under_a_text_column_are_no_data(read):
    with pytest.warns(UserWarning, match="Row 4, 'Total'"):
        table = read("sample,c\nA,1\nB,2\nTotal,3\n\nBy GC\n")
    assert table["c"].tolist() == [1, 2]


def test_statistics_under_a_mean_are_no_data_but_a_standard_is(read):
    with pytest.warns(UserWarning, match="left out as a summary"):
        assert read("id,c\nA,1\nStd,3\nMean,2\nSt. dev.,1.4\nn,2\n")["c"].tolist() == [1, 3]
    assert read("id,c\nA,1\nStd,3\n")["c"].tolist() == [1, 3]


def test_numbered_samples_are_no_comments(read):
    assert read("# cores\ncore,c\n#1,2\n#2,3\nblank,0\n")["core"].tolist() == ["#1", "#2", "blank"]


def test_units_in_brackets_belong_to_a_name_between_spaces(read):
    assert read("time (d)  conc [mg/L]\n0 1\n1 2\n").names == ["time (d)", "conc [mg/L]"]


@pytest.mark.parametrize("code", [-999, "-999", -999.0])
def test_a_code_for_a_missing_value_is_found_however_it_is_spelled(read, code):
    for contents in (
        "t,c\n0,-999.00\n1,2.5\n2,-9.99e2\n",
        "t;c\n0;-999,0\n1;2,5\n2;-999\n",
        workbook(data=[["t", "c"], [0, -999], [1, 2.5], [2, -999.0]]),
    ):
        np.testing.assert_array_equal(read(contents, missing=[code])["c"], [np.nan, 2.5, np.nan])


def test_no_header(read):
    table = read(CLEAN.partition("\n")[2])
    assert table.names == ["column0", "column1"]
    np.testing.assert_array_equal(list(table), EXPECTED)


@pytest.mark.parametrize(
    ("contents", "message", "options", "last_column"),
    [
        ("t;c\n1;1.234\n2;5.678\n", "row 2.*decimal", {"decimal": ","}, [1234, 5678]),
        ("t\tc\n1\t1,234\n2\t5\n", "row 2.*decimal", {"decimal": "."}, [1234, 5]),
        ("c\n1,5\n2,25\n", "Row 2.*decimal comma", {"decimal": ","}, [1.5, 2.25]),
        ("t,c\n1,2\n2,n.d.\n3,4\n", "row 3.*'n.d.'", {"missing": ["n.d."]}, [2, np.nan, 4]),
        ("t,c\n1,<0.1\n2,3\n3,4\n", "Row 2.*'<0.1'", {"missing": "<0.1"}, [np.nan, 3, 4]),
        ("t,0.1,0.2\n1,2,3\n4,5,6\n", "Row 1.*header=True", {"header": True}, [3, 6]),
        ("Mass,2.5\nid,t,c\nA,0,1\nB,1,2\n", "Row 2.*skip=1", {"skip": 1}, [1, 2]),
        ("t,id\n1,1\n2,2\n3,2B\n", "row 4.*text=", {"text": ["id"]}, ["1", "2", "2B"]),
    ],
)
def test_an_ambiguous_file_raises_and_the_option_it_names_settles_it(
    read, contents, message, options, last_column
):
    with pytest.raises(ValueError, match=message):
        read(contents)
    np.testing.assert_array_equal(read(contents, **options)[-1], last_column)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no rows"),
        ("t,c\n0,1,5\n1,2,5\n", "Row 2 has 3 cells"),
        ("t c d\n0 1 2\n1 2\n", "Row 3 has 2 cells"),
        ("t;c\n0;1.5\n1;2,5\n", "row 3.*decimal mark"),
        ('t,c\n0,1\n1,"2\n2,3\n', "Row 3.*quotes"),
        ("sample,c\nA,n.d.\nB,1\nC,2\n", "Row 2.*'n.d.'"),
        (b"\xd0\xcf\x11\xe0rest", "plain xlsx"),
        (b"PK\x03\x04rest", "damaged"),
        (b"\x89PNG\r\n\x1a\n\0 and so on", "not text"),
    ],
)
def test_what_is_no_table_says_why(read, contents, message):
    with pytest.raises(ValueError, match=message):
        read(contents)


def test_a_column_that_is_absent_or_doubled_is_named(read):
    table = read("time,c,c\n1,2,3\n")
    with pytest.raises(KeyError, match="Did you mean 'time'"):
        table["Time"]
    with pytest.raises(KeyError, match="position"):
        table["c"]


def test_workbooks(read):
    rows = [["Run 7"], [], [None, "time", "conc"], [None, "d", "mg/L"]]
    rows += [[None, 0, "1,5"], [None, 2.5, -0.25], [None, 10, 1200.125]]
    dated = [["day", "n"], [datetime.date(2020, 1, 2), 3]]
    data = workbook(notes=[["Read me"]], data=rows, dated=dated, sums=[[1, "=A1*2"]])
    for sheet in (None, "data", 1):
        table = read(data, sheet=sheet)
        assert table.names == ["time", "conc"]
        np.testing.assert_array_equal(list(table), EXPECTED)
    assert read(data, sheet="dated")["day"].tolist() == ["2020-01-02"]
    with pytest.raises(ValueError, match=r"formula.*B1"):
        read(data, sheet="sums")
    with pytest.raises(ValueError, match="no sheet 'Data'"):
        read(data, sheet="Data")


def test_size_limits(read, monkeypatch):
    pytest.importorskip("openpyxl")
    monkeypatch.setattr(reading, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="larger than 10,000"):
        read("1,2\n" * 3000)
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 100_000)
    with pytest.raises(ValueError, match="unpacks to 100,000"):
        read(stream.getvalue())


def test_random_tables_come_back_exactly(read):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.normal(size=rng.integers(2, 6, 2)) * 10.0 ** rng.integers(-8, 8)
        delimiter, decimal = str(rng.choice([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|."]))
        lines = [delimiter.join(repr(x).replace(".", decimal) for x in r) for r in values.tolist()]
        lines[:0] = [delimiter.join("abcde"[: values.shape[1]])] * rng.integers(2)
        text = str(rng.choice(["\n", "\r\n", "\n\n"])).join(lines)
        table = read(text.encode(str(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))))
        np.testing.assert_array_equal(list(table), values.T)


def test_damaged_files_give_a_table_or_a_message_with_the_path(read):
    rng = np.random.default_rng(1)
    samples = [s.encode() if isinstance(s, str) else s for s in SPELLINGS.values()]
    samples += [workbook(data=[["t", "c"], [1, 2]])] * 3
    alphabet = b',;\t "\n\r#.-e0\0\xff|NA'
    for _ in range(1500):
        data = bytearray(samples[rng.integers(len(samples))])
        for _ in range(rng.integers(1, 6)):
            at = rng.integers(len(data) + 1)
            data[at : at + rng.integers(8)] = bytes(
                rng.choice(list(alphabet), rng.integers(3)).tolist()
            )
        try:
            table = read(bytes(data))
        except (ValueError, UserWarning) as error:
            assert "table: " in str(error), bytes(data)
        else:
            assert [len(column) for column in table] == [len(table)] * len(table.names)
