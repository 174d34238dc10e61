"""Words that tell what a row is, where its shape does not."""

import re

UNIT = re.compile(
    r"[\[(].*[\])]|.*[/%°^²³].*|[-–1]?|[kMGcdmµμunp]?(?:s|m|g|l|L|mol|M|K|Pa|bar|N|J|W|V|A|Hz|S)"
    r"|TS|RN|(?i:h|d|y|a|C|min|sec|hr|yr|ppm|ppb|deg ?\w*|unit(s|less)?|percent|rpm|psi|ntu|a\.u\."
    r"|(?:second|minute|hour|day|week|year|(milli)?volt|meter|metre)s?|yy(yy)?-mm-dd.*|hh:mm.*)"
)
# How a logger made a column's values, or what it stores them as.
PROCESSING = re.compile(
    r"avg|tot|smp|std|min|max|wvc|tmx|tmn|med|mean|average|total|sum|sample|inst\w*"
    r"|(float|u?int|ieee|fp)\d*|double|integer|real|numeric|string|text|datetime",
    re.I,
)
FAILED_READING = re.compile(
    r"[<>~≤≥].*\d|#.*[!?]|\?+|n\.d\.?|b\.?d\.?l\.?|<?\s*lo[dq]|[-+\d.,]+ ?[*†?!]+", re.I
)
# These also name columns, beside others.
NO_VALUE = re.compile(
    r"ND|nd|(?i:[<>].*|[ab]lo?q|bql|[lu]loq|n[./][bdmnqr]\.?|(not|below|above|no) .*|#{2,}|\*+"
    r"|lost|failed|invalid|ovrflw|overflow|censored|undetected|undetermined)"
)
_ANY_UNIT = r"(\s*[\[(/].*)?"
QUANTITY = re.compile(
    r"(t|x|z|(time|zeit|date|depth|dist)\w*|datum|(second|minute|hour|day|week|year)s?)"
    rf"{_ANY_UNIT}|.+[\[(].+[\])]",
    re.I,
)
IDENTIFIER = re.compile(
    r"id|name|label|(sample|subject|patient|core|site|station|well|group|treatment|run|probe)"
    r"[_ ]?(id|no\.?|name)?",
    re.I,
)
COLUMN_NAME = re.compile(
    rf"(t|x|time\w*|zeit|date|datum|depth|conc\w*|value|(?-i:c)){_ANY_UNIT}|{IDENTIFIER.pattern}",
    re.I,
)
# The first cell of a line about the file, such as "Operator,JD".
METADATA = re.compile(
    r".*[:=]|operator|author|user|instrument|device|project|title|experiment|file\w*|toa5", re.I
)
PLACE = re.compile(r"Site|Station|Run|Location")
SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)
STATISTIC = re.compile(r"(r?sd|se|sem|cv|std?\.? ?(dev|err)?\w*\.?|min|max|median|n|count):?", re.I)


def is_failed_reading(word: str) -> bool:
    return bool(FAILED_READING.fullmatch(word) or NO_VALUE.fullmatch(word))


def in_one_series(label: str, following: str) -> bool:
    """Whether two labels go together, as S1 and S2, two dates, A and B, or two alike do."""
    if len(label) == len(following) == 1 and ord(following) - ord(label) == 1:
        return True
    return bool(label) and re.sub(r"\d+", "0", label) == re.sub(r"\d+", "0", following)
