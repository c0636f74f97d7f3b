"""Parsing of a column's values: data types, numbers written as text, codes and flags, and the matching of keys."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from gapmed_bayes.core.errors import DataError, format_truncated_list

_UNREADABLE_PREFIX = "unreadable: "

NO_MATCH = -1

_MISSING_MARKERS = ["", ".", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"]
_BOOLEAN_TEXTS = ["true", "false"]
_FLAG_VALUES = dict.fromkeys(["0", "false", "no", "n"], False) | dict.fromkeys(["1", "true", "yes", "y"], True)
_GROUPED_NUMBER = r"[-+]?[1-9][0-9]{0,2}(?:%s[0-9]{3})+"
_NUMBER = r"[-+]?(?:[0-9]+%s?[0-9]*|%s[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WHOLE_NUMBER = r"^(-?\d+)[.,]0*$"
_NUMBER_LIKE = r"[-+<>]? ?[.,]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+|%)?"


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column named `name`, else the only case-insensitive match, else None."""
    columns = list(columns)
    matches = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in columns else matches[0] if len(matches) == 1 else None


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iufb"


def make_unreadable_column(
    reason: str, template: pd.Series | pd.DataFrame, advice: str = "Recode it as numbers, text or dates."
) -> pd.Series:
    """Return a placeholder for a column that cannot be read correctly, which causes an error only if it is used.

    It has the index of `template`, and one category that holds `reason` and `advice`.
    """
    message = f"{_UNREADABLE_PREFIX}{reason}. {advice}"
    return pd.Series(pd.Categorical.from_codes(np.zeros(len(template), int), [message]), template.index)


def get_unreadable_reason(column: pd.Series) -> str | None:
    """Return the message of a placeholder from `make_unreadable_column`, or None for any other column."""
    levels = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else []
    if len(levels) == 1 and str(levels[0]).startswith(_UNREADABLE_PREFIX):
        return f"cannot be read: {levels[0].removeprefix(_UNREADABLE_PREFIX)}"
    return None


def normalize_dtype(column: pd.Series) -> pd.Series:
    """Convert a column of Python objects or Arrow values to the numbers, dates or text that they represent."""
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pa.array(column).to_pandas().set_axis(column.index)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _normalize_factor(column)
    if column.dtype.kind == "c" or isinstance(column.dtype, pd.PeriodDtype):
        return make_unreadable_column(f"its type is {column.dtype}", column)
    return _convert_objects(column) if column.dtype == object else column


def _normalize_factor(column: pd.Series) -> pd.Series:
    """Return the factor with its levels as text, unless they are numeric or boolean."""
    levels = column.cat.categories
    if levels.dtype.kind in "iufb":
        return column
    if len(set(map(str, levels))) < len(levels):
        return make_unreadable_column("some of its levels have the same text but different types", column)
    return column.cat.rename_categories(str)


def _convert_objects(column: pd.Series) -> pd.Series:
    """Convert an object column to its inferred type."""
    non_missing = column.dropna()
    match pd.api.types.infer_dtype(non_missing):
        case "integer" | "floating" | "mixed-integer-float" | "decimal" | "empty":
            return pd.to_numeric(column.where(column.notna(), np.nan))
        case "boolean":
            return column.astype("boolean" if column.hasnans else bool)
        case "date" | "datetime" | "datetime64":
            zones = {getattr(value, "tzinfo", None) for value in non_missing}
            # Text can hold a different offset in each cell, and a column of dates cannot.
            return pd.to_datetime(column) if len(zones) == 1 else column.astype("str")
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(column)
        case "bytes" | "time" | "complex" | "period" as kind:
            return make_unreadable_column(f"its type is {kind}", column)
        case "string":
            return column.astype("str")
    if non_missing.map(pd.api.types.is_list_like).any():
        return make_unreadable_column("its cells contain several values", column)
    return column.astype("str")


def convert_epoch_counts(counts: pd.Series, origin: str | None, seconds_per_unit: float) -> pd.Series:
    """Convert counts of a time unit since `origin` to dates, or to durations if `origin` is None."""
    seconds = counts.astype(float) * seconds_per_unit
    if origin:
        seconds += np.datetime64(origin, "s").astype(float)
    if (seconds.abs() > 1e12).any():
        return make_unreadable_column("it contains dates or durations that are out of range", counts)
    microseconds = (seconds * 1e6).round().to_numpy()
    return pd.Series(microseconds.astype("datetime64[us]" if origin else "timedelta64[us]"), counts.index)


def describe_column_problem(column: pd.Series, is_declared_factor: bool = False) -> str | None:
    """Return why a column is unusable as a covariate, or None.

    It may hold dates, be unreadable, or be text that is probably not meant as a factor. A categorical column is
    always accepted as a factor.
    """
    if column.dtype.kind in "Mm":
        return "contains dates or durations. Convert them to numbers."
    if reason := get_unreadable_reason(column):
        return reason
    if is_numeric(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    counts = column.astype("str").value_counts()
    levels = counts.index.to_series()
    is_number_like = levels.str.fullmatch(_NUMBER_LIKE).to_numpy()
    is_mostly_numbers = is_number_like.sum() > 5 or 0.95 < counts[is_number_like].sum() / counts.sum() < 1
    if not is_declared_factor and (is_mostly_numbers or (len(levels) > 2 and is_zero_padded(levels))):
        return (
            f"is mostly numbers, but would be a factor. {_describe_parse_failure(levels)} For numbers, read the data "
            f"with numeric={column.name!r}. For a factor, wrap it in C() in the formula."
        )
    if (is_duplicate := normalize_keys(levels).duplicated(keep=False)).any():
        return (
            "has levels that differ only in letter case, spaces or leading zeros: "
            f"{format_truncated_list(map(repr, levels[is_duplicate]))}. "
            f"If they are distinct, read the data with categorical={column.name!r}. Otherwise use one spelling per "
            f"level, or numeric={column.name!r} for numbers."
        )
    return None


def describe_merged_codes(text: pd.Series, values: pd.Series, name: str) -> str | None:
    """Return an error message if distinct cells of `text`, such as 250.1 and 250.10, have equal `values`, or None."""
    is_first = ~text.duplicated() & values.notna()
    distinct_values = values[is_first]
    is_merged = distinct_values.duplicated(keep=False)
    if not is_merged.any():
        return None
    codes = text[is_first][is_merged].iloc[distinct_values[is_merged].argsort(kind="stable")]
    return (
        f"Column {name!r} has codes that are written differently but are equal as numbers: "
        f"{format_truncated_list(map(repr, codes))}. Read the data with categorical={name!r} to keep them distinct, or "
        f"with numeric={name!r} to merge them."
    )


def validate_decimal_zeros(column: pd.Series) -> None:
    """Raise a `DataError` if a text column has codes that differ only in zeros after the point, as 1 and 1.0 do."""
    if not isinstance(column.dtype, pd.StringDtype):
        return
    text = pd.Series(column.unique()).str.strip()
    values = text.str.replace(_WHOLE_NUMBER, r"\1", regex=True)
    if not values.equals(text) and (message := describe_merged_codes(text, values, str(column.name))):
        raise DataError(message)


def mask_blank_text(column: pd.Series) -> pd.Series:
    """Replace blank text with missing values.

    R and databases write missing text as "", which would otherwise be a factor's reference level.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.set_categories([level for level in column.cat.categories if str(level).strip()])
    return column.mask(column.str.strip() == "") if isinstance(column.dtype, pd.StringDtype) else column


def clean_text(column: pd.Series) -> pd.Series:
    """Return the column as stripped, Unicode-normalised text, with the usual missing-value markers as NaN."""
    text = column.astype("str")
    if not text.str.isascii().all():
        text = text.str.normalize("NFC").str.replace("[\u00a0\u202f]", " ", regex=True).str.replace("\u2212", "-")
    text = text.str.strip()
    return text.mask(text.isin(_MISSING_MARKERS))


def mark_non_blank(column: pd.Series) -> np.ndarray:
    """Mark the cells that are not blank."""
    return (column if column.dtype.kind in "iufbMm" else clean_text(column)).notna().to_numpy()


def parse_numbers(column: pd.Series, decimal: str | None = None) -> np.ndarray:
    """Return the column as floats, with NaN for blanks. Raise a `DataError` if it holds dates or other text."""
    if column.dtype.kind in "Mm":
        raise DataError(
            f"Column {column.name!r} contains dates. Give the column of entry dates as entry=, and set time_unit=."
        )
    if not is_numeric(column):
        column = clean_text(column)
        if decimal or not _can_be_grouped(column.dropna(), "."):
            column = parse_values(column, decimal or ".", is_decimal_explicit=decimal is not None)
    if not is_numeric(column):
        text = column.dropna()
        rows = text.index[~_mark_matches(text, _NUMBER, ".")]
        has_dates = text.str.contains(r"\d[-/.]\d+[-/.]\d").any()
        hint = " If they are dates, give entry= and time_unit=." if has_dates else ""
        raise DataError(
            f"Column {column.name!r} must contain numbers (rows {format_truncated_list(rows)}). "
            f"{_describe_parse_failure(text)}{hint}"
        )
    return column.to_numpy(float, na_value=np.nan)


def parse_values(text: pd.Series, decimal: str, is_decimal_explicit: bool) -> pd.Series:
    """Return the text as numbers or booleans if every cell parses, and otherwise unchanged.

    `is_decimal_explicit` is whether the user set the `decimal` separator. Only then is 1,234 certain to be parsed.
    """
    non_missing = text.dropna()
    first_cell = non_missing.head(1)  # rules out most columns without a scan of all cells
    if first_cell.str.lower().isin(_BOOLEAN_TEXTS).any() and text.str.lower().isin(_BOOLEAN_TEXTS).all():
        return text.str.lower() == "true"
    if not first_cell.str.fullmatch(_NUMBER_LIKE).all():
        return text
    for separator in decimal if is_decimal_explicit else dict.fromkeys((decimal, ".", ",")):
        is_ungrouped = _mark_matches(non_missing, _NUMBER, separator)
        group_separators = f"{',' if separator == '.' else '.'} '"
        if is_ungrouped.all():
            if separator != decimal and _can_be_grouped(non_missing, separator):
                continue
            number = text.str.replace(",", ".")
        else:
            grouped = non_missing[~is_ungrouped]
            pattern = _GROUPED_NUMBER.replace("%s", f"[{group_separators}]") + "(?:%s[0-9]+)?"
            is_valid = _mark_matches(grouped, pattern, separator).all()
            if not is_valid or not (is_decimal_explicit or grouped.str.contains(f"[{separator} ']").any()):
                continue
            number = text.str.replace(f"[{group_separators}]", "", regex=True).str.replace(",", ".")
        values = number.str.removeprefix("+").astype("float64[pyarrow]").astype(float)
        return values.astype(int) if ((values % 1 == 0) & (values.abs() < 2**53)).all() else values
    return text


def has_decimal_comma(text: pd.Series) -> bool:
    """Return whether all cells with a comma are numbers, and one of the commas cannot be a thousands separator."""
    commas = text[text.str.contains(",", regex=False)]
    return bool(len(commas) and _mark_matches(commas, _NUMBER, ",").all()) and not _can_be_grouped(commas, ",")


def is_zero_padded(text: pd.Series) -> bool:
    """Return whether the cells are codes such as 004, which would lose their zeros as numbers. 00/01 is a flag."""
    if not text.str.match(r"0[0-9]").any():
        return False
    matches = text.dropna().str.fullmatch
    return bool(matches(r"[0-9]+(?:\.[0-9]+)?").all() and not matches(r"0*[01]").all())


def _mark_matches(text: pd.Series, pattern: str, separator: str) -> pd.Series:
    """Mark the cells that match `pattern`, in which %s stands for `separator`."""
    return text.str.fullmatch(pattern.replace("%s", f"[{separator}]"))


def _can_be_grouped(non_missing: pd.Series, separator: str) -> bool:
    """Return whether `separator` occurs, and could be a thousands separator wherever it does."""
    with_separator = non_missing[non_missing.str.contains(separator, regex=False)]
    return bool(len(with_separator) and _mark_matches(with_separator, _GROUPED_NUMBER, separator).all())


def _describe_parse_failure(text: pd.Series) -> str:
    """Return a sentence that explains why `text` was not parsed as numbers."""
    if any(_can_be_grouped(text, separator) for separator in ".,"):
        example = text[text.str.contains("[.,]")].iloc[0]
        return f"In {example!r} the separator could be a decimal or a thousands separator: set decimal='.' or ','."
    if len(invalid := text[~_mark_matches(text, _NUMBER, ".")]):
        return f"These are not numbers: {format_truncated_list(map(repr, invalid))}."
    return "Its numbers are stored as text."


def normalize_code(code: object) -> str:
    """Return the canonical text of a code, which is equal for 1, 1.0 and "1", and for "Death" and " death".

    The text "1.0" keeps its zero, since it may be a code other than "1".
    """
    return _format_key(code).strip().casefold()


def normalize_value(value: object) -> str:
    """Return `normalize_code(value)` without zeros after the point, so that "1.0" equals 1 too."""
    return re.sub(_WHOLE_NUMBER, r"\1", normalize_code(value))


def factorize_codes(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into the column's normalised codes, and those codes. A missing value has the code ""."""
    indices, distinct = pd.factorize(column)
    return indices, [*map(normalize_code, distinct), ""]


def is_flag(column: pd.Series) -> bool:
    """Return whether every non-missing value is a boolean code, such as 0/1 or Y/N."""
    return all(normalize_value(value) in _FLAG_VALUES for value in clean_text(column.drop_duplicates()).dropna())


def mark_flag_value(column: pd.Series, value: bool) -> np.ndarray:
    """Mark the cells that hold a code for `value`, such as 1 or Y for True. Other cells may hold anything."""
    indices, codes = factorize_codes(column)
    return np.array([_FLAG_VALUES.get(normalize_value(code)) is value for code in codes])[indices]


def parse_flags(column: pd.Series) -> np.ndarray:
    """Return a flag column as booleans, or raise a `DataError` if it has other values.

    A blank means false only if the column has no explicit false value. With a 0 or an N, a blank is invalid.
    """
    indices, codes = factorize_codes(column)
    codes = list(map(normalize_value, codes))
    has_false_code = any(_FLAG_VALUES.get(text) is False for text in codes)
    value_by_code = _FLAG_VALUES if has_false_code else _FLAG_VALUES | {"": False, ".": False}
    if (is_invalid := ~np.isin(codes, list(value_by_code))[indices]).any():
        raise DataError(
            f"Column {column.name!r} must contain 0 or 1, Y or N, or Y or a blank; got "
            f"{format_truncated_list(column[is_invalid])} in rows {format_truncated_list(column.index[is_invalid])}. "
            "Replace any blanks. If it contains status codes, give it as status=."
        )
    return np.array([value_by_code.get(text, False) for text in codes])[indices]


def format_keys(keys: Iterable[object]) -> pd.Index:
    """Return the keys as text. A whole number has no decimal point, and a boolean is 0 or 1."""
    index = pd.Index(keys)
    if index.dtype.kind in "iub":
        return index.astype(int).astype(str)
    return pd.Index([_format_key(key) for key in index], dtype=str)


def _format_key(key: object) -> str:
    is_whole = isinstance(key, bool | np.bool_) or (isinstance(key, float | np.floating) and key % 1 == 0)
    return str(int(key) if is_whole else key)  # type: ignore[call-overload]


def normalize_keys(keys: Iterable[object]) -> pd.Index:
    """Return the keys as text without letter case, surrounding spaces or leading zeros: P-007 is p-7."""
    text = format_keys(keys).str.normalize("NFC").str.strip().str.casefold()
    text = text.str.replace(r"^(-?[0-9]+)\.0+$", r"\1", regex=True)
    text = text.str.replace(r"(^|[^0-9.])0+([0-9])", r"\1\2", regex=True)
    return text.where(text != "false", "0").where(text != "true", "1")


def match_keys(query_keys: Iterable[object], known: Iterable[object], description: str) -> np.ndarray:
    """Return the index in `known` of each of `query_keys`, or `NO_MATCH`.

    Keys with the same text match, regardless of type: 7, 7.0 and "7". Otherwise keys match if they differ only in
    letter case, surrounding spaces or leading zeros. If that would merge two keys that are distinct in one source,
    raise a `DataError` that starts with `description`. The `known` keys are distinct.
    """
    codes, query_text = pd.factorize(format_keys(query_keys))
    known_text = format_keys(known)
    indices = _find_first_indices(query_text, known_text)
    is_unmatched = indices == NO_MATCH
    if is_unmatched.any():
        known_normalized = normalize_keys(known_text)
        query_normalized = normalize_keys(query_text)
        indices[is_unmatched] = _find_first_indices(query_normalized[is_unmatched], known_normalized)
        has_duplicate = query_normalized.duplicated(keep=False)
        has_duplicate |= query_normalized.isin(known_normalized[known_normalized.duplicated()])
        is_ambiguous = is_unmatched & has_duplicate & (indices != NO_MATCH)
        if is_ambiguous.any():
            keys = query_text.append(known_text)
            similar = keys[normalize_keys(keys).isin(query_normalized[is_ambiguous])]
            raise DataError(
                f"{description} differ only in letter case, spaces or leading zeros, and can be matched in more than "
                f"one way: {format_truncated_list(map(repr, similar))}. Use the same format in both sources."
            )
    return indices[codes]


def align_levels(column: pd.Series, levels: list, description: str) -> pd.Series:
    """Return the column with each value that matches one of the `levels` replaced by that level.

    A number has lost its spelling, so it matches the level with its value, and raises a `DataError` if several have it.
    """
    codes, values = pd.factorize(column)
    indices = match_keys(values.tolist(), levels, description)
    if values.dtype.kind in "iuf" and all(isinstance(level, str) for level in levels):
        numbers = pd.Index(pd.to_numeric(levels, errors="coerce"))
        if (is_ambiguous := numbers.duplicated(keep=False) & numbers.isin(values)).any():
            raise DataError(
                f"{description} are numbers that match several levels: "
                f"{format_truncated_list(map(repr, pd.Index(levels)[is_ambiguous]))}. Give them as text, or read the "
                f"data with categorical={column.name!r}."
            )
        indices = np.where(indices == NO_MATCH, _find_first_indices(values, numbers), indices)
    aligned = [value if index == NO_MATCH else levels[index] for value, index in zip(values, indices, strict=True)]
    return pd.Series(pd.Index(aligned).take(codes), column.index, name=column.name).mask(column.isna())


def _find_first_indices(keys: pd.Index, known: pd.Index) -> np.ndarray:
    """Return the index of each key's first occurrence in `known`, or `NO_MATCH`."""
    is_first = ~known.duplicated()
    return np.r_[np.flatnonzero(is_first), NO_MATCH][known[is_first].get_indexer(keys)]
