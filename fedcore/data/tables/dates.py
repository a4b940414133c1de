"""Dates and times as days since 30 December 1899.

That is how spreadsheets count, so a date that lost its format on export keeps its value.
"""

import re
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1899, 12, 30)
ORDERS = ("day-first", "month-first")
# Not from `calendar`, whose names follow the host's locale.
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_CLOCK = re.compile(r"(?:^|[ t]+)(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?$")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]")
_NUMERIC = re.compile(r"(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")
_DAY_MONTH = re.compile(r"(?P<day>\d\d?)\.?[ -](?P<month>[a-z]{3,9})[.,]?[ -](?P<year>\d{4}|\d\d)")
_MONTH_DAY = re.compile(r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})")


def readings(text: str) -> dict[str, float]:
    """The value of `text` under each order of day and month that makes a date of it."""
    if _ISO.match(text):
        try:
            return dict.fromkeys(ORDERS, _days(datetime.fromisoformat(text)))
        except ValueError:
            pass
    text, time = text.lower(), timedelta()
    if clock := _CLOCK.search(text):
        hours = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        time = timedelta(hours=hours, minutes=int(clock[2]), seconds=float(clock[3] or 0))
        text = text[: clock.start()].rstrip(",")
        if not text:
            return dict.fromkeys(ORDERS, time / timedelta(days=1))
    found = {}
    for order, (year, month, day) in _fields(text).items():
        century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
        try:
            found[order] = _days(datetime(century + int(year), int(month), int(day)) + time)
        except (ValueError, OverflowError):
            continue
    return found


def _fields(text: str) -> dict[str, tuple[str, str, str]]:
    """Year, month and day under each order."""
    if numeric := _NUMERIC.fullmatch(text):
        first, mark, second, last = numeric.groups()
        if len(first) == 4:
            return dict.fromkeys(ORDERS, (first, second, last))
        if len(last) == 1:  # a version, such as 1.2.3
            return {}
        if mark == ".":  # no country puts the month first with dots
            return dict.fromkeys(ORDERS, (last, second, first))
        return {"day-first": (last, second, first), "month-first": (last, first, second)}
    if named := _DAY_MONTH.fullmatch(text) or _MONTH_DAY.fullmatch(text):
        for number, month in enumerate(_MONTHS, start=1):
            if month.startswith(named["month"]):
                return dict.fromkeys(ORDERS, (named["year"], str(number), named["day"]))
    return {}


def _days(moment: datetime) -> float:
    epoch = EPOCH.replace(tzinfo=UTC) if moment.tzinfo else EPOCH
    return (moment - epoch) / timedelta(days=1)
