"""`Term`, the interface of one summand of a log hazard, and the data that a term reads."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.risk_intervals import RiskIntervals, find_gap_class

# The design column of a term that no column multiplies.
NO_COLUMN = -1


class Breakpoints(NamedTuple):
    """Times since entry at which some subjects' hazards, or their slopes, may jump."""

    subjects: np.ndarray
    times: np.ndarray


class Feature(NamedTuple):
    """A feature adds value · coefficient · exp(log_rate) to a log hazard, times (column + offset) if it has a column.

    `coefficient` and `log_rate` index the parameter vector, and `column` is a centred design column.
    """

    coefficient: int
    log_rate: int
    column: int
    offset: float


@dataclass(frozen=True, eq=False)
class HazardData:
    """The data that one hazard's terms read."""

    follow_up: FollowUp
    risk_intervals: RiskIntervals
    covariate_intervals: CovariateIntervals
    matrix: np.ndarray  # (covariate intervals, design columns), centred
    center: np.ndarray  # (design columns,)

    def broadcast_breakpoints(self, times: np.ndarray) -> list[Breakpoints]:
        """Return each of `times` as a breakpoint of every subject who is still followed then."""
        followed = [np.flatnonzero(self.follow_up.exit > time) for time in times]
        return [
            Breakpoints(subjects, np.full(len(subjects), time)) for subjects, time in zip(followed, times, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Points:
    """Points at which a hazard is evaluated. Each is a time since entry within one of its risk intervals."""

    data: HazardData
    risk_interval: np.ndarray
    time: np.ndarray
    _histories: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def subject(self) -> np.ndarray:
        return self.data.risk_intervals.subject[self.risk_interval]

    @cached_property
    def event_count(self) -> np.ndarray:
        """The subject's number of earlier events of this hazard."""
        return self.data.risk_intervals.ordinal[self.risk_interval]

    @cached_property
    def covariate_interval(self) -> np.ndarray:
        return self.data.covariate_intervals.find_rows(self.subject, self.time)

    def find_gap_class(self, class_count: int) -> np.ndarray:
        return find_gap_class(self.event_count, class_count)

    def compute_history(self, event_type: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the count of earlier recurrences of `event_type`, or of all types for "", and the last one's end."""
        if event_type not in self._histories:
            recurrences = self.data.follow_up.select_recurrences(event_type)
            self._histories[event_type] = recurrences.compute_history(self.subject, self.time)
        return self._histories[event_type]


class Variables(NamedTuple):
    """The model's random variables, as PyTensor tensors."""

    parameter_vector: Any
    frailty: Any  # (subjects,): u, which is ν over its scale
    independent_frailty: Any  # (subjects,): the second of correlated frailties
    marker_intercepts: Any = None  # (markers, subjects): each subject's intercept b over its SD


class Term(ABC):
    """One summand of a log hazard. It owns its parameters' indices and labels, their prior and its breakpoints."""

    @abstractmethod
    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        """Return what the term adds to the log hazard at each point. The PyMC model is the sum of these."""

    @abstractmethod
    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Set the default prior of the term's parameters."""

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        """Return the times within the risk intervals at which the term or its slope may jump."""
        return []


def find_level_indices(levels: pd.Index, column: pd.Series) -> np.ndarray:
    """Return the index in `levels` of each value of `column`. Raise a `ModelError` for an unknown level."""
    indices = levels.get_indexer(column.astype(object))
    if unknown := column[indices < 0].tolist():
        raise ModelError(f"Column {column.name!r}: {format_unknown_name('level', unknown[0], levels)}")
    return indices


def multiply_by_columns(
    values: np.ndarray, features: list[Feature], matrix: np.ndarray, covariate_interval: np.ndarray
) -> np.ndarray:
    """Return the (rows, features) `values`, each times its design column in that row's covariate interval."""
    products = values.copy()
    for index, feature in enumerate(features):
        if feature.column != NO_COLUMN:
            products[:, index] *= matrix[covariate_interval, feature.column] + feature.offset
    return products


def sum_features(values: np.ndarray, features: list[Feature], points: Points, parameter_vector: Any) -> Any:
    """Return what `features` add to the log hazard, given their (points, features) `values`."""
    if not features:
        return 0.0
    columns = multiply_by_columns(values, features, points.data.matrix, points.covariate_interval)
    coefficients = parameter_vector[np.array([feature.coefficient for feature in features], int)]
    log_rates = parameter_vector[np.array([feature.log_rate for feature in features], int)]
    return columns @ (coefficients * np.exp(log_rates))
