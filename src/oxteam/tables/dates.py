"""Dates and times in their usual spellings, as days since 1970."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?\s*(?P<half>[ap]m)?(?:\s*(?:Z|UTC))?)?"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_EITHER_ORDER = rf"(?P<one>\d\d?)(?P<mark>[./-]) ?(?P<other>\d\d?)(?P=mark) ?{_YEAR}"
_SPELLINGS = [
    re.compile(date + _TIME, re.IGNORECASE)
    for date in (
        _EITHER_ORDER,
        r"(?P<year>\d{4})[./-](?P<month>\d\d?)[./-](?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -]?{_MONTH}[ ,-]*{_YEAR}",
        rf"{_MONTH} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}",
        rf"{_MONTH}[ -](?P<year>\d{{4}})",
    )
]


def days_of(text: str, day_first: bool) -> float | None:
    """None if it is no date. A time with no zone counts as UTC, and the years 69 to 99 as 1969 to 1999."""
    with suppress(ValueError):
        if _ISO.match(text):
            moment = datetime.fromisoformat(text)
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / timedelta(days=1)
    if not (found := next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)):
        return None
    parts = found.groupdict()
    if "one" in parts:
        parts["day"], parts["month"] = (parts["one"], parts["other"])[:: 1 if day_first else -1]
    month = int(parts["month"]) if parts["month"].isdigit() else _MONTHS.index(parts["month"].lower()) + 1
    year = int(parts["year"]) if len(parts["year"]) == 4 else 1969 + (int(parts["year"]) - 69) % 100
    hour = int(parts["hour"] or 0)
    hour = hour % 12 + 12 * (parts["half"].lower() == "pm") if parts["half"] else hour
    try:
        moment = datetime(year, month, int(parts.get("day", 1)), hour, int(parts["minute"] or 0), tzinfo=UTC)
    except ValueError:
        return None
    return (moment - _EPOCH) / timedelta(days=1) + float(parts["second"] or 0) / 86_400


def is_date(text: str) -> bool:
    return days_of(text, True) is not None or days_of(text, False) is not None


def possible_orders(texts: Iterable[str]) -> set[bool] | None:
    """The values of `day_first` under which all are dates. None if it makes no difference to any of them."""
    found = [each for each in map(_SPELLINGS[0].fullmatch, texts) if each and int(each["one"]) != int(each["other"])]
    if not found:
        return None
    orders = {
        day_first
        for day_first, month in ((True, "other"), (False, "one"))
        if all(int(each[month]) <= 12 for each in found)
    }
    return {True} if len(orders) == 2 and all(each["mark"] == "." for each in found) else orders


def has_short_year(text: str) -> bool:
    return any((found := spelling.fullmatch(text)) and len(found["year"]) == 2 for spelling in _SPELLINGS)


def iso(days: float) -> str:
    return (
        (_EPOCH + timedelta(days=days)).isoformat(timespec="seconds").removesuffix("+00:00").removesuffix("T00:00:00")
    )
