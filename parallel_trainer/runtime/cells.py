"""What a cell of text means: a number as people write one, a missing value, or a date."""

import datetime
import math
import re
from typing import Any, Literal

Mark = Literal[".", ","]
MARKS: tuple[Mark, ...] = (".", ",")

SPREADSHEET_ERRORS = frozenset("#DIV/0! #VALUE! #REF! #NUM! #NAME? #NULL! #SPILL! #CALC! #ERROR!".split())
MISSING = SPREADSHEET_ERRORS | {
    "",
    "?",
    "NA",
    "na",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NAN",
    "NULL",
    "null",
    "NaT",
}
MISSING_NUMBER = frozenset(["None", "none", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"])
"""These are missing only among numbers: elsewhere they may be labels."""

TRUTH = {"true": 1.0, "false": 0.0}

_SPACES = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MONEY = "[$€£¥₹]"
_DRESSED = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+−]?)(?:{_MONEY}\s?(?P<inner>[-−]?))?(?P<digits>[0-9.,][0-9.,{_SPACES}]*?)"
    rf"(?:[eE](?P<power>[-+]?[0-9]{{1,4}}))?\s?(?:(?P<percent>%)|{_MONEY})?(?(open)\))"
)
_LAKHS = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # as in 1,20,000
_DIGITS = {
    mark: re.compile(
        rf"(?:[0-9]+|[1-9][0-9]{{0,2}}([{other}{_SPACES}])[0-9]{{3}}(?:\1[0-9]{{3}})*{lakhs})"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    )
    for mark, other, lakhs in ((".", ",", _LAKHS), (",", ".", ""))
}
_MEASURE = re.compile(r"[<>~≈≤≥]=?\s?[-+]?[0-9][0-9.,]*|[-+]?[0-9]+([.,][0-9]+\s?|\s)[^\W\d][\w/]{0,4}|[-+]?(?i:inf)")
_DATE = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?([T ].*)?|\d\d?([-/.])(\d\d?|[A-Za-z]{3})\2(\d\d){1,2}( .*)?"
    r"|(\d\d?\.? [A-Za-z]{3,9}\.?|[A-Za-z]{3,9}\.? \d\d?,) \d{4}( .*)?"
)

# As pandas, Python and spreadsheets write one: "3 days", "-1 days +23:00:00", "1 day, 2:00:00" or "26:00:00".
_DURATION = re.compile(
    r"(?=.)(?:(-?[0-9]{1,6}) days?(?:,? \+?(?=.)|$))?(?:([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?))?"
)

THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")


def number(cell: str, mark: Mark) -> float | None:
    """Read a number with this decimal mark, and any thousands separators, currency sign or per cent sign.

    A duration is its seconds.
    """
    if duration := _DURATION.fullmatch(cell):
        return sum(
            float(part or 0) * seconds for part, seconds in zip(duration.groups(), (86_400, 3600, 60, 1), strict=True)
        )
    dressed = _DRESSED.fullmatch(cell) if len(cell) < 400 else None
    if dressed is None or not _DIGITS[mark].fullmatch(dressed["digits"]):
        return None
    digits = re.sub(f"[^0-9{mark}]", "", dressed["digits"]).replace(",", ".")
    value = float(f"{digits}e{int(dressed['power'] or 0) - 2 * bool(dressed['percent'])}")
    return -value if dressed["open"] or dressed["inner"] or dressed["sign"] in ("-", "−") else value


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in MARKS)


def is_measure(cell: str) -> bool:
    """Tell a cell such as "12 kg" or "<0.5": meant as a number, though it is not one."""
    return _MEASURE.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def as_text(value: Any) -> str:
    """Write a typed cell so that reading it gives the same value, whatever the decimal mark of its neighbours."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        text = repr(float(value)).removesuffix(".0")
        return f"{text}e0" if THOUSANDS_OR_DECIMALS.fullmatch(text) else text
    return value.isoformat() if isinstance(value, datetime.date) else str(value).strip()
