"""`Table`, which every reader returns, and the options, labelling and validation that readers share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.core.options import Names, Options
from gapmed_bayes.data.follow_up import format_level
from gapmed_bayes.data.value_parsing import (
    find_column,
    get_unreadable_reason,
    is_numeric,
    make_unreadable_column,
    parse_numbers,
    validate_decimal_zeros,
)

_MISSING_LABEL = re.compile(r"\b(missing|unknown|refused|n/a|(don.t|do not) know|not (known|applicable|done))\b", re.I)


class FileOptions(Options):
    """The options that control how a file is read."""

    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    na_text: Literal["missing", "level"] | None = None
    numeric: Names = ()
    categorical: Names = ()

    @model_validator(mode="after")
    def _validate_column_types(self) -> Self:
        if names := [name for name in self.numeric if find_column(name, self.categorical)]:
            raise ModelError(f"numeric= and categorical= both name {format_truncated_list(names)}. Remove one.")
        return self


@dataclass(frozen=True, eq=False)
class Table:
    """A data frame with the metadata of its source.

    `codes` holds the underlying values of the columns that are shown by their labels. `units` gives, in days, the unit
    of each numeric column that has one. `notes` counts the irregularities found so far. `column_labels` and
    `value_labels` are the file's labels for its columns and for their codes. `merged_codes` has an error message for
    each column in which distinct text was parsed as one number. It applies only if the column is used as codes.
    """

    frame: pd.DataFrame
    codes: dict[str, pd.Series] = field(default_factory=dict)
    units: dict[str, float] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    column_labels: dict[str, str] = field(default_factory=dict)
    value_labels: dict[str, dict[Any, str]] = field(default_factory=dict)
    merged_codes: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def has_column(self, name: str) -> bool:
        return find_column(name, self.frame) is not None

    def __getitem__(self, name: str) -> pd.Series:
        if (found := find_column(name, self.frame)) is None:
            raise DataError(format_unknown_name("column", name, self.frame))
        if reason := get_unreadable_reason(self.frame[found]):
            raise DataError(f"Column {found!r} {reason}")
        return self.frame[found]

    def get_codes(self, name: str) -> pd.Series:
        """Return the underlying codes of a labelled column, or any other column unchanged."""
        return self.codes.get(str(self[name].name), self[name])

    def convert_to_numbers(self, names: Iterable[str], decimal: str | None) -> Table:
        """Convert those of the columns `names` that exist to numbers. A labelled column is replaced by its codes."""
        columns = [column for name in names if (column := find_column(name, self.frame))]
        converted = {
            name: parse_numbers(self.codes[name] if name in self.codes else self[name], decimal) for name in columns
        }
        codes = {name: column for name, column in self.codes.items() if name not in converted}
        merged_codes = {name: message for name, message in self.merged_codes.items() if name not in converted}
        return replace(self, frame=self.frame.assign(**converted), codes=codes, merged_codes=merged_codes)

    def convert_to_factors(self, names: Iterable[str]) -> Table:
        """Convert those of the columns `names` that exist to factors."""
        columns = [column for name in names if (column := find_column(name, self.frame))]
        return replace(self, frame=self.frame.astype(dict.fromkeys(columns, "category")))

    def validate_codes(self, name: str) -> None:
        """Raise a `DataError` if codes of the column `name` that are written differently may be one code."""
        if message := self.merged_codes.get(str(self[name].name)):
            raise DataError(message)
        validate_decimal_zeros(self[name])

    def drop_rows(self, mask: np.ndarray, reason: str) -> Table:
        """Drop the rows marked in `mask`, and record their count in `notes` under `reason`."""
        if not mask.any():
            return self
        codes = {name: column[~mask] for name, column in self.codes.items()}
        return replace(self, frame=self.frame[~mask], codes=codes, notes=self.notes | {reason: int(mask.sum())})

    def drop_empty_rows(self) -> Table:
        return self.drop_rows(self.frame.isna().all(axis=1).to_numpy(), "empty rows skipped")


@contextmanager
def translate_parser_errors(path: Path) -> Iterator[None]:
    """Raise a `DataError` for any exception of the enclosed parser, since each library has its own types."""
    try:
        yield
    except DataError, Warning:  # a warning is raised only if the user made it an error
        raise
    except UnicodeError as error:
        raise DataError(f"{path} cannot be read: {error}. Specify its encoding with encoding=.") from None
    except Exception as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def build_labelled_table(
    frame: pd.DataFrame, labels: dict[str, dict[Any, str]], column_labels: dict[str, str]
) -> Table:
    """Return a `Table` in which each fully labelled column is a factor, with its levels in the order of their codes.

    A partly labelled numeric column is unreadable if one of its values has a label that denotes missing data.
    """
    frame = frame.copy(deep=False)
    codes = {}
    for name, code_labels in labels.items():
        column = frame[name]
        labelled_codes = [code for code in column.dropna().unique() if code in code_labels]
        if column.dropna().isin(labelled_codes).all():
            # The labels of SAS's and Stata's missing values have letters for codes.
            level_codes = [
                code for code in code_labels if pd.notna(code) and isinstance(code, str) != is_numeric(column)
            ]
            code_labels = make_labels_distinct(code_labels, labelled_codes)
            levels = list(dict.fromkeys(code_labels[code] for code in sorted(level_codes)))
            codes[name] = column
            frame[name] = pd.Categorical(column.astype(object).map(code_labels), categories=levels)
        elif is_numeric(column) and (
            missing_codes := [code for code in labelled_codes if _MISSING_LABEL.search(code_labels[code])]
        ):
            description = format_truncated_list(f"{code:g} ({code_labels[code]})" for code in missing_codes)
            advice = f"Declare it as missing, or recode it. If it is a measured value, set numeric={name!r}."
            codes[name] = column
            frame[name] = make_unreadable_column(
                f"it contains the code {description}, which is not declared as missing", column, advice
            )
    stripped_labels = {name: label.strip() for name, label in column_labels.items() if label and label.strip()}
    return Table(frame, codes, column_labels=stripped_labels, value_labels=labels)


def make_labels_distinct(labels: dict[Any, str], codes: Iterable[Any]) -> dict[Any, str]:
    """Return the labels, with the code appended to each label that is displayed like another of `codes`."""
    displayed = {code: labels.get(code) or format_level(code) for code in codes}
    counts = Counter(text.strip().casefold() for text in displayed.values())
    repeated = [code for code, text in displayed.items() if code in labels and counts[text.strip().casefold()] > 1]
    return labels | {code: f"{labels[code]} ({format_level(code)})" for code in repeated}


def select_table_name(names_with_id: list[str], names: list[str], requested: str | None) -> str:
    """Return the sheet or data frame to read: `requested`, or else the only one, or the only one with the id column."""
    if requested is not None:
        if requested not in names:
            raise DataError(format_unknown_name("sheet", requested, names))
        return requested
    if not names:
        raise DataError("The file contains no table of data.")
    if len(names_with_id or names) > 1:
        raise DataError(
            f"The file contains several tables. Select one with sheet=: {format_truncated_list(names, 20)}."
        )
    return (names_with_id or names)[0]


def validate_unique_names(names: Iterable[str]) -> None:
    """Raise a `DataError` if a column name occurs more than once in `names`."""
    if duplicates := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"More than one column is named {format_truncated_list(duplicates)}. Rename the duplicates.")
