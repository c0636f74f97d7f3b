"""Parsing of dates, typed or written as text, and the differences between them in days."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta, timezone

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data.value_parsing import clean_text

# The time zone of timestamps whose file does not specify one.
UNKNOWN_ZONE = timezone(timedelta(0), "unknown")

_NUMERIC_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-]\d{2}"
_ISO_DATE = r"\d{4}[-/.]\d+[-/.]\d|\d{8}$"
_NAMED_MONTH = r"\d.*[A-Za-z]{3}.*\d|[A-Za-z]{3}.*\d\D+\d"
_SHORT_YEAR = re.compile(
    r"^(\d{1,2}[./-]\d{1,2}[./-]|\d{1,2}[-/. ]*[A-Za-z]{3,}[-/., ]*|[A-Za-z]{3,}[-/. ]*\d{1,2}[-/., ]+)(\d{2})\b"
)
_TWELVE_HOUR = re.compile(r"\b(0?\d|1[0-2])((?::\d\d){1,2}) ?([AP])M\b", re.IGNORECASE)
_FAR_FUTURE_YEAR = r"(?:^|[-/. A-Za-z])(?:2[2-9]|[3-9]\d)\d\d(?:$|[-/. :]|\d{4}$)"
_TIME_OF_DAY = r"\d:\d\d|\dT\d\d"
_MAX_MIDNIGHT_FRACTION = 0.1  # among real timestamps, even if they are rounded to the hour
_UTC_OFFSET = r"(?<=:\d\d)(\.\d+)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"


def mark_dates(column: pd.Series) -> np.ndarray:
    """Mark the cells that have a date type or match a date format."""
    if column.dtype.kind == "M":
        return column.notna().to_numpy()
    return _mark_cells(column, lambda text: text.str.match(f"{_NUMERIC_DATE}|{_ISO_DATE}|{_NAMED_MONTH}"))


def mark_far_future_dates(column: pd.Series) -> np.ndarray:
    """Mark dates from the year 2200 on, such as the 9999-12-31 that databases write for a blank."""
    return _mark_cells(column, lambda text: text.str.contains(_FAR_FUTURE_YEAR))


def _mark_cells(column: pd.Series, predicate: Callable[[pd.Series], pd.Series]) -> np.ndarray:
    """Mark the non-missing cells whose text satisfies `predicate`, which is evaluated once per distinct value."""
    indices, distinct = pd.factorize(column)  # a missing cell has the index -1, and so gets the appended False
    return np.append(predicate(_convert_to_text(pd.Series(distinct))).to_numpy(bool), False)[indices]


def infer_day_first(columns: Iterable[pd.Series]) -> bool:
    """Return whether dates such as 03/04/2020 are day-first. Raise a `DataError` if ambiguous or inconsistent."""
    texts = [clean_text(column).dropna().drop_duplicates() for column in columns if column.dtype.kind != "M"]
    text = pd.concat([pd.Series([], dtype="str"), *texts], ignore_index=True)
    numeric_dates = text[text.str.match(_NUMERIC_DATE)]
    first, second = numeric_dates.str.extract(_NUMERIC_DATE).to_numpy(int).T
    if (first > 12).any() and (second > 12).any():
        day_first_example = numeric_dates.iloc[np.argmax(first > 12)]
        month_first_example = numeric_dates.iloc[np.argmax(second > 12)]
        raise DataError(
            f"The date formats are inconsistent: {day_first_example!r} is day-first and {month_first_example!r} is "
            "month-first. Convert all dates to one format."
        )
    if (np.maximum(first, second) <= 12).all() and (first != second).any():
        example = numeric_dates.iloc[np.argmax(first != second)]
        raise DataError(f"Dates such as {example!r} could be day-first or month-first. Set day_first=True or False.")
    return bool((first > 12).any())


def compute_elapsed_days(entry: pd.Series, later: pd.Series, day_first: bool) -> np.ndarray:
    """Return the days from `entry` to `later`, in the local time of `entry`.

    If only one column has a time zone, it is read in its own local time.
    """
    both_have_zones = _has_zone(entry) and _has_zone(later)
    start = _parse_dates(entry, day_first, both_have_zones)
    end = _parse_dates(later, day_first, both_have_zones)
    if both_have_zones:
        end = end.dt.tz_convert(start.dt.tz)
    else:
        _validate_known_zone(entry)
        _validate_known_zone(later)
    elapsed = end.dt.tz_localize(None).to_numpy() - start.dt.tz_localize(None).to_numpy()
    return elapsed / np.timedelta64(1, "D")


def compute_days_since_earliest(column: pd.Series, day_first: bool) -> np.ndarray:
    """Return each date as days since the column's earliest date, or NaN for a blank."""
    parsed = _parse_dates(column, day_first, keep_offsets=False)
    return ((parsed - parsed.min()) / pd.Timedelta(days=1)).to_numpy(float)


def has_time_of_day(column: pd.Series) -> bool:
    """Return whether any cell is a timestamp, and not a plain date."""
    if column.dtype.kind == "M":
        return bool((column.dropna() != column.dropna().dt.normalize()).any())
    return bool(_convert_to_text(column.drop_duplicates()).str.contains(_TIME_OF_DAY).any())


def parse_local_times(column: pd.Series, day_first: bool) -> pd.Series:
    """Return each cell's local time without its time zone, or NaT if it is not a date."""
    return _parse_dates(column, day_first, keep_offsets=False, strict=False).dt.tz_localize(None)


def mark_dates_without_time(column: pd.Series, local_time: pd.Series) -> np.ndarray:
    """Mark the cells that give only a day. Many formats store those as midnight, so frequent midnights count too."""
    is_midnight = (local_time == local_time.dt.normalize()).to_numpy()
    if is_midnight.sum() > _MAX_MIDNIGHT_FRACTION * local_time.notna().sum():
        return is_midnight
    if column.dtype.kind == "M":
        return np.zeros(len(column), bool)
    return is_midnight & ~_convert_to_text(column).str.contains(_TIME_OF_DAY).to_numpy(bool)


def _has_zone(column: pd.Series) -> bool:
    if column.dtype.kind == "M":
        return column.dt.tz is not None
    text = _convert_to_text(column.drop_duplicates()).dropna()
    return bool(len(text) and (text.str.replace(_UTC_OFFSET, "", regex=True) != text).all())


def _validate_known_zone(column: pd.Series) -> None:
    """Raise a `DataError` if the column has times of day in `UNKNOWN_ZONE`."""
    if column.dtype.kind == "M" and str(column.dt.tz) == str(UNKNOWN_ZONE) and has_time_of_day(column):
        raise DataError(
            f"Column {column.name!r} has timestamps with no time zone, so they cannot be compared with dates. Save it "
            "with its time zone, or as dates."
        )


def _convert_to_text(column: pd.Series) -> pd.Series:
    return clean_text(column).str.removesuffix(".0")


def _add_century(match: re.Match) -> str:
    """Expand a two-digit year to a year from 1950 to 2049."""
    day_and_month, year = match.groups()
    return f"{day_and_month}{19 if int(year) >= 50 else 20}{year}"


def _convert_to_24_hours(match: re.Match) -> str:
    hour, rest, meridiem = match.groups()
    return f"{int(hour) % 12 + 12 * (meridiem.upper() == 'P'):02}{rest}"


def _parse_dates(column: pd.Series, day_first: bool, keep_offsets: bool, strict: bool = True) -> pd.Series:
    """Parse text as UTC timestamps, and return a column of typed dates unchanged.

    UTC offsets are dropped unless `keep_offsets` is set. An invalid date raises a `DataError` if `strict` is set, and
    is otherwise NaT.
    """
    if column.dtype.kind == "M":
        return column
    indices, distinct = pd.factorize(_convert_to_text(column))
    text = pd.Series(distinct, dtype="str")
    normalized = text if keep_offsets else text.str.replace(_UTC_OFFSET, r"\1", regex=True)
    normalized = normalized.str.replace(_SHORT_YEAR, _add_century, regex=True)
    normalized = normalized.str.replace(_TWELVE_HOUR, _convert_to_24_hours, regex=True)
    # Both orders are rewritten as year-month-day, since pandas takes `dayfirst` only as a hint.
    day, month = (r"\1", r"\2") if day_first else (r"\2", r"\1")
    normalized = normalized.str.replace(r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4})\b", rf"\3-{month}-{day}", regex=True)
    normalized = normalized.str.replace(r"(?<=[A-Za-z]{3}\d{4}):", " ", regex=True)  # SAS: 01JAN2020:08:30:00
    iso_dates = pd.to_datetime(
        normalized.where(normalized.str.match(_ISO_DATE)), format="ISO8601", errors="coerce", utc=True
    )
    named_month_dates = pd.to_datetime(
        normalized.where(normalized.str.contains(_NAMED_MONTH)), format="mixed", errors="coerce", utc=True
    )
    parsed = iso_dates.fillna(named_month_dates)
    if strict and (is_invalid := parsed.isna()).any():
        rows = column.index[np.r_[is_invalid, False][indices]]
        raise DataError(
            f"Column {column.name!r} must contain dates; got {format_truncated_list(map(repr, text[is_invalid]))} in "
            f"rows {format_truncated_list(rows)}. If the times are already measured from entry, omit entry=."
        )
    return parsed.reindex(indices)
