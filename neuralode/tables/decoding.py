"""From the bytes of a text file to its lines."""

import codecs
import re

from neuralode.tables.cells import TableError

# A short file says too little to choose among more code pages than one.
_ENCODINGS = "ascii utf-8 utf-16 utf-16-le utf-16-be utf-32 cp1252".split()
# Instruments write control codes and a final Ctrl-Z. To chardet, that makes a short file binary.
_MASKED = bytes.maketrans(b"\x02\x03\x07\x08\x1b", b"\t" * 5)


def decode_lines(data: bytes) -> list[str]:
    """The lines, without their endings and without characters of no width."""
    import chardet

    data = data.removeprefix(codecs.BOM_UTF8)
    shown = data.rstrip(b"\x1a").translate(_MASKED)
    encoding = chardet.detect(shown, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)[
        "encoding"
    ]
    if encoding is None or "\0" in (text := data.decode(encoding, errors="replace")):
        raise TableError("It is not text. Save it as CSV in UTF-8, or as xlsx.")
    text = text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")
    if "\r" not in text:
        return text.split("\n")
    lines = text.split("\r\n")  # many times faster than the pattern
    if text.count("\r") == text.count("\n") == len(lines) - 1:
        return lines
    return re.split(r"\r*\n|\r", text)
