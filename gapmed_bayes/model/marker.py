"""`MarkerModel`: the distribution of a marker at each visit, given the subject's history.

With D the marker's change from entry, and r the time since the previous measurement over the model's `spacing`,

    D[j] = ρ(r)·D[j−1] + gain(r)·(linear predictor + b) + ε,    b ~ N(0, subject_sd²),  ε ~ N(0, sd²·variance_ratio(r))

    ρ(r) = exp(−decay·r^power),   gain(r) = (1 − ρ(r)) / (1 − ρ(1)),   variance_ratio(r) = (1 − ρ(r)²) / (1 − ρ(1)²)

A power of 1 gives an Ornstein-Uhlenbeck process, and 0 an autoregression that ignores the time between visits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core import simd
from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.model import visit_schedule
from gapmed_bayes.model.hazard import LinearPredictor
from gapmed_bayes.model.parameters import ZERO, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.process_specs import Marker
from gapmed_bayes.model.terms.term import HazardData, Points, multiply_by_columns

# Means and SDs of normal priors. That of the log decay puts ρ(1) between 0.0001 and 0.97, with a median of 0.6.
_LOG_DECAY_PRIOR, _SPACING_POWER_PRIOR = (-0.7, 1.5), (1.0, 0.5)


class MarkerParameters(NamedTuple):
    """The indices of a marker's parameters, apart from those of its linear predictor."""

    log_sd: int
    subject_sd: int
    log_decay: int
    spacing_power: int


class Transition(NamedTuple):
    """The functions of the relative spacing r in the module's formulas, as SIMD vectors."""

    exponent: Any  # decay·r^power
    autocorrelation: Any
    gain: Any
    variance_ratio: Any


@jit_inline
def compute_transition(decay: float, spacing_power: float, log_relative_spacing: Any) -> Transition:
    """Return the transition between two measurements. The likelihood and the simulator both use it."""
    exponent = max(decay * simd.exp(spacing_power * log_relative_spacing), 1e-12)
    autocorrelation = simd.exp(0.0 - exponent)
    complement = -np.expm1(-max(decay, 1e-12))  # 1 − ρ(1)
    gain = (1.0 - autocorrelation) * (1 / complement)
    return Transition(exponent, autocorrelation, gain, gain * (1.0 + autocorrelation) * (1 / (2 - complement)))


@dataclass(frozen=True, eq=False, kw_only=True)
class MarkerModel(LinearPredictor):
    """A marker's linear predictor, whose baseline is one intercept, and the parameters of its transitions."""

    spec: Marker
    parameters: MarkerParameters

    @property
    def spacing(self) -> float:
        assert self.spec.spacing is not None
        return self.spec.spacing

    @property
    def intercept(self) -> int:
        return self.baseline.first_piece.item()

    @property
    def loading(self) -> int:
        return self.frailty.loading.item()

    def list_visit_times(self, horizon: float) -> np.ndarray:
        return visit_schedule.list_visit_times(self.spec, horizon)

    def find_visits(self, data: HazardData) -> Points:
        """Return a point for each measurement after entry.

        A recurrence that is recorded at a visit happened before it, so the point follows any at the same time.
        """
        measurements = data.follow_up.markers[self.name]
        times = np.nextafter(measurements.time[measurements.visits], np.inf)
        return Points(data, measurements.subject[measurements.visits], times)

    def list_coefficients(self) -> np.ndarray:
        """Return the parameter index of each column of `build_matrix`."""
        (covariate_coefficients,) = self.covariates.coefficients[:, self.covariates.columns]
        return np.array(
            [
                self.intercept,
                *covariate_coefficients,
                *(mediator.parameter for mediator in self.mediators),
                *(feature.coefficient for feature in self.time_varying.list_features()),
                *(term.parameter for term in self.states.state_terms),
            ]
        )

    def build_matrix(self, points: Points) -> np.ndarray:
        """Return the (points, coefficients) design matrix of the linear predictor, without the frailty."""
        matrix, rows = points.data.matrix, points.covariate_interval
        history_features = self.mediator.list_features(points.data.center)
        step_features = self.time_varying.list_features()
        return np.column_stack(
            [
                np.ones(len(points)),
                matrix[np.ix_(rows, self.covariates.columns)],
                multiply_by_columns(self.mediator.evaluate_features(points), history_features, matrix, rows),
                multiply_by_columns(self.time_varying.evaluate_features(points), step_features, matrix, rows),
                self.states.evaluate_features(points),
            ]
        )

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Give each term the prior that it has in a log hazard, in units of the SD of the marker's values."""
        for term in self.terms:
            if term is not self.baseline:
                term.set_prior(priors, data)
        measurements = data.follow_up.markers[self.name]
        marker_sd = measurements.value.std()
        priors.unit[self.list_coefficients()] *= marker_sd
        if self.loading != ZERO:
            priors.unit[self.loading] = marker_sd
        priors.unit[self.parameters.subject_sd] = marker_sd
        priors.distributions[self.parameters.subject_sd] = Prior("HalfNormal", sigma=marker_sd)
        increments = np.diff(measurements.value)[measurements.visits - 1]
        priors.origin[self.parameters.log_sd] = np.log(np.mean(increments**2)) / 2
        priors.origin[self.parameters.log_decay], priors.unit[self.parameters.log_decay] = _LOG_DECAY_PRIOR
        priors.origin[self.parameters.spacing_power], priors.unit[self.parameters.spacing_power] = _SPACING_POWER_PRIOR
        if np.allclose(measurements.spacings, measurements.spacings[0], atol=0):  # the data cannot identify it
            priors.distributions[self.parameters.spacing_power] = Prior("Fixed", value=1.0)


def allocate_marker_parameters(allocator: ParameterAllocator, marker: str) -> MarkerParameters:
    return MarkerParameters(*(allocator.allocate_index(f"marker_{name}", marker) for name in MarkerParameters._fields))
