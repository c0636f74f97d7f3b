"""Formatting of numbers, and of effects on each scale."""

import json
import math
from dataclasses import dataclass
from typing import Literal

_MAX_DECIMALS, _MAX_FIXED_POINT = 8, 1e9
# The most decimals that a limit gains so that it differs from the null value.
_MAX_EXTRA_DECIMALS = 3

# An effect that the model excludes equals the null value up to a rounding error of this size.
NEGLIGIBLE = 1e-12


def format_with_interval(estimate: float, lower: float, upper: float, *, unit: str = "", ratio: bool = False) -> str:
    """Format an estimate and its interval, all rounded at the second significant digit of the half-width.

    A limit gains decimals as in `format_limit`. If one number needs scientific notation, all three use it.

    Parameters
    ----------
    unit : str, optional
        The text after the estimate.
    ratio : bool, default False
        Whether to keep two significant digits of each number too, so that a small ratio is never shown as 0.

    Examples
    --------
    >>> format_with_interval(7.5912, -0.313, 15.84, unit="months")
    '7.6 months (-0.3 to 15.8)'
    """
    half_width = (upper - lower) / 2
    estimate_text = format_rounded(estimate, half_width, ratio=ratio)
    lower_text, upper_text = (format_limit(limit, half_width, ratio=ratio) for limit in (lower, upper))
    if lower != upper and "e" in estimate_text + lower_text + upper_text:
        estimate_text, lower_text, upper_text = (f"{value:.2e}" if value else "0" for value in (estimate, lower, upper))
    text = f"{estimate_text} {unit.removesuffix('s') if estimate_text in ('1', '-1') else unit}".rstrip()
    return text if lower == upper else f"{text} ({lower_text} to {upper_text})"


def format_rounded(value: float, uncertainty: float, *, ratio: bool = False) -> str:
    """Format `value` to the second significant digit of `uncertainty`. An exact value gets three significant digits."""
    if not 0 < uncertainty < math.inf or not abs(value) < _MAX_FIXED_POINT:
        return format_significant(value)
    if ratio and value > 0:
        uncertainty = min(uncertainty, value)
    decimals = max(0, 1 - math.floor(math.log10(uncertainty)))
    return format_significant(value) if decimals > _MAX_DECIMALS else f"{value:z.{decimals}f}"


def format_limit(limit: float, uncertainty: float, *, ratio: bool = False) -> str:
    """Format `limit` as `format_rounded` does, with more decimals if it would round to the null value, 0 or 1."""
    null = 1.0 if ratio else 0.0
    rounded = format_rounded(limit, uncertainty, ratio=ratio)
    decimals = len(rounded.partition(".")[2])
    refined = [f"{limit:.{decimals + extra}f}" for extra in range(1, _MAX_EXTRA_DECIMALS + 1)]
    return next((text for text in (rounded, *refined) if float(text) != null), rounded)


def format_significant(value: float) -> str:
    """Format `value` to three significant digits, or as an integer from 1,000 up to `_MAX_FIXED_POINT`."""
    return f"{value:.0f}" if 999.5 <= abs(value) < _MAX_FIXED_POINT else f"{value:z.3g}"


def format_duration(time: float, unit: str | None) -> str:
    """Format a duration, such as "14.1 months" or "1 year"."""
    number = format_significant(time)
    unit = unit or "time units"
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}"


def format_time_point(time: float, unit: str | None) -> str:
    """Format a time since entry in full, such as "36 months", "1 year" or "time 2.5"."""
    if not unit:
        return f"time {time:g}"
    return f"{time:g} {unit.removesuffix('s') if time == 1 else unit}"


def format_probability(probability: float) -> str:
    """Format `probability` in whole percent, from "under 1%" to "over 99%", since draws cannot show certainty."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def format_toml_value(value: object) -> str:
    """Format `value` as a TOML literal. TOML accepts JSON's escapes, and also requires one for DEL."""
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


@dataclass(frozen=True)
class EffectScale:
    """The labels and number format of one effect scale.

    `measure` and `outcome` may contain {death}, {survival} and {alive}, which depend on the terminal events.
    """

    measure: str
    outcome: str
    kind: Literal["probability", "time", "ratio"]
    higher_is_better: bool

    @property
    def is_ratio(self) -> bool:
        return self.kind == "ratio"

    @property
    def null(self) -> float:
        return 1.0 if self.is_ratio else 0.0

    @property
    def factor(self) -> float:
        """The multiplier from the values in data frames to the displayed values."""
        return 100.0 if self.kind == "probability" else 1.0

    def get_unit(self, time_unit: str | None) -> str:
        return {"probability": "percentage points", "time": time_unit or "time units", "ratio": ""}[self.kind]

    def format_estimate(self, estimate: float, lower: float, upper: float, unit: str = "") -> str:
        """Format an effect and its interval for display. `unit` is from `get_unit`, or empty in a table."""
        estimate, lower, upper = map(self._to_display_value, (estimate, lower, upper))
        return format_with_interval(estimate, lower, upper, unit=unit, ratio=self.is_ratio)

    def format_number(self, value: float, uncertainty: float) -> str:
        """Format `value`, rounded as by `format_estimate` for an interval of half-width `uncertainty`."""
        return format_rounded(self._to_display_value(value), self.factor * uncertainty, ratio=self.is_ratio)

    def format_limit(self, limit: float, uncertainty: float) -> str:
        """Format `limit` as `format_estimate` does for an interval of half-width `uncertainty`."""
        return format_limit(self._to_display_value(limit), self.factor * uncertainty, ratio=self.is_ratio)

    def _to_display_value(self, value: float) -> float:
        return self.null if abs(value - self.null) < NEGLIGIBLE else self.factor * value


SCALES = {
    "survival": EffectScale("Difference in {survival}", "{survival}", "probability", higher_is_better=True),
    "rmst": EffectScale("Difference in mean time {alive}", "the mean time {alive}", "time", higher_is_better=True),
    "risk_ratio": EffectScale("Ratio of the risks of {death}", "the risk of {death}", "ratio", higher_is_better=False),
    "cumulative_incidence": EffectScale(
        "Difference in cumulative incidence", "the risk of {death}", "probability", higher_is_better=False
    ),
    "time_out_of_episode": EffectScale(
        "Difference in mean time {alive} and out of episodes",
        "the mean time {alive} and out of episodes",
        "time",
        higher_is_better=True,
    ),
}
