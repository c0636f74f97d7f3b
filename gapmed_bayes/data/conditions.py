"""Conditions on a column's values, which select a table's rows or a subgroup of subjects."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, model_validator

from gapmed_bayes.core.errors import DataError, ModelError
from gapmed_bayes.core.options import Level, Options, ensure_list
from gapmed_bayes.data.value_parsing import is_numeric

_COMPARISONS = {"above": pd.Series.gt, "at_least": pd.Series.ge, "below": pd.Series.lt, "at_most": pd.Series.le}
_ASCII_OPERATORS = {"≤": "<=", "≥": ">="}


class Range(Options):
    """A range of numbers, with a lower bound, an upper bound or both. Users write it as a mapping."""

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        bounds = self.bounds.keys()
        if not bounds or bounds >= {"above", "at_least"} or bounds >= {"below", "at_most"}:
            raise ModelError(
                "A range needs a lower bound (above or at_least), an upper bound (below or at_most), or one of each; "
                f"got {self!r}."
            )
        return self

    def __repr__(self) -> str:
        return repr(self.bounds)

    @property
    def bounds(self) -> dict[str, float]:
        """The bounds that are set, by option."""
        return {option: bound for option, bound in self if bound is not None}

    def mark_values(self, column: pd.Series) -> np.ndarray:
        """Mark the values in the range. A missing value is in no range."""
        if not is_numeric(column):
            raise DataError(
                f"The range {self!r} needs numbers, and column {column.name!r} has dtype {column.dtype}. List the "
                f"values to keep, or read numbers that are stored as text or as a factor with numeric={column.name!r}."
            )
        masks = [_COMPARISONS[option](column, bound).fillna(False) for option, bound in self.bounds.items()]
        return np.all([mask.to_numpy(bool) for mask in masks], axis=0)

    def format_inequality(self, name: str) -> str:
        """Return the range of the column `name` as text, such as "age ≥ 65" or "50 ≤ age < 65"."""
        is_one_sided = len(self.bounds) == 1
        templates = {
            "above": "{text} > {bound:.10g}" if is_one_sided else "{bound:.10g} < {text}",
            "at_least": "{text} ≥ {bound:.10g}" if is_one_sided else "{bound:.10g} ≤ {text}",
            "below": "{text} < {bound:.10g}",
            "at_most": "{text} ≤ {bound:.10g}",
        }
        text = name
        for option, bound in self.bounds.items():
            text = templates[option].format(text=text, bound=bound)
        return text


def _parse_alternatives(value: Any) -> list:
    """Return `value` as a list, with each mapping converted to a `Range`."""
    return [Range(**item) if isinstance(item, dict) else item for item in ensure_list(value)]


# A value meets a condition if it equals one of its levels or is in one of its ranges.
Condition = Annotated[tuple[Level | Range, ...], BeforeValidator(_parse_alternatives)]


def split_condition(condition: Iterable[object]) -> tuple[list, list[Range]]:
    """Return the levels and the ranges of `condition`."""
    alternatives = list(condition)
    levels = [item for item in alternatives if not isinstance(item, Range)]
    return levels, [item for item in alternatives if isinstance(item, Range)]


def make_ranges(cuts: Sequence[float]) -> list[Range]:
    """Return the ranges into which `cuts` divide all numbers. A cut belongs to the range above it."""
    bounds = [None, *sorted(set(cuts)), None]
    return [Range(at_least=lower, below=upper) for lower, upper in pairwise(bounds)]


def format_condition(name: str, condition: Iterable[object]) -> str:
    """Return a condition in the data's own names and with ASCII operators, such as "age >= 65" or "arm = A or B"."""
    levels, ranges = split_condition(condition)
    alternatives = [each.format_inequality(name).translate(str.maketrans(_ASCII_OPERATORS)) for each in ranges]
    if levels:
        alternatives.insert(0, f"{name} = {' or '.join(str(level) or 'blank' for level in levels)}")
    return " or ".join(alternatives)
