"""`Hazard`: one event's role, and the terms whose sum is its log hazard."""

from dataclasses import dataclass, field

import numpy as np

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.model.process_specs import HazardSpec
from gapmed_bayes.model.risk_intervals import RiskIntervals, Role, build_risk_intervals, mark_instant_events
from gapmed_bayes.model.terms.baseline import Baseline
from gapmed_bayes.model.terms.covariates import CovariateEffects
from gapmed_bayes.model.terms.frailty import FrailtyEffects
from gapmed_bayes.model.terms.mediator import Mediator, MediatorEffects
from gapmed_bayes.model.terms.states import Arms, StateEffects
from gapmed_bayes.model.terms.term import Term
from gapmed_bayes.model.terms.time_varying import TimeVaryingEffects


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearPredictor:
    """The terms whose sum is a log hazard, or the linear predictor of a marker."""

    name: str  # the name in the data, or "" if it pools all the events of its role
    baseline: Baseline
    covariates: CovariateEffects
    frailty: FrailtyEffects
    mediator: MediatorEffects = field(default_factory=MediatorEffects)
    time_varying: TimeVaryingEffects = field(default_factory=TimeVaryingEffects)
    states: StateEffects = field(default_factory=StateEffects)

    @property
    def role(self) -> Role:
        return self.baseline.role

    @property
    def terms(self) -> tuple[Term, ...]:
        """Its own terms. `Design.list_terms` adds a hazard's sites and offsets."""
        return self.baseline, self.covariates, self.frailty, self.mediator, self.time_varying, self.states

    @property
    def mediators(self) -> tuple[Mediator, ...]:
        """Its terms in the history of the recurrences."""
        return self.mediator.mediators

    def build_risk_intervals(self, data: FollowUp) -> RiskIntervals:
        return build_risk_intervals(self.role, self.name, data)


@dataclass(frozen=True, eq=False, kw_only=True)
class Hazard(LinearPredictor):
    """The hazard of an event type, an episode's end, a cause of death, an intercurrent event or dropout."""

    event: str  # the name in results, unique among the hazards
    spec: HazardSpec
    arms: Arms | None = None  # the arms that are at risk, or None for all subjects

    def build_risk_intervals(self, data: FollowUp) -> RiskIntervals:
        intervals = super().build_risk_intervals(data)
        return intervals if self.arms is None else intervals[self.arms.mark_subjects(data)[intervals.subject]]

    def compute_event_durations(self, data: FollowUp, intervals: RiskIntervals) -> np.ndarray:
        """Return the time at risk that is added at the event that ends each of `intervals`.

        It is 0 but for `mark_instant_events`. With no time at risk nothing would bound their hazard, and the likelihood
        would have no maximum.
        """
        if not (zero_length := getattr(self.spec, "zero_length", None)):
            return np.zeros(len(intervals.subject))
        return zero_length * mark_instant_events(self.role, data, intervals)

    def find_events(self, data: FollowUp) -> tuple[np.ndarray, np.ndarray]:
        """Return the subject index and the time of each of this hazard's events."""
        intervals = self.build_risk_intervals(data)
        return intervals.subject[intervals.has_event], intervals.stop[intervals.has_event]
