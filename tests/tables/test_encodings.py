"""Short files are where a detector of encodings guesses wrong."""

import codecs
import itertools

import pytest

WESTERN = ["µg/L", "°C", "m²", "Höhe", "Größe", "Ä", "é", "‰", "€", "±", "½", "“a”", "a–b", "ÜÖ"]
# These begin as binary formats and other encodings do.
LOOKALIKES = ["MZ", "BMI", "PAR1", "ID3", "~{a", "+AGE-", "coding: koi8-r", "\x1b[32mx"]
OTHERS = ["Δp", "濃度", "Конц", "Łódź", "😀"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_names_come_back_as_they_were_written(read, encoding):
    names = WESTERN + LOOKALIKES + (OTHERS if encoding in UNICODE else [])
    for name, delimiter, ending, rows in itertools.product(names, ",\t", ["\n", "\r\n"], [1, 30]):
        lines = [f"{name}{delimiter}t", *[f"1.5{delimiter}2"] * rows, ""]
        table = read(ending.join(lines).encode(encoding))
        assert table.names == [name, "t"]
        assert table[0].tolist() == [1.5] * rows


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_far_down(read, encoding):
    contents = "id,c\n" + "A,1.5\n" * 100_000 + "Süd,2\n"
    assert read(contents.encode(encoding))["id"][-1] == "Süd"


@pytest.mark.parametrize(
    "contents",
    [
        "t,µ\r\n1,2\r\n\x1a".encode("cp1252"),
        codecs.BOM_UTF8 + "t,µ\n1,2\n".encode("cp1252"),
        codecs.BOM_UTF16_BE + "t,µ\n1,2\n".encode("utf-16-be"),
        codecs.BOM_UTF32_BE + "t,µ\n1,2\n".encode("utf-32-be"),
        "# coding: latin-1\nt,µ\n1,2\n".encode(),
        "t,µ\r\r\n1,2\r".encode(),
    ],
)
def test_marks_and_endings(read, contents):
    assert read(contents)["µ"].tolist() == [2]


def test_another_code_page_spoils_only_the_names(read):
    table = read("t,Prüfung\n1,2\n".encode("cp850"))
    assert table.names == ["t", "Pr\ufffdfung"] and table[1].tolist() == [2]
