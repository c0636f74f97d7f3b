"""Mediator terms: functions of a subject's recurrence history. The likelihood and the simulator both use these.

To add a term, give it a code, a row of `KINDS` and a branch of `evaluate_term`.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gapmed_bayes.core.jit import jit_inline, jit_kernel
from gapmed_bayes.core.simd import load, log, pack_blocks, store, where
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR

COUNT, AT_LEAST, LOG_COUNT, CAPPED, BEYOND, RECENT, SINCE_LAST, RATE, CUMULATIVE, IN_EPISODE = range(10)


@dataclass(frozen=True)
class TermKind:
    """The properties of one kind of history term."""

    code: int
    # The term's argument, if it has only one. `fit.mediator_curves` groups the terms by it.
    argument: Literal["count", "time since a recurrence", "episode"] | None
    description: str  # for the Methods: a template with the fields recurrence, recurrences and constant
    constant_name: str | None = None  # the meaning of its numeric constant, if it takes one
    wraps_count: bool = False  # whether it is written as a function of the count, as in log1p(count)
    is_time_varying: bool = False  # whether it changes smoothly between events, which requires quadrature
    is_window: bool = False  # whether it drops to 0 when the time since a recurrence exceeds its constant
    divides_by_time: bool = False  # whether it divides by max(time, its constant)
    depends_on_baseline: bool = False  # whether it depends on the recurrent baseline's parameters
    label: str | None = None  # replaces its name in tables: a template with the fields recurrence and recurrences


_AT_LEAST_DESCRIPTION = "whether the number of earlier {recurrences} was at least {constant}"
KINDS = {
    "count": TermKind(COUNT, "count", "the number of earlier {recurrences}", label="number of {recurrences}"),
    "any": TermKind(AT_LEAST, "count", "whether there had been any {recurrence}", label="any {recurrence}"),
    "log1p": TermKind(LOG_COUNT, "count", "the log of one plus the number of earlier {recurrences}", wraps_count=True),
    "capped": TermKind(CAPPED, "count", "the number of earlier {recurrences}, up to {constant}", "cap"),
    "at_least": TermKind(AT_LEAST, "count", _AT_LEAST_DESCRIPTION, "count"),
    "steps": TermKind(AT_LEAST, "count", _AT_LEAST_DESCRIPTION, "highest count"),
    "recent": TermKind(
        RECENT,
        "time since a recurrence",
        "whether the last {recurrence} was within {constant}",
        "window",
        is_window=True,
    ),
    "since_last": TermKind(
        SINCE_LAST,
        "time since a recurrence",
        "the time since the last {recurrence}",
        is_time_varying=True,
        label="time since the last {recurrence}",
    ),
    "rate": TermKind(
        RATE,
        None,
        "the number of earlier {recurrences} over the time since entry, taken as at least {constant}",
        "floor on time",
        is_time_varying=True,
        divides_by_time=True,
        label="rate of {recurrences}",
    ),
    "cumulative": TermKind(
        CUMULATIVE,
        None,
        "the cumulative baseline hazard of {recurrences}",
        is_time_varying=True,
        depends_on_baseline=True,
    ),
    "in_episode": TermKind(IN_EPISODE, "episode", "whether the subject was in an episode", label="during an episode"),
}
# The basis of bend(count), which users cannot write directly.
PAST_KNOT = TermKind(BEYOND, "count", "the number of earlier {recurrences} beyond {constant}", "knot")


@jit_inline
def evaluate_term(code: int, constant: float, time: Any, count: Any, last_end: Any, cumulative: Any) -> Any:
    """Return a term's value at `time`, after `count` recurrences.

    The latest recurrence ended at `last_end`, which is infinite during an episode. The last four arguments are SIMD
    vectors: use `where` for a conditional, and the `exp`, `log` and `sqrt` of `core.simd`.
    """
    if code == COUNT:
        return count
    if code == RECENT:
        return where(count, (time - last_end <= constant * TIME_TOLERANCE_FACTOR) * (last_end < np.inf), 0.0)
    if code == AT_LEAST:
        return constant <= count
    if code == LOG_COUNT:
        return log(1.0 + count)
    if code == CAPPED:
        return min(count, constant)
    if code == BEYOND:
        return max(count - constant, 0.0)
    if code == SINCE_LAST:
        return where(count, max(time - last_end, 0.0), 0.0)
    if code == RATE:
        return count / max(time, constant)
    if code == IN_EPISODE:
        return last_end == np.inf
    if code == CUMULATIVE:
        return cumulative
    return count * np.nan  # a code without a branch


@jit_kernel
def _evaluate_blocks(
    code: int, constant: float, time: np.ndarray, count: np.ndarray, last_end: np.ndarray
) -> np.ndarray:
    result = np.empty(time.shape)
    for i in range(len(time)):
        counts = load(count, i)
        store(result, i, evaluate_term(code, constant, load(time, i), counts, load(last_end, i), counts))
    return result


@dataclass(frozen=True)
class HistoryTerm:
    """One term of a mediator. `source` names its event type, and `multiplier` is a formula term that multiplies it.

    A term in the basis of a learned curve names that `curve`, and has the SD of its smoothing prior.
    If `is_centred`, the columns of `multiplier` are centred on their means before they multiply it.
    """

    name: str
    kind: TermKind
    constant: float
    source: str | None
    multiplier: str | None
    curve: str | None = None
    smoothing_sd: float | None = None
    is_centred: bool = False

    @property
    def code(self) -> int:
        return self.kind.code

    @property
    def group(self) -> str:
        """The parameter group of its coefficient."""
        return f"{self.curve or 'mediator'}_coef"

    @property
    def is_time_varying(self) -> bool:
        return self.kind.is_time_varying

    @property
    def window(self) -> float:
        """The time after a recurrence at which the term drops to 0, or infinity if it is not a window."""
        return self.constant if self.kind.is_window else math.inf

    @property
    def effect_duration(self) -> float:
        """The time from a recurrence's end until its effect ends. It is 0 for `in_episode`."""
        return 0.0 if self.kind.argument == "episode" else self.window

    def compute_knots(self, horizon: float) -> np.ndarray:
        """Return times since entry, up to `horizon`, between which the term is close to a polynomial."""
        if not self.kind.divides_by_time or self.constant >= horizon:
            return np.empty(0)
        return self.constant * 2.0 ** np.arange(math.log2(horizon) - math.log2(self.constant))

    def evaluate_at(self, time: np.ndarray, count: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return the term's value at each point.

        The cumulative intensity depends on parameters, so its expectation, the count, is substituted for it.
        """
        blocks = _evaluate_blocks(self.code, self.constant, pack_blocks(time), pack_blocks(count), pack_blocks(last))
        return blocks.ravel()[: len(time)]
