"""The term through which markers and intercurrent events enter a log hazard, or a marker's mean.

A marker's *state* at time t is its last value measured strictly before t, minus its value at entry. An intercurrent
event's state is 1 after the event, and 0 until then.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core.options import Level
from gapmed_bayes.data.follow_up import FollowUp, format_level
from gapmed_bayes.model.parameters import ZERO, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import COEFFICIENT_SD, PriorBuilder, compute_column_scale
from gapmed_bayes.model.terms.term import (
    NO_COLUMN,
    Breakpoints,
    Feature,
    HazardData,
    Points,
    Term,
    Variables,
    sum_features,
)

MARKER_EFFECT, INTERCURRENT_EFFECT = "marker_effect_coef", "intercurrent_effect_coef"
# Prior SD of the change in a log hazard after an intercurrent event.
_INTERCURRENT_EFFECT_SD = 1.5


class Arms(NamedTuple):
    """Some levels of the exposure."""

    exposure: str
    levels: tuple[Level, ...]

    def mark_subjects(self, data: FollowUp) -> np.ndarray:
        """Mark the subjects whose exposure is one of the levels."""
        column = data.covariates.select_columns([self.exposure]).table[self.exposure]
        return column.astype(object).isin(self.levels).to_numpy()


class StateTerm(NamedTuple):
    """A coefficient times the state of the marker or intercurrent event `name`, in one arm or, if None, in all."""

    name: str
    is_marker: bool
    arm: Arms | None
    parameter: int

    def evaluate_state(self, points: Points) -> np.ndarray:
        data = points.data.follow_up
        if self.is_marker:
            measurements = data.markers[self.name]
            return measurements.change[measurements.find_last_rows(points.subject, points.time)]
        # The event follows all else that is recorded at its time, as in `build_intercurrent_intervals`.
        has_happened = np.nextafter(data.intercurrent[self.name][points.subject], np.inf) < points.time
        return has_happened if self.arm is None else has_happened & self.arm.mark_subjects(data)[points.subject]


@dataclass(frozen=True, eq=False)
class StateEffects(Term):
    """The sum of a process's state terms."""

    state_terms: tuple[StateTerm, ...] = ()

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        return sum_features(self.evaluate_features(points), self.list_features(), points, variables.parameter_vector)

    def list_features(self) -> list[Feature]:
        return [Feature(term.parameter, ZERO, NO_COLUMN, 0.0) for term in self.state_terms]

    def evaluate_features(self, points: Points) -> np.ndarray:
        """Return the (points, state terms) states."""
        states = [term.evaluate_state(points) for term in self.state_terms]
        return np.column_stack([np.empty((len(points), 0)), *states])

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        follow_up = data.follow_up
        breakpoints = []
        for name, is_marker in dict.fromkeys((term.name, term.is_marker) for term in self.state_terms):
            if is_marker:
                breakpoints.append(Breakpoints(follow_up.markers[name].subject, follow_up.markers[name].time))
            else:
                breakpoints.append(Breakpoints(np.arange(len(follow_up)), follow_up.intercurrent[name]))
        return breakpoints

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        for term in self.state_terms:
            if term.is_marker:
                marker_scale = compute_column_scale(data.follow_up.markers[term.name].value)
                priors.unit[term.parameter] = COEFFICIENT_SD / marker_scale
            else:
                priors.unit[term.parameter] = _INTERCURRENT_EFFECT_SD


def build_state_effects(
    allocator: ParameterAllocator, process: str, markers: Sequence[str], intercurrent: Mapping[str, Arms | None]
) -> StateEffects:
    """Allocate the coefficients of `process`: one for each marker, and one for each intercurrent event in each arm.

    `intercurrent` has the arms at risk of each event, or None for one coefficient that all subjects share.
    """
    terms = [StateTerm(name, True, None, allocator.allocate_index(MARKER_EFFECT, process, name)) for name in markers]
    for name, arms in intercurrent.items():
        if arms is None:
            terms.append(StateTerm(name, False, None, allocator.allocate_index(INTERCURRENT_EFFECT, process, name)))
            continue
        for level in arms.levels:
            index = allocator.allocate_index(
                INTERCURRENT_EFFECT, process, name, f"{arms.exposure} = {format_level(level)}"
            )
            terms.append(StateTerm(name, False, Arms(arms.exposure, (level,)), index))
    return StateEffects(tuple(terms))
